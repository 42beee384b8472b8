"""What a sweep optimises: a metric, or an operating point."""

import math
from typing import Self

from pydantic import BaseModel

from spotsweep.data.dataset import DataSummary
from spotsweep.errors import BadInput, suggest
from spotsweep.spec.config import Config
from spotsweep.spec.resolve import DEFAULTS_VERSION

RISK = 0.05  # The accepted chance that an operating point misses its target.


class Objective(BaseModel):
    """An objective says what makes one model better than another, and how a model decides."""

    metric: str  # A `search.metric`, or the rate that an operating point leaves free: recall or specificity.
    positive: int | None
    max_fpr: float | None = None
    min_recall: float | None = None
    is_cross_validated: bool = False

    @classmethod
    def of(cls, config: Config, data: DataSummary, defaults: int = DEFAULTS_VERSION) -> Self:
        """Return the objective that a sweep file asks for on this data, or raise BadInput if the two do not fit."""
        _check_settings(config, data)
        return cls(
            metric=_metric(config, data, defaults),
            positive=_positive_class(config, data),
            max_fpr=config.evaluate.max_fpr,
            min_recall=config.evaluate.min_recall,
            is_cross_validated=bool(config.search.folds),
        )

    @property
    def sign(self) -> int:
        """A score times this sign is an objective value, of which more is better."""
        return -1 if self.metric == "loss" else 1

    @property
    def has_operating_point(self) -> bool:
        return bool(self.min_recall or self.max_fpr)

    def guarantee(self) -> tuple[int, float, int]:
        """Return the class whose error rate is bounded, the bound, and the fewest images that can show it."""
        positive = self.positive or 0
        if self.min_recall:
            bounded_class = positive
            max_error = 1 - self.min_recall
        else:
            bounded_class = 1 - positive
            max_error = self.max_fpr or 0
        min_images = math.ceil(math.log(RISK) / math.log(1 - max_error))
        return bounded_class, max_error, min_images

    def too_few_images(self, data: DataSummary) -> str | None:
        """Return why the operating point's target cannot be shown on this validation split, or None if it can."""
        if not self.has_operating_point:
            return None
        bounded_class, _, min_images = self.guarantee()
        have = validation_counts(data, self.is_cross_validated)[bounded_class]
        if have >= 2 * min_images:
            return None
        target = f"min_recall {self.min_recall}" if self.min_recall else f"max_fpr {self.max_fpr}"
        count = f"validation images of {data.classes[bounded_class]}, and there are {have}"
        if have < min_images:
            return f"{target} cannot be shown: that takes {min_images} {count}. The threshold promises nothing."
        return (
            f"{target} is less than 95% sure, because the images that set the threshold also choose the winner. "
            f"Keeping the two apart takes {2 * min_images} {count}."
        )


def validation_counts(data: DataSummary, is_cross_validated: bool) -> list[int]:
    """Return how many images of each class a trial is scored on."""
    if is_cross_validated:
        return [train + val for train, val in zip(data.counts["train"], data.counts["val"], strict=True)]
    return data.counts["val"]


def _check_settings(config: Config, data: DataSummary) -> None:
    positive = config.data.positive
    binary_only = {
        "evaluate.max_fpr": config.evaluate.max_fpr,
        "evaluate.min_recall": config.evaluate.min_recall,
        "data.positive": positive,
    }
    for key, value in binary_only.items():
        if value and len(data.classes) != 2:
            raise BadInput(f"{key}: is for two classes, and the data has {len(data.classes)}. Remove it.")
    if positive and positive not in data.classes:
        raise BadInput(f"data.positive: there is no class {positive!r}. {suggest(positive, data.classes)}")
    has_operating_point = bool(config.evaluate.max_fpr or config.evaluate.min_recall)
    if has_operating_point and config.search.metric:
        raise BadInput(
            "search.metric: evaluate.max_fpr ranks trials by recall, and evaluate.min_recall by specificity. "
            "Remove the metric."
        )
    val_classes = sum(count > 0 for count in validation_counts(data, bool(config.search.folds)))
    if (has_operating_point or config.search.metric == "auc") and val_classes < 2:
        raise BadInput("data.source: this objective needs two classes in the validation split. Add images.")


def _metric(config: Config, data: DataSummary, defaults: int) -> str:
    if config.evaluate.max_fpr:
        return "recall"
    if config.evaluate.min_recall:
        return "specificity"
    if config.search.metric:
        return config.search.metric
    if not data.is_imbalanced:
        return "accuracy"
    if defaults == 1:
        return "balanced_accuracy"
    return "macro_f1" if len(data.classes) == 2 else "f1"  # With more than two classes, `f1` is their mean.


def _positive_class(config: Config, data: DataSummary) -> int | None:
    """Return the index of `data.positive`, or else of the rarer of two classes. More classes have no positive one."""
    if config.data.positive:
        return data.classes.index(config.data.positive)
    if len(data.classes) != 2:
        return None
    train_counts = data.counts["train"]
    return 1 if train_counts[1] <= train_counts[0] else 0
