"""The scores of each class or tag against the rest."""

from abc import abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from spotsweep.scoring import metrics
from spotsweep.scoring.intervals import bootstrap, class_intervals, groups_matter, widest
from spotsweep.tasks.scores import ALL, Rows, Scores

REPORTED_RATES = ("precision", "recall", "specificity", "f1")


@dataclass(frozen=True, eq=False)
class PerClassScores(Scores):
    @abstractmethod
    def is_of(self, label: int) -> np.ndarray:
        """Return whether each image truly has this class."""

    @abstractmethod
    def counts_of(self, rows: Rows) -> metrics.ConfusionCounts: ...

    @property
    @abstractmethod
    def rankings(self) -> np.ndarray:
        """Each column ranks the images as that class's probability does."""

    @cached_property
    def counts(self) -> metrics.ConfusionCounts:
        return self.counts_of(ALL)

    @cached_property
    def rates(self) -> dict[str, np.ndarray]:
        return self.counts.rates()

    @cached_property
    def aucs(self) -> np.ndarray:
        return np.array([metrics.auc(ranking, self.is_of(label)) for label, ranking in enumerate(self.rankings.T)])

    @property
    def mistakes(self) -> int:
        return int(np.count_nonzero(self.error_sizes))

    @cached_property
    def resamples_groups(self) -> bool:
        """Groups may matter within one class, although they do not over all the images."""
        present = np.flatnonzero(self.counts.tp + self.counts.fn).tolist()
        return groups_matter(self.groups) or any(groups_matter(self.groups[self.is_of(label)]) for label in present)

    @cached_property
    def class_intervals(self) -> dict[str, np.ndarray]:
        """The confidence intervals of each class's rates, widened by a bootstrap if the images are grouped."""
        intervals = class_intervals(self.counts)
        if not self.resamples_groups:
            return intervals
        bounds_by_rate = bootstrap(lambda rows: list(self.counts_of(rows).rates().values()), self.groups).swapaxes(0, 1)
        resampled = dict(zip(self.rates, bounds_by_rate, strict=True))
        return {name: widest(interval, resampled[name]) for name, interval in intervals.items()}

    def details(self) -> dict[str, Any]:
        by_class = {}
        for label, name in enumerate(self.rule.classes):
            by_class[name] = {
                "images": int(self.counts.tp[label] + self.counts.fn[label]),
                "test": {rate: self.rates[rate][label] for rate in REPORTED_RATES} | {"auc": self.aucs[label]},
                "intervals": {rate: self.class_intervals[rate][:, label] for rate in REPORTED_RATES},
            }
        return {"mistakes": self.mistakes, "by_class": by_class}
