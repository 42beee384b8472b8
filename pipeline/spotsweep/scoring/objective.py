"""What a sweep optimises: a metric, or an operating point."""

import math

from pydantic import BaseModel

RISK = 0.05  # The accepted chance that an operating point misses its target.
ERROR_METRICS = ("loss", "rmse", "mae")  # Of these, less is better.


class Objective(BaseModel):
    """An objective says what makes one model better than another, and how a model decides."""

    metric: str  # A `search.metric`, or the rate that an operating point leaves free: recall or specificity.
    positive: int | None = None
    max_fpr: float | None = None
    min_recall: float | None = None
    is_cross_validated: bool = False

    @property
    def sign(self) -> int:
        """A score times this sign is an objective value, of which more is better."""
        return -1 if self.metric in ERROR_METRICS else 1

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
