"""A multi-label model's scores."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from spotsweep.scoring import metrics
from spotsweep.scoring.intervals import mean_interval, wilson
from spotsweep.scoring.rules import MIN_PROBABILITY, TagRule, log_sigmoid
from spotsweep.scoring.significance import Lead, lead_of_gains, lead_of_swaps
from spotsweep.tasks.per_class import PerClassScores
from spotsweep.tasks.scores import ALL, Fit, Rows

RANKING_METRICS = {"map": metrics.average_precision, "auc": metrics.auc}


@dataclass(frozen=True, eq=False)
class TagScores(PerClassScores):
    rule: TagRule

    @cached_property
    def decisions(self) -> np.ndarray:
        return self.rule.decide(self.outputs)

    @cached_property
    def rankings(self) -> np.ndarray:
        return self.rule.calibrated_logits(self.outputs)

    @cached_property
    def probabilities(self) -> np.ndarray:
        return self.rule.probabilities(self.outputs)

    @cached_property
    def uncalibrated(self) -> np.ndarray:
        return np.exp(log_sigmoid(self.outputs))

    @cached_property
    def average_precisions(self) -> np.ndarray:
        return np.array(list(map(metrics.average_precision, self.rankings.T, self.targets.T)))

    def is_of(self, label: int) -> np.ndarray:
        return self.targets[:, label]

    def counts_of(self, rows: Rows) -> metrics.ConfusionCounts:
        return metrics.ConfusionCounts.of_tags(self.targets[rows], self.decisions[rows])

    def score(self, metric: str, rows: Rows = ALL) -> float:
        if metric == "loss":
            return float(self._losses[rows].mean())
        values = self.rankings if metric in RANKING_METRICS else self.decisions
        return _score(metric, values[rows], self.targets[rows])

    @cached_property
    def by_metric(self) -> dict[str, float]:
        names = ["map", "f1", "macro_f1", "micro_f1", "exact_match", "auc", "loss"]
        scores = {name: self.score(name) for name in names}
        for suffix, probabilities in (("", self.probabilities), ("_uncalibrated", self.uncalibrated)):
            scores[f"ece{suffix}"] = self.reliability(probabilities).error
            scores[f"brier{suffix}"] = float(np.mean((probabilities - self.targets) ** 2))
        return scores

    @property
    def _doubts_formulas(self) -> bool:
        """An image's tags may be wrong together, which the formulas leave out."""
        return True

    def _resampled(self, metric: str) -> np.ndarray:
        """Resampling shifts a mean over tags that have few images, so the interval is moved back onto the score."""
        ends = super()._resampled(metric)
        return (ends - ends.mean() + self.score(metric)).clip(0, 1) if metric == "map" else ends

    @cached_property
    def _formula_intervals(self) -> dict[str, np.ndarray | None]:
        macro_f1 = mean_interval(self.rates["f1"], self.class_intervals["f1"])
        hits, total = self.counts.fractions()["jaccard"]
        return {
            "map": None,
            "f1": macro_f1,
            "macro_f1": macro_f1,
            "micro_f1": metrics.f1_from_jaccard(wilson(hits.sum(), total.sum())),
            "exact_match": wilson(len(self) - self.mistakes, len(self)),
        }

    @cached_property
    def error_sizes(self) -> np.ndarray:
        """The size of a mistake is the model's confidence in the image's most wrongly decided tag."""
        distances = np.abs(self.probabilities - self.targets).clip(min=MIN_PROBABILITY)
        return np.where(self.decisions == self.targets, 0, distances).max(1)

    @cached_property
    def fit(self) -> Fit:
        return Fit("map", self.score("map"), len(self))

    def reliability(self, probabilities: np.ndarray) -> metrics.Reliability:
        return metrics.Reliability.of(probabilities.ravel(), self.targets.ravel())

    def squared_error_terms(self) -> tuple[np.ndarray, np.ndarray]:
        weight = len(self.rule.classes) ** -0.5  # The Brier score is a mean over the tags.
        return weight * self.uncalibrated, weight * self.targets

    def lead_over(self, first: Self, metric: str) -> Lead:
        if metric == "loss":
            return lead_of_gains((first._losses - self._losses) / len(self), self.groups)
        if metric in RANKING_METRICS:  # Ranks can be swapped between two models, whatever the scales of their logits.
            from scipy.stats import rankdata

            values = [rankdata(model.rankings, axis=0) for model in (first, self)]
        else:
            values = [first.decisions, self.decisions]
        return lead_of_swaps(lambda swapped: _score(metric, swapped, self.targets), values[0], values[1], self.groups)

    def details(self) -> dict[str, Any]:
        details = super().details()
        for tag, average_precision in zip(self.rule.classes, self.average_precisions, strict=True):
            details["by_class"][tag]["test"]["average_precision"] = average_precision
        return details

    def rule_details(self) -> dict[str, Any]:
        return {"thresholds": dict(zip(self.rule.classes, self.rule.thresholds, strict=True))}

    @cached_property
    def _losses(self) -> np.ndarray:
        return -log_sigmoid(np.where(self.targets, self.rankings, -self.rankings)).sum(1)


def _score(metric: str, values: np.ndarray, targets: np.ndarray) -> float:
    """Compute a metric of the rankings, or of the decisions. A mean leaves out the tags for which it is undefined."""
    if of_one_tag := RANKING_METRICS.get(metric):
        return metrics.defined_mean(np.array(list(map(of_one_tag, values.T, targets.T))))
    if metric == "exact_match":
        return float((values == targets).all(1).mean())
    if metric == "micro_f1":
        values = values.reshape(-1, 1)
        targets = targets.reshape(-1, 1)
    return metrics.defined_mean(metrics.ConfusionCounts.of_tags(targets, values).rates()["f1"])
