"""95% intervals. They cover the luck of which images were held out, not the luck of training."""

from collections.abc import Callable, Iterator
from statistics import NormalDist
from typing import Any

import numpy as np

from spotsweep.scoring.metrics import ConfusionCounts, f1_from_jaccard

Z = NormalDist().inv_cdf(0.975)
RESAMPLES = 1_000
NEGLIGIBLE_DESIGN_EFFECT = 1.1  # Groups can then widen an interval by less than 5%, which is not worth a bootstrap.


def wilson(hits: Any, total: Any) -> np.ndarray:
    """Return the lower and the upper ends of Wilson's interval, for proportions of independent images."""
    centre = hits + Z**2 / 2
    spread = Z * np.sqrt(hits * (total - hits) / np.maximum(total, 1) + Z**2 / 4)
    ends = np.array([centre - spread, centre + spread]) / (total + Z**2)
    return np.where(total > 0, np.clip(ends, 0, 1), np.nan)


def class_intervals(counts: ConfusionCounts) -> dict[str, np.ndarray]:
    """Return each class's interval for each of the rates in `ConfusionCounts.rates`."""
    intervals = {name: wilson(hits, total) for name, (hits, total) in counts.fractions().items()}
    return intervals | {"f1": f1_from_jaccard(intervals["jaccard"])}


def mean_interval(rates: np.ndarray, intervals: np.ndarray) -> np.ndarray:
    """Return an interval for the mean of the defined rates, from each one's own interval (Zou and Donner's MOVER)."""
    defined = ~np.isnan(rates)
    if not defined.any():
        return np.full(2, np.nan)
    spread = np.sqrt(((intervals - rates)[:, defined] ** 2).sum(1)) / defined.sum()
    return rates[defined].mean() + np.array([-1, 1]) * spread


def bootstrap(statistic: Callable[[np.ndarray], Any], groups: np.ndarray, resamples: int = RESAMPLES) -> np.ndarray:
    """Return the percentile interval of a statistic of rows, when whole groups are resampled."""
    values = np.ma.masked_invalid([statistic(rows) for rows in _resample(groups, resamples)])
    defined = values.count(0) > 0
    filled = np.where(defined, values.filled(np.nan), 0)  # NumPy warns about a column that is all NaN.
    ends = np.nanpercentile(filled, [2.5, 97.5], axis=0)
    return np.where(defined, ends, np.nan)


def bootstrap_t(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return the studentised bootstrap's interval for the mean of values that are skewed, and not negative.

    It works on the mean's logarithm, which keeps a lone outlier from making the interval absurd.
    """
    mean = values.mean()

    def pivot(rows: np.ndarray) -> float:
        sample = values[rows]
        return np.log(sample.mean() / mean) * sample.mean() / sample.std() if np.ptp(sample) else np.nan

    if not np.ptp(values):
        return np.full(2, mean)
    log_ends = np.log(mean) - values.std() / mean * bootstrap(pivot, groups)[::-1]
    return np.exp(log_ends.clip(max=np.log(values.max())))


def groups_matter(groups: np.ndarray) -> bool:
    """Whether enough images share groups for that to widen an interval, were each group's images to score alike."""
    sizes = np.unique_counts(groups).counts
    return bool(sizes @ sizes / len(groups) > NEGLIGIBLE_DESIGN_EFFECT)


def widest(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the smallest interval that contains both intervals."""
    return np.array([np.fmin(first[0], second[0]), np.fmax(first[1], second[1])])


def _resample(groups: np.ndarray, resamples: int) -> Iterator[np.ndarray]:
    names, members = np.unique(groups, return_inverse=True)
    random = np.random.default_rng(0)
    rows = np.arange(len(groups))
    for _ in range(resamples):
        drawn = np.bincount(random.integers(len(names), size=len(names)), minlength=len(names))
        yield np.repeat(rows, drawn[members])
