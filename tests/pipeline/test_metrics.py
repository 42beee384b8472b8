import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats
from sklearn import metrics as reference
from sklearn.calibration import calibration_curve

from spotsweep.evaluation.verdict import verdict
from spotsweep.scoring import metrics
from spotsweep.scoring.intervals import bootstrap, class_intervals, mean_interval, wilson
from spotsweep.scoring.objective import Objective
from spotsweep.scoring.rules import ClassRule
from spotsweep.serving.csv import write_rows
from spotsweep.tasks.classification.calibration import fit_calibration, misses_allowed, operating_point_bias
from support import classes_task, resolved

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # scikit-learn, about absent classes.


@st.composite
def outcomes(draw):
    """Labels and logits, with two classes, an absent class and tied images among them."""
    classes, random = draw(st.integers(2, 5)), np.random.default_rng(draw(st.integers(0, 999)))
    labels = np.array([0, 1, *random.integers(max(2, classes - draw(st.booleans())), size=draw(st.integers(0, 60)))])
    distinct = random.normal(size=(draw(st.sampled_from([3, 100])), classes)) * 2
    return labels, distinct[random.integers(len(distinct), size=len(labels))]


@given(outcomes())
def test_rates_agree_with_scikit_learn(outcome):
    labels, logits = outcome
    decisions, every = logits.argmax(1), list(range(logits.shape[1]))
    counts = metrics.ConfusionCounts.of(labels, decisions, len(every))
    tn, fp, fn, tp = reference.multilabel_confusion_matrix(labels, decisions, labels=every).reshape(-1, 4).T
    np.testing.assert_array_equal([counts.tn, counts.fp, counts.fn, counts.tp], [tn, fp, fn, tp])
    expected = reference.precision_recall_fscore_support(labels, decisions, labels=every, zero_division=np.nan)
    rates = counts.rates()
    np.testing.assert_allclose([rates["precision"], rates["recall"], rates["f1"]], expected[:3])
    specificity = [reference.recall_score(labels != label, decisions != label) for label in every]
    np.testing.assert_allclose(
        [rates["specificity"], 1 - rates["fpr"], 1 - rates["fnr"]], [specificity, specificity, expected[1]]
    )


@given(outcomes())
def test_scores_agree_with_scikit_learn(outcome):
    labels, logits = outcome
    decisions, probabilities, every = logits.argmax(1), special.softmax(logits, 1), list(range(logits.shape[1]))
    positive = 1 if len(every) == 2 else None
    expected = {
        "accuracy": reference.accuracy_score(labels, decisions),
        "balanced_accuracy": reference.balanced_accuracy_score(labels, decisions),
        "f1": reference.f1_score(labels, decisions, average="binary" if positive else "macro"),
        "loss": reference.log_loss(labels, probabilities, labels=every),
        "auc": np.mean([reference.roc_auc_score(labels == label, probabilities[:, label]) for label in set(labels)]),
    }
    assert {name: metrics.score(name, labels, logits, decisions, positive) for name in expected} == pytest.approx(
        expected
    )
    brier = reference.brier_score_loss(labels, probabilities, labels=every, scale_by_half=False)
    assert metrics.brier(labels, probabilities) == pytest.approx(brier)


@given(outcomes())
def test_calibration_error_agrees_with_scikit_learn_and_scipy(outcome):
    labels, probabilities = outcome[0], special.softmax(outcome[1], 1)
    positive = 1 if probabilities.shape[1] == 2 else None
    right, confidence = (
        (labels == 1, probabilities[:, 1]) if positive else (probabilities.argmax(1) == labels, probabilities.max(1))
    )
    expected = calibration_curve(right, confidence, n_bins=15, pos_label=True)
    np.testing.assert_allclose(metrics.reliability(labels, probabilities, positive)[:2], expected[::-1])
    gaps = stats.binned_statistic(confidence, confidence - right, "sum", bins=15, range=(0, 1)).statistic
    assert metrics.reliability(labels, probabilities, positive).error == pytest.approx(np.abs(gaps).sum() / len(labels))


@given(outcomes(), st.integers(2, 5))
def test_a_bag_averages_probabilities_and_its_error_splits_exactly(outcome, count):
    labels, logits = outcome
    members = logits + np.random.default_rng(0).normal(size=(count, *logits.shape))
    probabilities = special.softmax(members, 2)
    np.testing.assert_allclose(special.softmax(ClassRule.combine(list(members)), 1), probabilities.mean(0))
    error, squared_bias, variance = metrics.bias_and_variance(probabilities, np.eye(logits.shape[1])[labels])
    assert error == pytest.approx(np.mean([metrics.brier(labels, member) for member in probabilities]))
    assert error == pytest.approx(squared_bias + variance, abs=1e-12)


