"""From logits to a label. Epochs and trials are scored under the rule that the served model follows."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Self

import numpy as np

from spotsweep.scoring import metrics
from spotsweep.scoring.objective import RISK, Objective

MARGIN = 1e-4  # Keeps the image that set a threshold on its side of it, whatever the runtime's rounding.
CALIBRATION_VALUES = 2_000_000  # Calibration uses at most so many logits, which is plenty to fit two numbers.

Rows = np.ndarray | slice


@dataclass(frozen=True)
class DecisionRule:
    """A rule turns logits into decisions and probabilities. It decides for the largest of the logits plus `bias`."""

    positive: int | None
    bias: np.ndarray  # It moves the decisions, but not the probabilities.
    offset: np.ndarray  # Turns logits that were trained on balanced classes into those for the classes as they occur.
    temperature: float = 1.0

    def calibrated(self, val_logits: np.ndarray, val_labels: np.ndarray) -> Self:
        """Return a rule that makes the same decisions, with the temperature that a served model has."""
        temperature, _ = fit_calibration(val_logits + self.offset, val_labels)
        return replace(self, temperature=temperature)

    def calibrated_logits(self, logits: np.ndarray) -> np.ndarray:
        """Return the logits whose softmax is the model's probabilities."""
        return (logits + self.offset) / self.temperature

    def decide(self, logits: np.ndarray) -> np.ndarray:
        return (logits + self.bias).argmax(1)

    def metric_on_rows(self, metric: str, logits: np.ndarray, labels: np.ndarray) -> Callable[[Rows], float]:
        """Return a function that computes the metric on any selection of the rows."""
        decisions = self.decide(logits)
        corrected = self.calibrated_logits(logits)

        def score(rows: Rows) -> float:
            # A metric of the decisions alone reads only the number of classes from the logits.
            selected = corrected[rows] if metric in metrics.FROM_LOGITS else corrected
            return metrics.score(metric, labels[rows], selected, decisions[rows], self.positive)

        return score

    def score(self, metric: str, logits: np.ndarray, labels: np.ndarray) -> float:
        return self.metric_on_rows(metric, logits, labels)(slice(None))


@dataclass(frozen=True)
class Scorer:
    """A scorer fits a network's decision rule on its validation logits, and scores the network under that rule."""

    objective: Objective
    train_counts: list[int]
    balance: str
    val_labels: np.ndarray

    def rule(self, val_logits: np.ndarray, *, for_selection: bool = False) -> DecisionRule:
        """Fit the served model's rule, or when `for_selection`, the rule under which epochs and trials are compared."""
        log_prior = np.log(np.array(self.train_counts) / sum(self.train_counts))
        prior_share = 0.0
        if self.balance != "none":
            _, prior_share = fit_calibration(val_logits, self.val_labels, log_prior)
        offset = log_prior * prior_share
        if self.objective.has_operating_point:
            bias = self._operating_point_bias(val_logits, for_selection)
        else:
            # Balanced accuracy is highest when the prior is taken out.
            removed_share = 1.0 if self.objective.metric == "balanced_accuracy" else 0.0
            bias = offset - log_prior * removed_share
        return DecisionRule(self.objective.positive, bias, offset)

    def objective_value(self, val_logits: np.ndarray) -> float:
        """Return the validation score, signed so that more is better. An undefined score counts as 0."""
        rule = self.rule(val_logits, for_selection=True)
        score = rule.score(self.objective.metric, val_logits, self.val_labels)
        return 0.0 if math.isnan(score) else self.objective.sign * score

    def _operating_point_bias(self, val_logits: np.ndarray, for_selection: bool) -> np.ndarray:
        """Return the bias that keeps the bounded class's error rate within the operating point's bound."""
        bounded_class, max_error, min_images = self.objective.guarantee()
        margins = (val_logits[:, bounded_class] - val_logits[:, 1 - bounded_class])[self.val_labels == bounded_class]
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
        log_probabilities = metrics.log_softmax((logits + share * log_prior) / math.exp(log_temperature))
        cross_entropy = -log_probabilities[np.arange(len(labels)), labels].sum()
        # The second term is a uniformly labelled extra image, which keeps a flawless split from a temperature of 0.
        # The third pulls the share towards the theory's where the images leave it in doubt.
        return cross_entropy - log_probabilities.mean() + (1 - share) ** 2

    log_temperature, share = minimize(loss, [0, 1], bounds=[(-4, 4), (0, 1)], options={"ftol": 1e-7}).x
    return math.exp(log_temperature), float(share)
