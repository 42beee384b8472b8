"""Scores of a classifier. Workers call these after every epoch, so they need only NumPy."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from spotsweep.serving.classifier import log_softmax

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
        return defined_mean(aucs(labels, logits))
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


def aucs(labels: np.ndarray, logits: np.ndarray) -> np.ndarray:
    """Return the area under each class's ROC curve, or NaN for a class that is absent or is the only one."""
    areas = np.full(logits.shape[1], np.nan)
    for label, scores in enumerate(class_scores(logits).T):
        own = scores[labels == label]
        others = np.sort(scores[labels != label])
        if len(own) and len(others):
            below = np.searchsorted(others, own, "left") + np.searchsorted(others, own, "right")
            areas[label] = below.mean() / (2 * len(others))
    return areas


def brier(labels: np.ndarray, probabilities: np.ndarray) -> float:
    """Return the Brier score: the mean squared distance from the one-hot label, from 0 to 2."""
    of_true_class = probabilities[np.arange(len(labels)), labels]
    return float(np.mean((probabilities**2).sum(1) - 2 * of_true_class + 1))


def reliability(
    labels: np.ndarray, probabilities: np.ndarray, positive: int | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each occupied bin's mean probability, how often the class is the true one there, and its share of images.

    The class is the likeliest one. With two classes it is the positive one, because a lean towards that would cancel
    out among the likeliest.
    """
    classes = probabilities.argmax(1) if positive is None else positive
    confidence = probabilities[np.arange(len(labels)), classes]
    is_right = labels == classes
    inner_edges = np.linspace(0, 1, CALIBRATION_BINS + 1)[1:-1]
    bins = np.searchsorted(inner_edges, confidence)
    sizes = np.bincount(bins)
    used = sizes > 0
    mean_confidence = np.bincount(bins, confidence)[used] / sizes[used]
    accuracy = np.bincount(bins, is_right)[used] / sizes[used]
    return mean_confidence, accuracy, sizes[used] / len(bins)


def ece(labels: np.ndarray, probabilities: np.ndarray, positive: int | None) -> float:
    """Return the expected calibration error."""
    confidence, accuracy, share = reliability(labels, probabilities, positive)
    return float(share @ np.abs(confidence - accuracy))


def bias_and_variance(labels: np.ndarray, members: np.ndarray) -> dict[str, float]:
    """Split the ensemble members' mean Brier score in two. The squared bias includes the labels' own noise."""
    return {
        "members_brier": float(np.mean([brier(labels, member) for member in members])),
        "squared_bias": brier(labels, members.mean(0)),
        "variance": float(members.var(0).sum(1).mean()),
    }
