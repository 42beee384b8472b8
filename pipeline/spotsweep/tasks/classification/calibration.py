"""Fitting a classifier's temperature and threshold on validation."""

import math
from functools import cache

import numpy as np

from spotsweep.scoring.objective import RISK, Objective
from spotsweep.scoring.rules import log_softmax

MARGIN = 1e-4  # Keeps the image that set a threshold on its side of it, whatever the runtime's rounding.
CALIBRATION_VALUES = 2_000_000  # Calibration uses at most so many logits, which is plenty to fit two numbers.


def operating_point_bias(
    objective: Objective, logits: np.ndarray, labels: np.ndarray, for_selection: bool
) -> np.ndarray:
    """Return the bias that keeps the bounded class's error rate within the operating point's bound."""
    bounded_class, max_error, min_images = objective.guarantee()
    margins = (logits[:, bounded_class] - logits[:, 1 - bounded_class])[labels == bounded_class]
    if not len(margins):  # As in a fold that has no image of a rare class.
        return np.zeros(2)
    # The search favours lucky thresholds, so the served one is set on other images.
    if len(margins) >= 2 * min_images:
        margins = margins[1::2] if for_selection else margins[::2]
    misses = max(0, misses_allowed(len(margins), max_error))  # With too few images, nothing is guaranteed.
    threshold = float(np.sort(margins)[misses]) - MARGIN
    return -threshold * np.eye(2)[bounded_class]


@cache
def misses_allowed(images: int, error: float) -> int:
    """Return the most misses among so many images that still show an error rate under `error`, or -1 if none would.

    The test is one-sided.
    """
    from scipy.stats import binom

    cumulative = binom.cdf(np.arange(images), images, error)
    return int(np.searchsorted(cumulative, RISK, "right")) - 1


def fit_calibration(logits: np.ndarray, labels: np.ndarray, log_prior: np.ndarray | float = 0) -> tuple[float, float]:
    """Return the temperature, and the share of the log prior to add first, that give the lowest loss.

    In theory the whole log prior should be added after oversampling. But a network that has learnt a rare class's
    images by heart already finds that class rare in new ones.
    """
    from scipy.optimize import minimize

    count = CALIBRATION_VALUES // logits.shape[1]
    logits = logits[:count]
    labels = labels[:count]

    def loss(point: np.ndarray) -> float:
        log_temperature, share = point
        log_probabilities = log_softmax((logits + share * log_prior) / math.exp(log_temperature))
        cross_entropy = -log_probabilities[np.arange(len(labels)), labels].sum()
        # The second term is a uniformly labelled extra image, which keeps a flawless split from a temperature of 0.
        # The third pulls the share towards the theory's where the images leave it in doubt.
        return cross_entropy - log_probabilities.mean() + (1 - share) ** 2

    log_temperature, share = minimize(loss, [0, 1], bounds=[(-4, 4), (0, 1)], options={"ftol": 1e-7}).x
    return math.exp(log_temperature), float(share)
