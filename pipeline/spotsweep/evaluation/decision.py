"""From logits to a label. Epochs and trials are scored under the rule that the served model follows."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np

from spotsweep.data.dataset import Summary
from spotsweep.evaluation import metrics
from spotsweep.records import Objective

RISK = 0.05  # That a working point misses its target.
MARGIN = 1e-4  # Keeps the image that set a threshold on its side of it, whatever the runtime's rounding.
CALIBRATION_VALUES = 2_000_000  # Of the logits; plenty for two numbers.

Rows = np.ndarray | slice


@dataclass(frozen=True)
class Rule:
    """The decision is the largest of the logits plus `bias`."""

    positive: int | None
    bias: np.ndarray
    offset: np.ndarray  # Turns logits that were trained on evened-out classes into those for the classes as they occur.

    def decide(self, logits: np.ndarray) -> np.ndarray:
        return (logits + self.bias).argmax(1)

    def scorer(self, metric: str, logits: np.ndarray, labels: np.ndarray) -> Callable[[Rows], float]:
        """A metric as a function of rows."""
        decisions, corrected = self.decide(logits), logits + self.offset

        def score(rows: Rows) -> float:
            some = corrected[rows] if metric in metrics.FROM_LOGITS else corrected  # The others use only its width.
            return metrics.score(metric, labels[rows], some, decisions[rows], self.positive)

        return score

    def score(self, metric: str, logits: np.ndarray, labels: np.ndarray) -> float:
        return self.scorer(metric, logits, labels)(slice(None))


@dataclass(frozen=True)
class Judge:
    """Fits a network's rule on its validation logits."""

    objective: Objective
    train_counts: list[int]
    balance: str
    val_labels: np.ndarray

    def rule(self, val_logits: np.ndarray, *, choosing: bool = False) -> Rule:
        """The served model's; or, when `choosing`, the one under which epochs and trials are compared."""
        objective, log_prior = self.objective, np.log(np.array(self.train_counts) / sum(self.train_counts))
        offset = log_prior * (self.balance != "none" and fit_calibration(val_logits, self.val_labels, log_prior)[1])
        if not (objective.min_recall or objective.max_fpr):
            return Rule(objective.positive, offset - log_prior * (objective.metric == "balanced_accuracy"), offset)
        guarded, error, needed = _guarantee(objective)
        leads = (val_logits[:, guarded] - val_logits[:, 1 - guarded])[self.val_labels == guarded]
        if len(leads) >= 2 * needed:  # The search favours lucky thresholds, so the served one is set on other images.
            leads = leads[choosing::2]
        threshold = float(np.sort(leads)[max(0, misses_allowed(len(leads), error))]) - MARGIN
        return Rule(objective.positive, -threshold * np.eye(2)[guarded], offset)

    def merit(self, val_logits: np.ndarray) -> float:
        score = self.rule(val_logits, choosing=True).score(self.objective.metric, val_logits, self.val_labels)
        return 0.0 if math.isnan(score) else self.objective.sign * score


def _guarantee(objective: Objective) -> tuple[int, float, int]:
    """The class whose error rate a working point bounds, the bound, and the fewest images that can show it."""
    positive = objective.positive or 0
    guarded = positive if objective.min_recall else 1 - positive
    error = 1 - objective.min_recall if objective.min_recall else objective.max_fpr or 0
    return guarded, error, math.ceil(math.log(RISK) / math.log(1 - error))


@cache
def misses_allowed(images: int, error: float) -> int:
    """The most errors among so many images that still show a rate under `error`, one-sided. -1 if none would."""
    from scipy.stats import binom

    return int(np.searchsorted(binom.cdf(np.arange(images), images, error), RISK, "right")) - 1


def too_few_images(objective: Objective, data: Summary) -> str | None:
    """Why the working point's target cannot be shown on this validation split, if it cannot."""
    if not (objective.min_recall or objective.max_fpr):
        return None
    guarded, _, needed = _guarantee(objective)
    if (have := data.counts["val"][guarded]) >= 2 * needed:
        return None
    target = f"min_recall {objective.min_recall}" if objective.min_recall else f"max_fpr {objective.max_fpr}"
    count = f"validation images of {data.classes[guarded]}, and there are {have}"
    if have < needed:
        return f"{target} cannot be shown: that takes {needed} {count}. The threshold promises nothing."
    return (
        f"{target} is less than 95% sure, because the images that set the threshold also choose the winner. "
        f"Keeping the two apart takes {2 * needed} {count}."
    )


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
