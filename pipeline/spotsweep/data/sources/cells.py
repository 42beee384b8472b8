"""The cells of a labels file or a Parquet file, and which of its columns hold the labels."""

import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from spotsweep.data.sources import columns
from spotsweep.data.sources.advice import alternatives, some_of
from spotsweep.data.sources.columns import Columns
from spotsweep.data.sources.flags import are_one_hot, flag_cells, flags_among, set_in_each_row
from spotsweep.data.sources.labels.numbers import are_numbers
from spotsweep.data.sources.labels.readers import LABEL_READERS, LabelReader
from spotsweep.errors import BadInput
from spotsweep.spec.config import Data

# Columns that are never the labels: those of image sizes and boxes, and those that Label Studio adds.
BOOKKEEPING = re.compile(
    r"|id|index|unnamed0|width|height|channels|format|(roi|bbox)?[xy](\d|min|max)|annotationid|annotator"
    r"|(created|updated)at|leadtime"
)
MOST_CHOICES = 8


@dataclass
class Cells:
    """The cells of a file, by column. Each conclusion about them is drawn when it is first needed."""

    path: Path
    columns: Columns  # Without a header, they are called 1, 2 and so on.
    image_column: str
    has_header: bool
    data: Data

    @property
    def _reader(self) -> LabelReader:
        return LABEL_READERS[self.data.task or "classification"]

    @cached_property
    def split_column(self) -> str | None:
        taken = (self.image_column, self.named_label_column, *self._listed_columns)
        return columns.split_column({name: values for name, values in self.columns.items() if name not in taken})

    @cached_property
    def group_columns(self) -> list[str]:
        found = columns.group_columns(list(self.columns), self.data)
        taken = (self.image_column, self.named_label_column, *self.flag_columns)
        return [name for name in found if self.data.group_by or name not in taken]

    @cached_property
    def named_label_column(self) -> str | None:
        return columns.label_column(list(self.columns), self.data, str(self.path))

    @cached_property
    def _listed_columns(self) -> Columns:
        return {name: self.columns[name] for name in columns.listed_columns(list(self.columns), self.data, self.path)}

    @cached_property
    def unexplained(self) -> Columns:
        """The columns that are not known to hold something other than the labels."""
        known = {self.image_column, self.split_column, *columns.group_columns(list(self.columns), self.data)}
        return {
            name: values
            for name, values in self.columns.items()
            if name not in known and any(values) and not BOOKKEEPING.fullmatch(columns.plain(name))
        }

    @cached_property
    def class_columns(self) -> list[str]:
        """Those of the unexplained columns whose values repeat as classes do."""
        return [name for name, values in self.unexplained.items() if 2 <= len(set(values)) <= len(values) / 2]

    @cached_property
    def _flags(self) -> Columns:
        """The unexplained columns of 0 and 1, if there are several."""
        found = flags_among(self.unexplained) if self.has_header else {}
        return found if len(found) > 1 else {}

    @cached_property
    def _possible_tags(self) -> Columns:
        """Beside other columns of 0 and 1, one called `person` names no group, and one called `train` may be a tag."""
        if not self._flags:
            return {}
        groups = [] if self.data.group_by else columns.group_columns(list(self.columns), self.data)
        names = {*self._flags, *groups, self._train_column}
        return flags_among({name: values for name, values in self.columns.items() if name in names and any(values)})

    @property
    def _train_column(self) -> str | None:
        return self.split_column if columns.plain(self.split_column or "") == "train" else None

    @cached_property
    def column_for_task(self) -> str | None:
        """The only column that suits `data.task`, where the task can tell."""
        return self._reader.find_column(self.unexplained)

    @cached_property
    def flag_columns(self) -> Columns:
        """The columns of 0 and 1 that hold the labels, if any do."""
        if self.data.label_column or self.named_label_column or self.column_for_task:
            return self._listed_columns
        if are_one_hot(set_in_each_row(self._flags)):
            return self._flags
        is_clear = self._reader.takes_flags or self.unexplained.keys() == self._flags.keys()
        return self._possible_tags if is_clear and not self._train_column else {}

    @cached_property
    def _flagged(self) -> list[list[str]]:
        return set_in_each_row(self.flag_columns)

    @cached_property
    def has_tag_columns(self) -> bool:
        """Whether the labels are columns of 0 and 1 that are not just a way to write classes."""
        return bool(self.flag_columns) and (self._reader.takes_flags or not are_one_hot(self._flagged))

    @property
    def declares_labels(self) -> bool:
        """Whether the header or a setting shows which columns hold the labels."""
        is_settled = self._listed_columns or self._reader.takes_flags or not self.has_tag_columns
        return bool(self.named_label_column or (self.flag_columns and is_settled))

    @cached_property
    def label_column(self) -> str | None:
        """The column that is named for the labels, or else the only one that can hold them."""
        if self.named_label_column or self.flag_columns or self.data.label_column:
            return self.named_label_column
        possible = list(self.unexplained)
        if len(possible) > 1 and not self.has_header:  # The numbers after a class name are a box.
            possible = [name for name in possible if not re.fullmatch(r"[-\d.]+", self.columns[name][0])]
        return self.column_for_task or (possible[0] if len(possible) == 1 else None)

    @cached_property
    def labels(self) -> list[str] | None:
        if self.flag_columns:
            return flag_cells(self._flagged)
        return self.columns[self.label_column] if self.label_column else None

    def unclear_labels(self) -> BadInput:
        """Return the refusal for a file that does not show which columns hold the labels."""
        if self.data.label_column:
            return columns.no_such_column("label_column", self.data.label_column, self.path.name, list(self.columns))
        others = [name for name in self.columns if name and name != self.image_column]
        if not others:
            return BadInput(f"{self.path}: lists images, and no labels. Add a column called label.")
        numeric = [name for name, values in self.unexplained.items() if are_numbers(Counter(values))]
        likely = [name for name in others if name in self.class_columns or name in numeric]
        names = sorted(likely or others, key=self._flags.__contains__)[:MOST_CHOICES]
        choices = [(f"{name} ({some_of(filter(None, self.columns[name]))})", {"label_column": name}) for name in names]
        return BadInput(
            f"{self.path}: names the images, but which of its columns ({some_of(self.columns, 30)}) holds the labels?"
            f"{alternatives([*choices, *self._choices_of_tags()])}"
        )

    def _choices_of_tags(self) -> list[tuple[str, dict[str, list[str]]]]:
        tags = list(self._possible_tags)
        choices = [("a tag for each 0/1 column", {"label_column": tags})] if tags else []
        if self._train_column in tags:
            others = [name for name in tags if name != self._train_column]
            choices.append((f"those tags, with {self._train_column} as the split", {"label_column": others}))
        return choices
