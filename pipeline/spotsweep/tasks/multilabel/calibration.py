"""Fitting each tag's calibration and threshold on validation."""

import numpy as np

from spotsweep.scoring.metrics import precision_recall_counts
from spotsweep.scoring.rules import log_sigmoid

CALIBRATION_VALUES = 2_000_000  # Calibration uses at most so many logits,
MIN_CALIBRATION_IMAGES = 2_000  # but at least so many images.
SHRINKAGE = 4.0  # The precision of a Gaussian prior on how far a tag's log scale, or offset, is from the shared one.


def fit_platt(logits: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the scale and the offset of each tag's logit that give the lowest loss.

    All tags share a scale, and each departs from it only as far as its own images show, so a rare tag stays safe.
    """
    from scipy.optimize import minimize

    tags = logits.shape[1]
    count = max(MIN_CALIBRATION_IMAGES, CALIBRATION_VALUES // tags)
    logits = logits[:count].astype(np.float64)
    smoothing = 1 / (targets[:count].size + 1)  # It keeps a flawless split from an infinite scale.
    soft_targets = targets[:count] * (1 - smoothing) + smoothing / 2

    def unpack(point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        log_scales, offsets = point[1:].reshape(2, tags)
        return np.exp(point[0] + log_scales), offsets

    def loss_and_gradient(point: np.ndarray) -> tuple[float, np.ndarray]:
        scale, offset = unpack(point)
        calibrated = scale * logits + offset
        log_probabilities = log_sigmoid(calibrated)
        loss = ((1 - soft_targets) * calibrated - log_probabilities).sum() + SHRINKAGE * point[1:] @ point[1:] / 2
        residuals = np.exp(log_probabilities) - soft_targets
        by_log_scale = (residuals * logits).sum(0) * scale
        own = np.concatenate([by_log_scale, residuals.sum(0)]) + SHRINKAGE * point[1:]
        return loss, np.append(by_log_scale.sum(), own)

    start = np.zeros(1 + 2 * tags)
    bounds = [(-4, 4)] * (1 + tags) + [(None, None)] * tags
    return unpack(minimize(loss_and_gradient, start, jac=True, bounds=bounds, options={"ftol": 1e-7}).x)


def fit_thresholds(logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return the threshold on each tag's calibrated probability that gives it the best F1.

    That threshold is half of the best F1 (Lipton, Elkan and Naryanaswamy, 2014), which is far less noisy than the
    probability at which these images happen to reach it. A tag with no validation image gets 0.5.
    """
    thresholds = np.full(logits.shape[1], 0.5)
    for tag in np.flatnonzero(targets.any(0)):
        hits, predicted = precision_recall_counts(logits[:, tag], targets[:, tag])
        thresholds[tag] = (hits / (predicted + hits[-1])).max()
    return thresholds
