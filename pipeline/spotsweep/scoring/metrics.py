"""Scores of classes and tags. Workers call these after every epoch, so they need only NumPy."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from spotsweep.scoring.rules import log_softmax

CALIBRATION_BINS = 15
FROM_LOGITS = ("auc", "loss")  # The other metrics need only the decisions.


@dataclass(frozen=True)
class ConfusionCounts:
    """These are the true and false positives and negatives of each class against the rest."""

    tp: np.ndarray
    fp: np.ndarray
    fn: np.ndarray
    tn: np.ndarray

    @classmethod
    def of(cls, labels: np.ndarray, decisions: np.ndarray, classes: int) -> Self:
        tp = np.bincount(labels[labels == decisions], minlength=classes)
        fp = np.bincount(decisions, minlength=classes) - tp
        fn = np.bincount(labels, minlength=classes) - tp
        return cls(tp, fp, fn, len(labels) - tp - fp - fn)

    @classmethod
    def of_tags(cls, truth: np.ndarray, decisions: np.ndarray) -> Self:
        """Count from two boolean arrays that have a column for each tag."""
        tp = (truth & decisions).sum(0)
        fp = decisions.sum(0) - tp
        fn = truth.sum(0) - tp
        return cls(tp, fp, fn, len(truth) - tp - fp - fn)

    def fractions(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """Return the numerator and denominator of each rate that is a proportion. F1 follows from `jaccard`."""
        return {
            "precision": (self.tp, self.tp + self.fp),
            "recall": (self.tp, self.tp + self.fn),
            "specificity": (self.tn, self.tn + self.fp),
            "fpr": (self.fp, self.tn + self.fp),
            "fnr": (self.fn, self.tp + self.fn),
            "jaccard": (self.tp, self.tp + self.fp + self.fn),
        }

    def rates(self) -> dict[str, np.ndarray]:
        """Return each class's rates, with NaN where one is undefined."""
        with np.errstate(invalid="ignore"):
            rates = {name: hits / total for name, (hits, total) in self.fractions().items()}
        return rates | {"f1": f1_from_jaccard(rates["jaccard"])}


def f1_from_jaccard(jaccard: np.ndarray) -> np.ndarray:
    return 2 * jaccard / (1 + jaccard)


def score(metric: str, labels: np.ndarray, logits: np.ndarray, decisions: np.ndarray, positive: int | None) -> float:
    """Compute a metric.

    With two classes, `f1`, `recall` and `specificity` are the positive class's. With more, `f1` is the classes' mean.
    """
    if metric == "accuracy":
        return float(np.mean(labels == decisions))
    if metric == "loss":
        return float(-log_softmax(logits)[np.arange(len(labels)), labels].mean())
    if metric == "auc":
        return defined_mean(np.array([auc(column, labels == own) for own, column in enumerate(class_scores(logits).T)]))
    rates = ConfusionCounts.of(labels, decisions, logits.shape[1]).rates()
    if metric == "balanced_accuracy":
        return defined_mean(rates["recall"])
    if metric == "macro_f1":
        return defined_mean(rates["f1"])
    return defined_mean(rates[metric]) if positive is None else float(rates[metric][positive])


def defined_mean(values: np.ndarray) -> float:
    defined = values[~np.isnan(values)]
    return float(defined.mean()) if len(defined) else np.nan


def class_scores(logits: np.ndarray) -> np.ndarray:
    """Return columns that rank the images as each class's probability does, without its rounding to 1."""
    return logits - logits[:, ::-1] if logits.shape[1] == 2 else log_softmax(logits)


def auc(ranking: np.ndarray, is_positive: np.ndarray) -> float:
    """Return the area under the ROC curve, or NaN if no image is positive or all are."""
    positives = ranking[is_positive]
    negatives = np.sort(ranking[~is_positive])
    if not (len(positives) and len(negatives)):
        return np.nan
    below = np.searchsorted(negatives, positives, "left") + np.searchsorted(negatives, positives, "right")
    return float(below.mean() / (2 * len(negatives)))


def precision_recall_counts(ranking: np.ndarray, is_positive: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the true positives and the predicted positives at each distinct threshold, from the highest down."""
    order = np.argsort(-ranking)
    last_of_ties = np.flatnonzero(np.diff(ranking[order], append=-np.inf))
    return is_positive[order].cumsum()[last_of_ties], last_of_ties + 1


def average_precision(ranking: np.ndarray, is_positive: np.ndarray) -> float:
    """Return the mean of the precision at each positive image, or NaN if there is none."""
    if not is_positive.any():
        return np.nan
    hits, predicted = precision_recall_counts(ranking, is_positive)
    return float(np.diff(hits, prepend=0) @ (hits / predicted) / hits[-1])


def brier(labels: np.ndarray, probabilities: np.ndarray) -> float:
    """Return the Brier score: the mean squared distance from the one-hot label, from 0 to 2."""
    of_true_class = probabilities[np.arange(len(labels)), labels]
    return float(np.mean((probabilities**2).sum(1) - 2 * of_true_class + 1))


class Reliability(NamedTuple):
    """This is a reliability diagram. Each array has a value for each bin that holds any prediction."""

    confidence: np.ndarray  # The mean predicted probability.
    frequency: np.ndarray  # How often what was predicted is true.
    share: np.ndarray  # Of all the predictions.

    @classmethod
    def of(cls, probabilities: np.ndarray, is_true: np.ndarray) -> Self:
        inner_edges = np.linspace(0, 1, CALIBRATION_BINS + 1)[1:-1]
        bins = np.searchsorted(inner_edges, probabilities)
        sizes = np.bincount(bins)
        used = sizes > 0
        confidence = np.bincount(bins, probabilities)[used] / sizes[used]
        frequency = np.bincount(bins, is_true)[used] / sizes[used]
        return cls(confidence, frequency, sizes[used] / len(bins))

    @property
    def error(self) -> float:
        """The expected calibration error."""
        return float(self.share @ np.abs(self.confidence - self.frequency))


def reliability(labels: np.ndarray, probabilities: np.ndarray, positive: int | None) -> Reliability:
    """Return the reliability of the likeliest class.

    With two classes it is that of the positive one, because a lean towards it would cancel out among the likeliest.
    """
    classes = probabilities.argmax(1) if positive is None else positive
    return Reliability.of(probabilities[np.arange(len(labels)), classes], labels == classes)


def bias_and_variance(members: np.ndarray, truth: np.ndarray) -> tuple[float, float, float]:
    """Return the ensemble members' mean squared error, and its two parts: the squared bias and the variance.

    `members` are predictions as (member, image, output). The squared bias includes the labels' own noise.
    """
    error = ((members - truth) ** 2).sum(2).mean()
    squared_bias = ((members.mean(0) - truth) ** 2).sum(1).mean()
    return float(error), float(squared_bias), float(members.var(0).sum(1).mean())
