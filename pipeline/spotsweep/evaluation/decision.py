"""From logits to a label. Epochs and trials are scored under the rule that the served model follows."""

import math
from functools import cache

import numpy as np

from spotsweep.data.dataset import Summary
from spotsweep.evaluation import metrics
from spotsweep.records import Objective

RISK = 0.05  # That a working point misses its target.
MARGIN = 1e-4  # Keeps the image that set a threshold on its side of it, whatever the runtime's rounding.


class Judge:
    """The decision is the largest of the logits plus a bias."""

    def __init__(self, objective: Objective, train_counts: list[int], balance: str) -> None:
        self.objective = objective
        self._log_prior = np.log(np.array(train_counts) / sum(train_counts))
        # What turns logits that were trained on evened-out classes into those for the classes as they occur.
        self.offset = self._log_prior * (balance != "none")

    def bias(self, val_logits: np.ndarray, val_labels: np.ndarray, *, choosing: bool = False) -> np.ndarray:
        """The served model's; or, when `choosing`, the one under which epochs and trials are compared."""
        objective = self.objective
        if not (objective.min_recall or objective.max_fpr):
            return self.offset - self._log_prior * (objective.metric == "balanced_accuracy")
        guarded, error, needed = _guarantee(objective)
        leads = (val_logits[:, guarded] - val_logits[:, 1 - guarded])[val_labels == guarded]
        if len(leads) >= 2 * needed:  # The search favours lucky thresholds, so the served one is set on other images.
            leads = leads[choosing::2]
        return np.eye(2)[guarded] * (MARGIN - float(np.sort(leads)[max(0, misses_allowed(len(leads), error))]))

    def score(self, logits: np.ndarray, labels: np.ndarray, bias: np.ndarray, metric: str | None = None) -> float:
        decisions = (logits + bias).argmax(1)
        return metrics.score(
            metric or self.objective.metric, labels, logits + self.offset, decisions, self.objective.positive
        )

    def merit(self, val_logits: np.ndarray, val_labels: np.ndarray) -> float:
        score = self.score(val_logits, val_labels, self.bias(val_logits, val_labels, choosing=True))
        return 0.0 if math.isnan(score) else self.objective.sign * score


def _guarantee(objective: Objective) -> tuple[int, float, int]:
    """The class whose error rate a working point bounds, the bound, and the fewest images that can show it."""
    positive = objective.positive or 0
    guarded, error = (
        (positive, 1 - objective.min_recall) if objective.min_recall else (1 - positive, objective.max_fpr or 0)
    )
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


def fit_temperature(logits: np.ndarray, labels: np.ndarray) -> float:
    """Minimises the loss, as if one more image had every label: a flawless split would otherwise give 0."""
    from scipy.optimize import minimize_scalar

    def loss(log_temperature: float) -> float:
        logs = metrics.log_softmax(logits / math.exp(log_temperature))
        return -logs[np.arange(len(labels)), labels].sum() - logs.mean()

    return math.exp(minimize_scalar(loss, bounds=(-4, 4), method="bounded").x)
