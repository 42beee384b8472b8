"""What is known of a data set's targets."""

import re
from typing import Any

from pydantic import BaseModel, Field, model_validator

from spotsweep.errors import BadInput
from spotsweep.spec.config import TaskName

MAX_CLASSES = 10_000

LabelsBySplit = dict[str, list[str]]


class NumberScale(BaseModel):
    """These are the statistics of a numeric target, over the training split."""

    mean: float
    std: float
    limits: tuple[float, float]


class TargetSummary(BaseModel):
    """This is the part of a data set's summary that a task is built from."""

    task: TaskName = "classification"
    classes: list[str]  # The classes or the tags. A number has none.
    counts: dict[str, list[int]]  # For each split, by class.
    sizes: dict[str, int] = {}  # The number of images in each split.
    scale: NumberScale | None = Field(default=None, exclude_if=lambda scale: scale is None)

    @property
    def outputs(self) -> list[str]:
        """The names of a network's outputs."""
        return self.classes or ["label"]

    @model_validator(mode="before")
    @classmethod
    def _with_sizes(cls, given: Any) -> Any:
        """Earlier versions stored no sizes, since each image had one class."""
        if isinstance(given, dict) and isinstance(given.get("counts"), dict) and "sizes" not in given:
            return given | {"sizes": {split: sum(counts) for split, counts in given["counts"].items()}}
        return given


def in_order(classes: set[str], order: list[str]) -> list[str]:
    """Put classes or tags in the source's own order, or if it has none, in an order that has 2 before 10."""
    if len(classes) > MAX_CLASSES:
        raise BadInput(f"data.source: has {len(classes):,} classes, over {MAX_CLASSES:,}. Check data.label_column.")
    return [name for name in order if name in classes] or sorted(classes, key=_naturally)


def _naturally(label: str) -> list[tuple[int, str]]:
    return [(int(part), part) if part.isdecimal() else (-1, part) for part in re.split(r"(\d+)", label)]
