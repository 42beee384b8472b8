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
CALIBRATION_VALUES = 2_000_000  # Of the logits; plenty for two numbers.

Rows = np.ndarray | slice


@dataclass(frozen=True)
class DecisionRule:
    """The decision is the largest of the logits plus `bias`."""

    positive: int | None
    bias: np.ndarray
    offset: np.ndarray  # Turns logits that were trained on evened-out classes into those for the classes as they occur.
    temperature: float = 1.0

    def calibrated(self, val_logits: np.ndarray, val_labels: np.ndarray) -> Self:
        """The same decisions, with the temperature that a served model has."""
        return replace(self, temperature=fit_calibration(val_logits + self.offset, val_labels)[0])

    def correct(self, logits: np.ndarray) -> np.ndarray:
        """The logits whose softmax is the model's probabilities."""
        return (logits + self.offset) / self.temperature

    def decide(self, logits: np.ndarray) -> np.ndarray:
        return (logits + self.bias).argmax(1)

    def scorer(self, metric: str, logits: np.ndarray, labels: np.ndarray) -> Callable[[Rows], float]:
        """A metric as a function of rows."""
        decisions, corrected = self.decide(logits), self.correct(logits)

        def score(rows: Rows) -> float:
            some = corrected[rows] if metric in metrics.FROM_LOGITS else corrected  # The others use only its width.
            return metrics.score(metric, labels[rows], some, decisions[rows], self.positive)

        return score

    def score(self, metric: str, logits: np.ndarray, labels: np.ndarray) -> float:
        return self.scorer(metric, logits, labels)(slice(None))


@dataclass(frozen=True)
class Scorer:
    """Fits a network's rule on its validation logits."""

    objective: Objective
    train_counts: list[int]
    balance: str
    val_labels: np.ndarray

    def rule(self, val_logits: np.ndarray, *, choosing: bool = False) -> DecisionRule:
        """The served model's; or, when `choosing`, the one under which epochs and trials are compared."""
        objective, log_prior = self.objective, np.log(np.array(self.train_counts) / sum(self.train_counts))
        offset = log_prior * (self.balance != "none" and fit_calibration(val_logits, self.val_labels, log_prior)[1])
        if not objective.has_operating_point:
            return DecisionRule(
                objective.positive, offset - log_prior * (objective.metric == "balanced_accuracy"), offset
            )
        guarded, error, needed = objective.guarantee()
        leads = (val_logits[:, guarded] - val_logits[:, 1 - guarded])[self.val_labels == guarded]
        if len(leads) >= 2 * needed:  # The search favours lucky thresholds, so the served one is set on other images.
            leads = leads[choosing::2]
        threshold = float(np.sort(leads)[max(0, misses_allowed(len(leads), error))]) - MARGIN
        return DecisionRule(objective.positive, -threshold * np.eye(2)[guarded], offset)

    def objective_value(self, val_logits: np.ndarray) -> float:
        score = self.rule(val_logits, choosing=True).score(self.objective.metric, val_logits, self.val_labels)
        return 0.0 if math.isnan(score) else self.objective.sign * score


@cache
def misses_allowed(images: int, error: float) -> int:
    """The most errors among so many images that still show a rate under `error`, one-sided. -1 if none would."""
    from scipy.stats import binom

    return int(np.searchsorted(binom.cdf(np.arange(images), images, error), RISK, "right")) - 1


def fit_calibration(logits: np.ndarray, labels: np.ndarray, log_prior: np.ndarray | float = 0) -> tuple[float, float]:
    """The temperature, and how much of the log prior to add first, that give the lowest loss.

    In theory all of it belongs after oversampling. But a network that has learnt a rare class's images by heart
    already finds that class rare in new ones.
    """
    from scipy.optimize import minimize

    count = CALIBRATION_VALUES // logits.shape[1]
    logits, labels = logits[:count], labels[:count]

    def loss(point: np.ndarray) -> float:
        logs = metrics.log_softmax((logits + point[1] * log_prior) / math.exp(point[0]))
        # One more image with every label keeps a flawless split from a temperature of 0. In doubt, trust the theory.
        return -logs[np.arange(len(labels)), labels].sum() - logs.mean() + (1 - point[1]) ** 2

    log_temperature, share = minimize(loss, [0, 1], bounds=[(-4, 4), (0, 1)], options={"ftol": 1e-7}).x
    return math.exp(log_temperature), float(share)
