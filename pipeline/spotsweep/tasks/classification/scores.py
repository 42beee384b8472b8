"""A classifier's scores."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from spotsweep.scoring import metrics
from spotsweep.scoring.intervals import mean_interval, wilson
from spotsweep.scoring.rules import MIN_PROBABILITY, ClassRule, log_softmax
from spotsweep.scoring.significance import Lead
from spotsweep.tasks.classification import paired
from spotsweep.tasks.per_class import PerClassScores
from spotsweep.tasks.scores import ALL, Fit, Rows

TRADED_METRICS = ("accuracy", "macro_f1", "balanced_accuracy")
CONFUSIONS_LISTED = 10


class Confusion(NamedTuple):
    label: str
    predicted: str
    images: int
    share: float  # Of the label's images.


@dataclass(frozen=True, eq=False)
class ClassScores(PerClassScores):
    rule: ClassRule
    uneven_prior: np.ndarray | None  # Each class's share of the training images, if the classes are uneven.

    @cached_property
    def decisions(self) -> np.ndarray:
        return self.rule.decide(self.outputs)

    @cached_property
    def logits(self) -> np.ndarray:
        return self.rule.calibrated_logits(self.outputs)

    @cached_property
    def probabilities(self) -> np.ndarray:
        return self.rule.probabilities(self.outputs)

    @cached_property
    def uncalibrated(self) -> np.ndarray:
        return np.exp(log_softmax(self.outputs))

    @cached_property
    def rankings(self) -> np.ndarray:
        return metrics.class_scores(self.logits)

    def is_of(self, label: int) -> np.ndarray:
        return self.targets == label

    def counts_of(self, rows: Rows) -> metrics.ConfusionCounts:
        return metrics.ConfusionCounts.of(self.targets[rows], self.decisions[rows], len(self.rule.classes))

    def score(self, metric: str, rows: Rows = ALL) -> float:
        # A metric of the decisions alone reads only the number of classes from the logits.
        logits = self.logits[rows] if metric in metrics.FROM_LOGITS else self.logits
        return metrics.score(metric, self.targets[rows], logits, self.decisions[rows], self.objective.positive)

    @cached_property
    def by_metric(self) -> dict[str, float]:
        names = ["accuracy", "balanced_accuracy", "f1", "macro_f1", "auc", "loss"]
        if self.objective.positive is not None:
            names += ["precision", "recall", "specificity"]
        return {name: self.score(name) for name in names} | {
            "ece": self.reliability(self.probabilities).error,
            "brier": metrics.brier(self.targets, self.probabilities),
            "ece_uncalibrated": self.reliability(self.uncalibrated).error,
            "brier_uncalibrated": metrics.brier(self.targets, self.uncalibrated),
        }

    @cached_property
    def _formula_intervals(self) -> dict[str, np.ndarray | None]:
        by_class = self.class_intervals
        macro_f1 = mean_interval(self.rates["f1"], by_class["f1"])
        intervals: dict[str, np.ndarray | None] = {
            "accuracy": wilson(self.counts.tp.sum(), len(self)),
            "balanced_accuracy": mean_interval(self.rates["recall"], by_class["recall"]),
            "macro_f1": macro_f1,
            "f1": macro_f1,
        }
        if (positive := self.objective.positive) is not None:
            intervals |= {name: by_class[name][:, positive] for name in ("f1", "precision", "recall", "specificity")}
        return intervals

    @cached_property
    def error_sizes(self) -> np.ndarray:
        """The size of a mistake is the model's confidence in it."""
        confidences = self.probabilities[np.arange(len(self)), self.decisions].clip(min=MIN_PROBABILITY)
        return np.where(self.decisions == self.targets, 0, confidences)

    @cached_property
    def fit(self) -> Fit:
        if self.uneven_prior is None:
            return Fit("accuracy", self._deciding_by(1).score("accuracy"), len(self))
        sizes = np.unique_counts(self.targets).counts
        score = self._deciding_by(self.uneven_prior).score("balanced_accuracy")
        return Fit("balanced_accuracy", score, len(sizes) ** 2 / (1 / sizes).sum())

    @cached_property
    def decision_trade(self) -> dict[str, dict[str, float]]:
        """For uneven classes, the scores of deciding by the likeliest class, and by balanced accuracy's rule."""
        prior = self.uneven_prior
        if prior is None:
            return {}
        trade = {}
        for name, scores in {"likeliest": self._deciding_by(1), "balanced": self._deciding_by(prior)}.items():
            recalls = scores.rates["recall"]
            extremes = {"commonest": recalls[prior.argmax()], "rarest": recalls[prior.argmin()]}
            trade[name] = {metric: scores.score(metric) for metric in TRADED_METRICS} | extremes
        return trade

    def _deciding_by(self, prior: np.ndarray | float) -> Self:
        """Return the scores of deciding for the class whose probability, divided by `prior`, is highest."""
        return replace(self, rule=replace(self.rule, bias=self.rule.offset - np.log(prior)))

    @cached_property
    def confusions(self) -> list[Confusion]:
        """The commonest pairs of a true and a predicted class."""
        is_wrong = self.decisions != self.targets
        pairs = Counter(sorted(zip(self.targets[is_wrong], self.decisions[is_wrong], strict=True)))
        names = self.rule.classes
        sizes = self.counts.tp + self.counts.fn
        return [
            Confusion(names[label], names[predicted], images, images / sizes[label])
            for (label, predicted), images in pairs.most_common(CONFUSIONS_LISTED)
        ]

    def confusion_matrix(self, side: int) -> np.ndarray:
        """Count the images by true and predicted class. With more than `side` classes, neighbours share a cell."""
        classes = len(self.rule.classes)
        side = min(side, classes)
        cells = self.targets * side // classes * side + self.decisions * side // classes
        return np.bincount(cells, minlength=side**2).reshape(side, side)

    def reliability(self, probabilities: np.ndarray) -> metrics.Reliability:
        return metrics.reliability(self.targets, probabilities, self.objective.positive)

    @cached_property
    def threshold(self) -> float | None:
        """With two classes, the calibrated probability above which the positive class is predicted."""
        positive = self.objective.positive
        return None if positive is None else float(self.rule.probabilities(-self.rule.bias[None])[0, positive])

    def squared_error_terms(self) -> tuple[np.ndarray, np.ndarray]:
        return self.uncalibrated, self.targets[:, None] == np.arange(len(self.rule.classes))

    def lead_over(self, first: Self, metric: str) -> Lead:
        models = first._predictions, self._predictions
        return paired.lead(metric, self.targets, self.groups, models, self.objective.positive)

    def paired_score(self, metric: str) -> float:
        return paired.score(metric, self.targets, self._predictions, self.objective.positive)

    @cached_property
    def _predictions(self) -> paired.Predictions:
        return paired.Predictions(self.decisions, log_softmax(self.logits).clip(min=math.log(MIN_PROBABILITY)))

    def details(self) -> dict[str, Any]:
        positive = None if self.objective.positive is None else self.rule.classes[self.objective.positive]
        return super().details() | {"positive": positive, "confusions": [pair._asdict() for pair in self.confusions]}

    def rule_details(self) -> dict[str, Any]:
        return {"temperature": self.rule.temperature, "threshold": self.threshold}
