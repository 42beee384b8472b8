"""The label reader of each task."""

from collections.abc import Callable
from dataclasses import dataclass

from spotsweep.data.listing import Listing
from spotsweep.data.sources.columns import Columns
from spotsweep.data.sources.labels.classes import read_classes
from spotsweep.data.sources.labels.numbers import only_numeric_column, read_numbers
from spotsweep.data.sources.labels.tags import read_tags
from spotsweep.spec.config import Data, TaskName


@dataclass(frozen=True)
class LabelReader:
    """How one task reads its labels, and what the sources need to know about it."""

    read: Callable[[Listing, Data], None]  # Replaces the cells of a listing's items with labels.
    find_column: Callable[[Columns], str | None] = lambda _: None  # In a table whose header does not show it.
    takes_flags: bool = False  # Whether a table's 0/1 columns are the labels, whatever lies beside them.
    has_classes: bool = False  # Whether each distinct label must be in every split.


LABEL_READERS: dict[TaskName, LabelReader] = {
    "classification": LabelReader(read_classes, has_classes=True),
    "multilabel": LabelReader(read_tags, takes_flags=True),
    "regression": LabelReader(read_numbers, find_column=only_numeric_column),
}
