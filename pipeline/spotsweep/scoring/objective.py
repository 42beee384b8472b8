"""What a sweep is after."""

import math
from typing import Self

from pydantic import BaseModel

from spotsweep.data.dataset import DataSummary
from spotsweep.errors import BadInput, suggest
from spotsweep.spec.config import Config

RISK = 0.05  # That a working point misses its target.


class Objective(BaseModel):
    """What makes one model better than another, and how it decides."""

    metric: str  # A `search.metric`, or the rate that a working point leaves free: recall or specificity.
    positive: int | None
    max_fpr: float | None = None
    min_recall: float | None = None

    @classmethod
    def of(cls, config: Config, data: DataSummary) -> Self:
        max_fpr, min_recall, positive = config.evaluate.max_fpr, config.evaluate.min_recall, config.data.positive
        needing_two = {"evaluate.max_fpr": max_fpr, "evaluate.min_recall": min_recall, "data.positive": positive}
        for key, value in needing_two.items():
            if value and len(data.classes) != 2:
                raise BadInput(f"{key}: is for two classes, and the data has {len(data.classes)}. Remove it.")
        if positive and positive not in data.classes:
            raise BadInput(f"data.positive: there is no class {positive!r}. {suggest(positive, data.classes)}")
        if (max_fpr or min_recall) and config.search.metric:
            raise BadInput("search.metric: a working point ranks trials by the other error. Remove the metric.")
        if (max_fpr or min_recall or config.search.metric == "auc") and sum(map(bool, data.counts["val"])) < 2:
            raise BadInput("data.source: this objective needs two classes in the validation split. Add images.")
        rarer = int(data.counts["train"][1] <= data.counts["train"][0])
        default = "balanced_accuracy" if data.is_imbalanced else "accuracy"
        return cls(
            metric="recall" if max_fpr else "specificity" if min_recall else config.search.metric or default,
            positive=data.classes.index(positive) if positive else rarer if len(data.classes) == 2 else None,
            max_fpr=max_fpr,
            min_recall=min_recall,
        )

    @property
    def sign(self) -> int:
        """A score times this is a merit, of which more is better."""
        return -1 if self.metric == "loss" else 1

    @property
    def has_operating_point(self) -> bool:
        return bool(self.min_recall or self.max_fpr)

    def guarantee(self) -> tuple[int, float, int]:
        """The class whose error rate the working point bounds, the bound, and the fewest images that can show it."""
        positive = self.positive or 0
        guarded, error = (positive, 1 - self.min_recall) if self.min_recall else (1 - positive, self.max_fpr or 0)
        return guarded, error, math.ceil(math.log(RISK) / math.log(1 - error))

    def too_few_images(self, data: DataSummary) -> str | None:
        """Why the working point's target cannot be shown on this validation split, if it cannot."""
        if not self.has_operating_point:
            return None
        guarded, _, needed = self.guarantee()
        if (have := data.counts["val"][guarded]) >= 2 * needed:
            return None
        target = f"min_recall {self.min_recall}" if self.min_recall else f"max_fpr {self.max_fpr}"
        count = f"validation images of {data.classes[guarded]}, and there are {have}"
        if have < needed:
            return f"{target} cannot be shown: that takes {needed} {count}. The threshold promises nothing."
        return (
            f"{target} is less than 95% sure, because the images that set the threshold also choose the winner. "
            f"Keeping the two apart takes {2 * needed} {count}."
        )