@given(st.integers(1, 500), st.floats(0, 1))
def test_intervals_agree_with_scipy(total, share):
    hits = round(share * total)
    assert wilson(hits, total) == pytest.approx(stats.binomtest(hits, total).proportion_ci(method="wilson"), abs=1e-9)


def test_the_interval_of_balanced_accuracy_covers_the_truth():
    random, truth, labels, covered = np.random.default_rng(0), np.array([0.95, 0.7]), np.repeat([0, 1], [200, 25]), []
    for _ in range(1000):
        counts = metrics.ConfusionCounts.of(labels, np.where(random.random(225) < truth[labels], labels, 1 - labels), 2)
        low, high = mean_interval(counts.rates()["recall"], class_intervals(counts)["recall"])
        covered.append(low <= truth.mean() <= high)
    assert np.mean(covered) == pytest.approx(0.95, abs=0.02)


def test_resampling_groups_counts_each_group_once():
    values = np.random.default_rng(0).normal(size=60)
    expected = stats.bootstrap([values], np.mean, method="percentile", rng=0).confidence_interval
    copies = np.repeat(values, 10)
    assert bootstrap(lambda rows: copies[rows].mean(), np.repeat(np.arange(60), 10)) == pytest.approx(
        expected, abs=0.03
    )


def test_the_temperature_and_the_offset_that_made_the_labels_are_found():
    random, log_prior = np.random.default_rng(0), np.log([0.9, 0.07, 0.02, 0.01])
    logits = random.normal(size=(20_000, 4)) * 5
    labels = ((logits + 0.6 * log_prior) / 2.5 + random.gumbel(size=logits.shape)).argmax(1)
    assert fit_calibration(logits, labels, log_prior) == pytest.approx((2.5, 0.6), rel=0.05)


def test_a_flawless_validation_split_does_not_make_the_model_certain():
    logits = np.tile([[2.0, 0], [0, 2.0]], (10, 1))
    assert 0.9 < special.softmax(logits / fit_calibration(logits, np.tile([0, 1], 10))[0], 1).max() < 0.99


def test_the_fewest_images_that_can_show_a_target():
    assert [misses_allowed(*case) for case in [(28, 0.1), (29, 0.1), (148, 0.02), (149, 0.02)]] == [-1, 0, -1, 0]


@pytest.mark.parametrize("images", [29, 200, 1000])
@pytest.mark.parametrize("target", [{"min_recall": 0.9}, {"max_fpr": 0.1}])
def test_a_working_point_keeps_its_promise_95_times_in_100(images, target):
    labels, kept, random = np.repeat([0, 1], images), [], np.random.default_rng(0)
    objective = Objective(metric="recall", positive=1, **target)
    for _ in range(4000):
        logits = np.stack([np.zeros(2 * images), random.normal(2 * labels)], 1)
        bias = operating_point_bias(objective, logits, labels, for_selection=False)
        threshold = bias[0] - bias[1]
        kept.append(stats.norm.sf(threshold, 2) >= 0.9 if "min_recall" in target else stats.norm.sf(threshold) <= 0.1)
    assert 0.945 <= np.mean(kept) < 0.985


def test_the_promise_holds_for_the_best_of_many_equal_models():
    labels, kept, random = np.repeat([0, 1], 58), [], np.random.default_rng(0)
    objective, task = Objective(metric="specificity", positive=1, min_recall=0.9), classes_task([1, 1])
    for _ in range(400):
        models = np.stack([np.zeros((20, 116)), random.normal(2 * labels, size=(20, 116))], 2)
        best = max(models, key=lambda logits: task.objective_value(objective, logits, labels, "none"))
        bias = task.fit_rule(objective, best, labels, "none", for_selection=False).bias
        kept.append(stats.norm.sf(-bias[1], 2) >= 0.9)
    assert np.mean(kept) >= 0.93  # 95%, less two standard errors of this simulation.


@pytest.mark.parametrize(
    ("train", "val", "images", "name"),
    [
        (1, 0.8, 1000, "overtrained"),
        (0.7, 0.69, 1000, "undertrained"),
        (0.97, 0.95, 1000, "well fitted"),
        (1, 0.9, 10, "well fitted"),
    ],
)
def test_verdicts(train, val, images, name):
    assert verdict(train, val, images, resolved()).name == name


def test_text_stays_text_in_a_spreadsheet():
    write_rows(text := io.StringIO(), [["=1+1", "@a", "-1", "-1+2", "a=b", -0.5]])
    assert text.getvalue() == "'=1+1,'@a,-1,'-1+2,a=b,-0.5\n"
