"""A regression model's scores. The targets are in their own units here."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np

from spotsweep.scoring.intervals import bootstrap_t, widest, wilson
from spotsweep.scoring.rules import NumberRule
from spotsweep.scoring.significance import Lead, lead_of_gains
from spotsweep.tasks.scores import ALL, Fit, Rows, Scores

METRICS = ("rmse", "mae", "r2")
MIN_IMAGES = 5  # Fewer give no interval.
BASELINE = "baseline_"  # The prefix of the scores of always predicting the training split's mean.


@dataclass(frozen=True, eq=False)
class NumberScores(Scores):
    SQUARED_ERROR: ClassVar[str] = "mse"

    rule: NumberRule

    @cached_property
    def predictions(self) -> np.ndarray:
        return self.rule.predict(self.outputs)

    @cached_property
    def error_sizes(self) -> np.ndarray:
        return np.abs(self.predictions - self.targets)

    @cached_property
    def is_covered(self) -> np.ndarray:
        return self.error_sizes <= self.rule.half_width

    def score(self, metric: str, rows: Rows = ALL) -> float:
        truth = self.targets[rows]
        if metric == "coverage":
            return float(self.is_covered[rows].mean())
        if metric.startswith(BASELINE):
            return _score(metric.removeprefix(BASELINE), truth - self.rule.mean, truth)
        return _score(metric, self.error_sizes[rows], truth)

    @cached_property
    def by_metric(self) -> dict[str, float]:
        return {metric: self.score(metric) for metric in self._formula_intervals}

    @cached_property
    def _formula_intervals(self) -> dict[str, np.ndarray | None]:
        resampled = [*METRICS, *(BASELINE + metric for metric in METRICS)]
        return dict.fromkeys(resampled) | {"coverage": wilson(self.is_covered.sum(), len(self))}

    def _resampled(self, metric: str) -> np.ndarray:
        """Errors are skewed, so a percentile bootstrap of few images is too narrow. A studentised one widens it."""
        if len(np.unique(self.groups)) < MIN_IMAGES:
            return np.full(2, np.nan)
        ends = super()._resampled(metric)
        if metric not in METRICS:
            return ends
        least, most = bootstrap_t(self.error_sizes ** (1 if metric == "mae" else 2), self.groups)
        extremes = [
            _score(metric, np.array([end if metric == "mae" else end**0.5]), self.targets) for end in (least, most)
        ]
        return widest(ends, np.sort(extremes))

    def show(self, value: float) -> str:
        """Format a label or a prediction to a thousandth of the targets' spread."""
        decimals = max(0, 3 - math.floor(math.log10(self.rule.std)))
        return f"{value:,.{decimals}f}"

    @cached_property
    def fit(self) -> Fit:
        return Fit("r2", self.score("r2"), len(self))

    def squared_error_terms(self) -> tuple[np.ndarray, np.ndarray]:
        return self.predictions[:, None], self.targets[:, None]

    def lead_over(self, first: Self, metric: str) -> Lead:
        """RMSE and R² order two models as their squared errors do."""
        power = 1 if metric == "mae" else 2
        gains = (first.error_sizes / self.rule.std) ** power - (self.error_sizes / self.rule.std) ** power
        return lead_of_gains(gains / len(self), self.groups)

    def rule_details(self) -> dict[str, Any]:
        return {"half_width": self.rule.half_width}


def _score(metric: str, errors: np.ndarray, truth: np.ndarray) -> float:
    if metric == "mae":
        return float(np.abs(errors).mean())
    squared = float(np.mean(errors**2))
    if metric == "rmse":
        return math.sqrt(squared)
    return 1 - squared / float(truth.var()) if np.ptp(truth) else math.nan
