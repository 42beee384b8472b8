"""Testing two classifiers on the same images, by each image's part in the difference between their scores."""

from dataclasses import dataclass

import numpy as np

from spotsweep.scoring import metrics
from spotsweep.scoring.significance import Lead, lead_of_gains

# This share of one mistake on a rare class counts against a model. In simulations, a half let over 5% of equally good
# models win, and a larger share costs power.
RARE_CLASS_SHARE = 2 / 3


@dataclass(frozen=True)
class Predictions:
    """These are one model's predictions, with a row for each image."""

    decisions: np.ndarray
    log_probabilities: np.ndarray


def lead(
    metric: str, labels: np.ndarray, groups: np.ndarray, models: tuple[Predictions, Predictions], positive: int | None
) -> Lead:
    """Test the second model against the first."""
    first, second = models
    if metric == "macro_f1":  # Which is the F1 of a task with no positive class.
        metric, positive = "f1", None
    penalties = _penalty(metric, labels, groups, second, first), _penalty(metric, labels, groups, first, second)
    return lead_of_gains(gains(metric, labels, first, second, positive), groups, penalties)


def score(metric: str, labels: np.ndarray, model: Predictions, positive: int | None) -> float:
    """Compute a metric. A mean F1 is over the classes that have images, which are the same for both models."""
    if metric == "macro_f1" or (metric == "f1" and positive is None):
        counts = metrics.ConfusionCounts.of(labels, model.decisions, model.log_probabilities.shape[1])
        return float(counts.rates()["f1"][np.unique(labels)].mean())
    return metrics.score(metric, labels, model.log_probabilities, model.decisions, positive)


def gains(metric: str, labels: np.ndarray, first: Predictions, second: Predictions, positive: int | None) -> np.ndarray:
    """Return each image's part in the second model's lead. The parts add up to the difference between the scores."""
    if metric == "auc":
        return _auc_gains(labels, first, second)
    if metric == "f1":
        return _f1_gains(labels, first, second, positive)
    if metric == "loss":
        return _log_ratios(labels, first, second) / len(labels)
    wins = (second.decisions == labels).astype(float) - (first.decisions == labels)
    if metric == "balanced_accuracy":
        sizes = np.bincount(labels)
        return wins / sizes[labels] / np.count_nonzero(sizes)
    assert metric == "accuracy", metric
    return wins / len(labels)


def _log_ratios(labels: np.ndarray, first: Predictions, second: Predictions) -> np.ndarray:
    rows = np.arange(len(labels))
    return second.log_probabilities[rows, labels] - first.log_probabilities[rows, labels]


def _auc_gains(labels: np.ndarray, first: Predictions, second: Predictions) -> np.ndarray:
    """Return how far each image moves past those on the other side of each class, among the ranks of both models."""
    from scipy.stats import rankdata

    present = np.unique(labels)
    moves = np.zeros(len(labels))
    if len(present) < 2:
        return moves
    class_scores = [metrics.class_scores(model.log_probabilities) for model in (first, second)]
    for label in present:
        ranks = rankdata([scores[:, label] for scores in class_scores], axis=1)
        is_own = labels == label
        for side, sign in ((is_own, 1), (~is_own, -1)):
            others = np.sort(ranks[:, ~side], axis=None)
            before = _twice_below(others, ranks[0, side])
            after = _twice_below(others, ranks[1, side])
            moves[side] += sign * (after - before) / (4 * side.sum() * (~side).sum())
    return moves / len(present)


def _twice_below(ordered: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return twice the number of `ordered` that lie below each value. A tie counts as half below."""
    return np.searchsorted(ordered, values, "left") + np.searchsorted(ordered, values, "right")


def _f1_gains(labels: np.ndarray, first: Predictions, second: Predictions, positive: int | None) -> np.ndarray:
    """A class's F1 is 2 TP / (its images + its predictions). Each decision adds to the divisor, and a hit to TP."""
    classes = first.log_probabilities.shape[1]
    confusions = [metrics.ConfusionCounts.of(labels, model.decisions, classes) for model in (first, second)]
    f1 = np.nan_to_num([counts.rates()["f1"] for counts in confusions]).mean(0)
    divisors = np.mean([2 * counts.tp + counts.fp + counts.fn for counts in confusions], axis=0)
    counted = np.bincount(labels, minlength=classes) > 0 if positive is None else np.arange(classes) == positive
    weights = counted / counted.sum() / np.maximum(divisors, 0.5)

    def contributions(decisions: np.ndarray) -> np.ndarray:
        return weights[decisions] * (2 * (decisions == labels) - f1[decisions])

    return contributions(second.decisions) - contributions(first.decisions)


def _penalty(metric: str, labels: np.ndarray, groups: np.ndarray, first: Predictions, second: Predictions) -> float:
    """Return what the second model would lose by a rare and costly mistake, which a small sample is likely to lack.

    The test counts one such mistake against it. Otherwise loss would favour whichever model is more confident, and a
    mean over classes whichever neglects a rare class.
    """
    classes = first.log_probabilities.shape[1]
    if metric == "loss":
        is_true_class = np.arange(classes) == labels[:, None]
        likeliest_wrong = np.where(is_true_class, -np.inf, first.log_probabilities).argmax(1)
        return max(0.0, -_log_ratios(likeliest_wrong, first, second).mean()) / len(np.unique(groups))
    if metric not in ("balanced_accuracy", "f1"):
        return 0.0
    sizes = np.array([len(np.unique(groups[labels == label])) for label in range(classes)])
    present = np.count_nonzero(sizes)
    if present < 2:
        return 1.0
    neglected = np.bincount(second.decisions, minlength=classes) < np.bincount(first.decisions, minlength=classes)
    rarest = sizes[neglected & (sizes > 0)].min(initial=sizes.max())
    return RARE_CLASS_SHARE * (1 / rarest - 1 / sizes.max()) / present
