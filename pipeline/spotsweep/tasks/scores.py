"""A model's scores on some images, and their confidence intervals."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from spotsweep.scoring.intervals import RESAMPLES, bootstrap, groups_matter, widest
from spotsweep.scoring.objective import Objective
from spotsweep.scoring.rules import Rule
from spotsweep.scoring.significance import Lead

RANKED_METRICS = ("auc", "map", "loss")  # They need more than the decisions, and get fewer resamples.
SLOW_RESAMPLES = 200

Rows = np.ndarray | slice
ALL = slice(None)


class Fit(NamedTuple):
    """This score, of at most 1, shows how well a model fits. No threshold that the user asked for affects it."""

    metric: str
    score: float
    images: float  # A plain accuracy on so many images is about as noisy.


@dataclass(frozen=True, eq=False)
class Scores(ABC):
    """These are images that a rule has been applied to. Each array has a row for each image."""

    SQUARED_ERROR: ClassVar[str] = "brier"  # What the task calls its mean squared error.

    objective: Objective
    rule: Rule
    outputs: np.ndarray
    targets: np.ndarray
    groups: np.ndarray

    def __len__(self) -> int:
        return len(self.targets)

    def subset(self, rows: np.ndarray) -> Self:
        return replace(self, outputs=self.outputs[rows], targets=self.targets[rows], groups=self.groups[rows])

    @abstractmethod
    def score(self, metric: str, rows: Rows = ALL) -> float: ...

    @property
    @abstractmethod
    def by_metric(self) -> dict[str, float]:
        """All the scores that are reported."""

    @property
    @abstractmethod
    def error_sizes(self) -> np.ndarray:
        """How badly each image is predicted. It is 0 for one that is right."""

    @property
    @abstractmethod
    def fit(self) -> Fit: ...

    @abstractmethod
    def squared_error_terms(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the uncalibrated predictions and the truth, whose squared distance is each image's squared error."""

    @abstractmethod
    def lead_over(self, first: Self, metric: str) -> Lead:
        """Test these scores against another model's on the same images."""

    def paired_score(self, metric: str) -> float:
        """Return the score that `lead_over` tests."""
        return self.score(metric)

    def details(self) -> dict[str, Any]:
        """Return the task's further fields of `evaluate --json`."""
        return {}

    def rule_details(self) -> dict[str, Any]:
        """Return the task's further fields of `best` in result.json."""
        return {}

    @cached_property
    def resamples_groups(self) -> bool:
        return groups_matter(self.groups)

    @cached_property
    def intervals(self) -> dict[str, np.ndarray]:
        metrics = dict.fromkeys([*self._formula_intervals, self.objective.metric])
        return {metric: self.interval(metric) for metric in metrics}

    def interval(self, metric: str) -> np.ndarray:
        """Return a 95% interval. Where there is a formula and the images are independent, it needs no bootstrap."""
        formula = self._formula_intervals.get(metric)
        if formula is not None and not self._doubts_formulas:
            return formula
        return self._resampled(metric) if formula is None else widest(formula, self._resampled(metric))

    def _resampled(self, metric: str) -> np.ndarray:
        return bootstrap(partial(self.score, metric), self.groups, resamples_for(metric))

    @property
    def _doubts_formulas(self) -> bool:
        return self.resamples_groups

    @property
    @abstractmethod
    def _formula_intervals(self) -> dict[str, np.ndarray | None]:
        """The metrics that get an interval, each with the one that a formula gives, if any."""

    def worst_rows(self, count: int) -> np.ndarray:
        """Return the rows of the worst mistakes, worst first."""
        rows = np.argsort(-self.error_sizes, kind="stable")[:count]
        return rows[self.error_sizes[rows] > 0]


def resamples_for(metric: str) -> int:
    return SLOW_RESAMPLES if metric in RANKED_METRICS else RESAMPLES
