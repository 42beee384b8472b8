import numpy as np
import pytest
from scipy import special, stats

from spotsweep.tasks.classification.paired import Predictions, gains, lead, score

METRICS = ["accuracy", "balanced_accuracy", "f1", "auc", "loss"]


def predictions(logits):
    return Predictions(logits.argmax(1), special.log_softmax(logits, 1))


def sample(random, images, prior=(0.5, 0.5), size=1, skill=(1.5, 1.5), scale=(1, 1), lean=(0, 0)):
    """Labels, groups and two models' predictions. The images of a group have one label, and mislead a model alike."""
    groups, classes = np.arange(images) // size, len(prior)
    labels = random.choice(classes, images, p=prior)[groups]
    shared = 0.7 * random.normal(size=(images, classes))[groups]

    def model(skill, scale, lean):
        own = 0.6 * random.normal(size=(images, classes))[groups] + 0.39 * random.normal(size=(images, classes))
        return predictions(scale * (skill * np.eye(classes)[labels] + shared + own + lean * np.eye(classes)[0]))

    return labels, groups, tuple(map(model, skill, scale, lean))


def judged(metric, labels, groups, models):
    return lead(metric, labels, groups, models, 1 if models[0].log_probabilities.shape[1] == 2 else None)


def promotion_rate(metric, tries, **settings):
    random = np.random.default_rng(0)
    return np.mean([judged(metric, *sample(random, **settings)).is_better for _ in range(tries)])


def disagreeing(wins, losses, images):
    labels, rows = np.arange(images) % 2, np.arange(images)
    wrong = rows < wins, rows >= images - losses
    return labels, rows, tuple(predictions(np.eye(2)[labels ^ each]) for each in wrong)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("prior", [(0.7, 0.3), (0.5, 0.3, 0.2)])
def test_the_images_gains_add_up_to_the_difference_in_scores(metric, prior):
    labels, _, models = sample(np.random.default_rng(0), 60, prior, skill=(1, 2), scale=(1, 3), lean=(1, 0))
    positive = 1 if len(prior) == 2 else None
    was, now = (score(metric, labels, model, positive) for model in models)
    assert gains(metric, labels, *models, positive).sum() == pytest.approx(was - now if metric == "loss" else now - was)


@pytest.mark.parametrize(("wins", "losses"), [(1, 0), (4, 0), (5, 0), (7, 1), (6, 4), (0, 6)])
def test_for_accuracy_it_is_mcnemars_exact_test(wins, losses):
    test = judged("accuracy", *disagreeing(wins, losses, 16))
    expected = [stats.binomtest(wins, wins + losses, alternative=side).pvalue for side in ("greater", "less")]
    assert [test.p_better, test.p_worse] == pytest.approx(expected)


@pytest.mark.parametrize("metric", METRICS)
def test_an_equal_model_seldom_wins_on_a_few_groups_and_a_better_one_wins(metric):
    assert promotion_rate(metric, 150, images=64, size=8) <= 0.06
    assert promotion_rate(metric, 3, images=100, prior=(0.4, 0.3, 0.3), skill=(0.5, 2.5)) == 1


@pytest.mark.parametrize(
    ("metric", "settings"),
    [
        ("loss", {"images": 9, "skill": (2, 2), "scale": (1, 3.9)}),
        ("balanced_accuracy", {"images": 16, "prior": (0.8, 0.2), "lean": (-1, 1)}),
        ("auc", {"images": 16, "prior": (0.8, 0.2), "scale": (1, 5), "lean": (0, 2)}),
    ],
)
def test_a_model_that_scores_the_same_with_other_mistakes_seldom_wins(metric, settings):
    assert promotion_rate(metric, 150, **settings) <= 0.06


def test_the_further_images_that_are_asked_for_settle_it():
    more = judged("accuracy", *disagreeing(3, 1, 40)).more_images
    random, images = np.random.default_rng(0), 40 + more
    counts = random.multinomial(images, [3 / 40, 1 / 40, 36 / 40], size=400)
    p_values = stats.binom.sf(counts[:, 0] - 1, counts[:, 0] + counts[:, 1], 0.5)
    assert 0.7 < np.mean(p_values <= 0.05) < 0.9
    assert judged("accuracy", *disagreeing(2, 2, 40)).more_images is None
