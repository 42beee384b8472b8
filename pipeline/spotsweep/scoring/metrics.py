"""Scores of a classifier. Workers call these after every epoch, so they need only NumPy."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from spotsweep.serving.classifier import log_softmax

CALIBRATION_BINS = 15
FROM_LOGITS = ("auc", "loss")  # The other metrics need only the decisions.


@dataclass(frozen=True)
class ConfusionCounts:
    """Each class against the rest."""

    tp: np.ndarray
    fp: np.ndarray
    fn: np.ndarray
    tn: np.ndarray

    @classmethod
    def of(cls, labels: np.ndarray, decisions: np.ndarray, classes: int) -> Self:
        tp = np.bincount(labels[labels == decisions], minlength=classes)
        fp, fn = np.bincount(decisions, minlength=classes) - tp, np.bincount(labels, minlength=classes) - tp
        return cls(tp, fp, fn, len(labels) - tp - fp - fn)

    def fractions(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """The rates that are so many out of so many. F1 is 2 j / (1 + j) of `jaccard`."""
        return {
            "precision": (self.tp, self.tp + self.fp),
            "recall": (self.tp, self.tp + self.fn),
            "specificity": (self.tn, self.tn + self.fp),
            "fpr": (self.fp, self.tn + self.fp),
            "fnr": (self.fn, self.tp + self.fn),
            "jaccard": (self.tp, self.tp + self.fp + self.fn),
        }

    def rates(self) -> dict[str, np.ndarray]:
        """NaN where a rate is undefined."""
        with np.errstate(invalid="ignore"):
            rates = {name: hits / total for name, (hits, total) in self.fractions().items()}
        return rates | {"f1": f1_from_jaccard(rates["jaccard"])}


def f1_from_jaccard(jaccard: np.ndarray) -> np.ndarray:
    return 2 * jaccard / (1 + jaccard)


def score(metric: str, labels: np.ndarray, logits: np.ndarray, decisions: np.ndarray, positive: int | None) -> float:
    """With two classes, `f1`, `recall` and `specificity` are the positive class's; with more, `f1` is the mean."""
    if metric == "accuracy":
        return float(np.mean(labels == decisions))
    if metric == "loss":
        return float(-log_softmax(logits)[np.arange(len(labels)), labels].mean())
    if metric == "auc":
        return defined_mean(aucs(labels, logits))
    rates = ConfusionCounts.of(labels, decisions, logits.shape[1]).rates()
    if metric == "balanced_accuracy":
        return defined_mean(rates["recall"])
    return defined_mean(rates[metric]) if positive is None else float(rates[metric][positive])


def defined_mean(values: np.ndarray) -> float:
    defined = values[~np.isnan(values)]
    return float(defined.mean()) if len(defined) else np.nan


def class_scores(logits: np.ndarray) -> np.ndarray:
    """Columns that rank images as each class's probability does, without its rounding to 1."""
    return logits - logits[:, ::-1] if logits.shape[1] == 2 else log_softmax(logits)


def aucs(labels: np.ndarray, logits: np.ndarray) -> np.ndarray:
    """The area under each class's ROC curve; NaN for a class that is absent, or alone."""
    areas = np.full(logits.shape[1], np.nan)
    for label, scores in enumerate(class_scores(logits).T):
        own, others = scores[labels == label], np.sort(scores[labels != label])
        if len(own) and len(others):
            below = np.searchsorted(others, own, "left") + np.searchsorted(others, own, "right")
            areas[label] = below.mean() / (2 * len(others))
    return areas


def brier(labels: np.ndarray, probabilities: np.ndarray) -> float:
    """The squared distance from the one-hot label, from 0 to 2."""
    return float(np.mean((probabilities**2).sum(1) - 2 * probabilities[np.arange(len(labels)), labels] + 1))


def reliability(
    labels: np.ndarray, probabilities: np.ndarray, positive: int | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each occupied bin of probability: its mean, how often the class is the true one, and the bin's share.

    The class is the likeliest, or of two the positive one: a lean towards it would cancel out among the likeliest.
    """
    classes = probabilities.argmax(1) if positive is None else positive
    confidence, right = probabilities[np.arange(len(labels)), classes], labels == classes
    bins = np.searchsorted(np.linspace(0, 1, CALIBRATION_BINS + 1)[1:-1], confidence)
    sizes = np.bincount(bins)
    used = sizes > 0
    confidences, hits = (np.bincount(bins, values)[used] / sizes[used] for values in (confidence, right))
    return confidences, hits, sizes[used] / len(bins)


def ece(labels: np.ndarray, probabilities: np.ndarray, positive: int | None) -> float:
    confidence, accuracy, share = reliability(labels, probabilities, positive)
    return float(share @ np.abs(confidence - accuracy))


def bias_and_variance(labels: np.ndarray, members: np.ndarray) -> dict[str, float]:
    """Splits the mean Brier score of the members' probabilities. The squared bias includes the labels' own noise."""
    return {
        "members_brier": float(np.mean([brier(labels, member) for member in members])),
        "squared_bias": brier(labels, members.mean(0)),
        "variance": float(members.var(0).sum(1).mean()),
    }
