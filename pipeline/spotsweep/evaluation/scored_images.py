"""The served model's scores on a set of test images, and their confidence intervals."""

from functools import cached_property

import numpy as np

from spotsweep.scoring import metrics
from spotsweep.scoring.decision import DecisionRule
from spotsweep.scoring.intervals import RESAMPLES, bootstrap, class_intervals, mean_interval, widest, wilson
from spotsweep.scoring.objective import Objective
from spotsweep.serving.classifier import calibrated

SLOW_RESAMPLES = 200  # For the metrics that need the logits, and not just the decisions.
NEGLIGIBLE_DESIGN_EFFECT = 1.1  # Groups can then widen an interval by less than 5%, which is not worth a bootstrap.


class ScoredImages:
    """These are images that a decision rule has been applied to. Each array has a row for each image."""

    def __init__(
        self, rule: DecisionRule, objective: Objective, logits: np.ndarray, labels: np.ndarray, groups: np.ndarray
    ) -> None:
        self._rule = rule
        self._objective = objective
        self._logits = logits
        self._groups = groups
        self.labels = labels
        self.decisions = rule.decide(logits)
        self.uncalibrated = calibrated(logits, [0], 1)
        self.probabilities = calibrated(logits, rule.offset, rule.temperature)
        self.counts = metrics.ConfusionCounts.of(labels, self.decisions, logits.shape[1])

    def subset(self, rows: np.ndarray) -> "ScoredImages":
        return ScoredImages(self._rule, self._objective, self._logits[rows], self.labels[rows], self._groups[rows])

    @cached_property
    def scores(self) -> dict[str, float]:
        """The scores, by metric."""
        positive = self._objective.positive
        names = ["accuracy", "balanced_accuracy", "f1", "macro_f1", "auc", "loss"]
        if positive is not None:
            names += ["precision", "recall", "specificity"]
        scores = {name: self._rule.score(name, self._logits, self.labels) for name in names}
        return scores | {
            "ece": metrics.ece(self.labels, self.probabilities, positive),
            "brier": metrics.brier(self.labels, self.probabilities),
            "ece_uncalibrated": metrics.ece(self.labels, self.uncalibrated, positive),
            "brier_uncalibrated": metrics.brier(self.labels, self.uncalibrated),
        }

    @cached_property
    def resamples_groups(self) -> bool:
        return groups_matter(self._groups, self.labels)

    @cached_property
    def class_intervals(self) -> dict[str, np.ndarray]:
        """The confidence intervals of each class's rates, widened by a bootstrap if the images are grouped."""
        intervals = class_intervals(self.counts)
        if not self.resamples_groups:
            return intervals

        def rates(rows: np.ndarray) -> list[np.ndarray]:
            counts = metrics.ConfusionCounts.of(self.labels[rows], self.decisions[rows], self._logits.shape[1])
            return list(counts.rates().values())

        bounds_by_rate = bootstrap(rates, self._groups).swapaxes(0, 1)
        resampled = dict(zip(self.counts.rates(), bounds_by_rate, strict=True))
        return {name: widest(interval, resampled[name]) for name, interval in intervals.items()}

    @cached_property
    def intervals(self) -> dict[str, np.ndarray]:
        """The confidence intervals of the objective's score, and of the scores that are rates."""
        rates = self.counts.rates()
        by_class = self.class_intervals
        positive = self._objective.positive
        intervals = {
            "accuracy": wilson(self.counts.tp.sum(), len(self.decisions)),
            "balanced_accuracy": mean_interval(rates["recall"], by_class["recall"]),
            "macro_f1": mean_interval(rates["f1"], by_class["f1"]),
        }
        intervals["f1"] = intervals["macro_f1"]
        if positive is not None:
            intervals |= {name: by_class[name][:, positive] for name in ("f1", "precision", "recall", "specificity")}
        for name in {self._objective.metric, *intervals}:
            if self.resamples_groups or name not in intervals:
                scorer = self._rule.metric_on_rows(name, self._logits, self.labels)
                resampled = bootstrap(scorer, self._groups, resamples_for(name))
                intervals[name] = widest(intervals.get(name, resampled), resampled)
        return intervals


def resamples_for(metric: str) -> int:
    return SLOW_RESAMPLES if metric in metrics.FROM_LOGITS else RESAMPLES


def groups_matter(groups: np.ndarray, labels: np.ndarray) -> bool:
    """Whether enough of the images, or of any one class, share groups for that to widen an interval."""
    by_class = [groups[labels == label] for label in np.unique(labels)]
    return max(map(_design_effect, [groups, *by_class])) > NEGLIGIBLE_DESIGN_EFFECT


def _design_effect(groups: np.ndarray) -> float:
    """Return the factor by which the variance of a mean grows if the images of each group all score alike."""
    sizes = np.unique_counts(groups).counts
    return float(sizes @ sizes / len(groups))
