"""Whether one model is better than another on the same images, or only luckier: a paired permutation test."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import stats

from spotsweep.scoring import metrics

CONFIDENCE = 0.95  # One-sided.
POWER = 0.8  # The chance that the further images which a verdict asks for do settle it.
PERMUTATIONS = 4096  # With up to 12 groups on which the models differ, these are all that there are.
RARE_CLASS_SHARE = 2 / 3  # Of a mistake. In simulations half let over 5% of equal models win; more costs power.
FEWEST_WINS = math.ceil(-math.log2(1 - CONFIDENCE))  # Fewer than this many in a row could be luck.


@dataclass(frozen=True)
class Predictions:
    """One model's, with a row for each image."""

    decisions: np.ndarray
    log_probabilities: np.ndarray


@dataclass(frozen=True)
class PairedTest:
    """The second model against the first. Each p-value is the chance of such a lead between equally good models."""

    metric: str
    images: int
    scores: tuple[float, float]
    p_better: float
    p_worse: float
    more_images: int | None  # About how many would settle it if the gap holds. None if there is no gap.

    @property
    def is_better(self) -> bool:
        return self.p_better <= 1 - CONFIDENCE

    @property
    def is_worse(self) -> bool:
        return self.p_worse <= 1 - CONFIDENCE


def paired_test(
    metric: str, labels: np.ndarray, groups: np.ndarray, models: tuple[Predictions, Predictions], positive: int | None
) -> PairedTest:
    """If the models are equally good, each group of images is as likely to favour the one as the other."""
    first, second = models
    by_group = np.bincount(np.unique(groups, return_inverse=True)[1], gains(metric, labels, first, second, positive))
    setbacks = _setback(metric, labels, groups, first, second), _setback(metric, labels, groups, second, first)
    was, now = (_score(metric, labels, each, positive) for each in models)
    return PairedTest(
        metric,
        len(labels),
        (was, now),
        p_better=_p_value(np.append(by_group, -setbacks[0])),
        p_worse=_p_value(np.append(-by_group, -setbacks[1])),
        more_images=_more_images(by_group, setbacks[0] if by_group.sum() > 0 else setbacks[1], len(labels)),
    )


def _score(metric: str, labels: np.ndarray, model: Predictions, positive: int | None) -> float:
    if metric == "f1" and positive is None:  # Both means must be over the same classes: those that have images.
        counts = metrics.ConfusionCounts.of(labels, model.decisions, model.log_probabilities.shape[1])
        return float(counts.rates()["f1"][np.unique(labels)].mean())
    return metrics.score(metric, labels, model.log_probabilities, model.decisions, positive)


def gains(metric: str, labels: np.ndarray, first: Predictions, second: Predictions, positive: int | None) -> np.ndarray:
    """Each image's part in the second model's lead. They add up to the difference between the two scores."""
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
    return wins / len(labels)


def _log_ratios(labels: np.ndarray, first: Predictions, second: Predictions) -> np.ndarray:
    rows = np.arange(len(labels))
    return second.log_probabilities[rows, labels] - first.log_probabilities[rows, labels]


def _auc_gains(labels: np.ndarray, first: Predictions, second: Predictions) -> np.ndarray:
    """How far an image moves past those on the other side of each class, among the ranks of both models."""
    present, moves = np.unique(labels), np.zeros(len(labels))
    if len(present) < 2:
        return moves
    scores = [metrics.class_scores(each.log_probabilities) for each in (first, second)]
    for label in present:
        ranks, is_own = stats.rankdata([each[:, label] for each in scores], axis=1), labels == label
        for side, sign in ((is_own, 1), (~is_own, -1)):
            others = np.sort(ranks[:, ~side], axis=None)
            was, now = (sum(np.searchsorted(others, each[side], end) for end in ("left", "right")) for each in ranks)
            moves[side] += sign * (now - was) / (4 * side.sum() * (~side).sum())
    return moves / len(present)


def _f1_gains(labels: np.ndarray, first: Predictions, second: Predictions, positive: int | None) -> np.ndarray:
    """A class's F1 is 2 TP / (its images + its predictions). Each decision adds to the divisor, and a hit to TP."""
    classes = first.log_probabilities.shape[1]
    counts = [metrics.ConfusionCounts.of(labels, each.decisions, classes) for each in (first, second)]
    f1 = np.nan_to_num([each.rates()["f1"] for each in counts]).mean(0)
    divisors = np.mean([2 * each.tp + each.fp + each.fn for each in counts], axis=0)
    counted = np.bincount(labels, minlength=classes) > 0 if positive is None else np.arange(classes) == positive
    weights = counted / counted.sum() / np.maximum(divisors, 0.5)
    was, now = (weights[d] * (2 * (d == labels) - f1[d]) for d in (first.decisions, second.decisions))
    return now - was


def _setback(metric: str, labels: np.ndarray, groups: np.ndarray, first: Predictions, second: Predictions) -> float:
    """What the second model would lose by a rare and costly mistake, which a small sample is likely to lack.

    The test counts one such mistake against it. Otherwise loss would favour whichever model is more confident, and a
    mean over classes whichever neglects a rare class.
    """
    classes = first.log_probabilities.shape[1]
    if metric == "loss":
        wrong = np.where(np.arange(classes) == labels[:, None], -np.inf, first.log_probabilities).argmax(1)
        return max(0.0, -_log_ratios(wrong, first, second).mean()) / len(np.unique(groups))
    if metric not in ("balanced_accuracy", "f1"):
        return 0.0
    sizes = np.array([len(np.unique(groups[labels == label])) for label in range(classes)])
    if (present := np.count_nonzero(sizes)) < 2:
        return 1.0
    neglected = np.bincount(second.decisions, minlength=classes) < np.bincount(first.decisions, minlength=classes)
    rarest = sizes[neglected & (sizes > 0)].min(initial=sizes.max())
    return RARE_CLASS_SHARE * (1 / rarest - 1 / sizes.max()) / present


def _p_value(gains: np.ndarray) -> float:
    gains = gains[np.abs(gains) > 1e-12]
    if len(gains) < 2:
        return 0.5 if gains.sum() > 0 else 1.0
    test = stats.permutation_test(
        [gains], np.sum, permutation_type="samples", n_resamples=PERMUTATIONS, batch=256, alternative="greater", rng=0
    )
    return float(test.pvalue)


def _more_images(gains: np.ndarray, setback: float, images: int) -> int | None:
    """With more images a lead grows in proportion, its noise by the square root, and the setback not at all."""
    if (lead := abs(gains.sum())) < 1e-9:
        return None
    z = stats.norm.ppf(CONFIDENCE) + stats.norm.ppf(POWER)
    factor = z**2 * (gains**2).sum() / lead**2 + (1 + z) * setback / lead
    return max(1, math.ceil(images * (factor - 1)))
