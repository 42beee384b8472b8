"""A table that names the images, and what its columns say about them."""

import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from pathlib import Path

from spotsweep.data.listing import SPLIT_NAMES, split_named, words
from spotsweep.data.sources import columns
from spotsweep.data.sources.advice import how_to_set
from spotsweep.data.sources.columns import Columns
from spotsweep.data.sources.files import folder_of, is_image_name, stem_of
from spotsweep.data.sources.tables.finder import Finder
from spotsweep.errors import BadInput
from spotsweep.spec.config import Data

# Columns that are never the labels: those of image sizes and boxes, and those that Label Studio adds.
BOOKKEEPING = re.compile(
    r"|id|index|unnamed0|width|height|channels|format|(roi|bbox)?[xy](\d|min|max)|annotationid|annotator"
    r"|(created|updated)at|leadtime"
)
DOUBT = {"-1", "-1.0"}  # As CheXpert marks an uncertain finding.


@dataclass
class Table:
    """The cells of a table, by column. Each conclusion about them is drawn when it is first needed."""

    name: str
    path: Path
    columns: Columns  # Without a header, they are called 1, 2 and so on.
    lines: list[int]
    image_column: str
    has_header: bool
    finder: Finder
    data: Data

    def where(self, row: int) -> str:
        return f"{self.path}: line {self.lines[row]}"

    @cached_property
    def split(self) -> str | None:
        """The split that the table's own name, or its folder's, gives to its rows."""
        stem = stem_of(self.name)
        named = {SPLIT_NAMES.get(word) for word in words(stem.lower().replace("trainval", "train"))} - {None}
        mentioned = named.pop() if len(named) == 1 else None
        return split_named(stem) or mentioned or split_named(self.path.parent.name)

    @cached_property
    def split_column(self) -> str | None:
        taken = (self.image_column, self.named_label_column)
        return columns.split_column({name: values for name, values in self.columns.items() if name not in taken})

    @cached_property
    def splits(self) -> list[str | None]:
        """The split that each row gives."""
        if (column := self.split_column) is None:
            return [None] * len(self.lines)
        cells = self.columns[column]
        splits: dict[str, str | None] = {}
        for row, cell in enumerate(cells):
            if cell not in splits:
                splits[cell] = columns.split_in_cell(column, cell, self.where(row))
        return [splits[cell] for cell in cells]

    @cached_property
    def images(self) -> list[str | None]:
        """The image that each row names, or None if there is no such file."""
        self._refuse_ids_beside_file_names()
        folder = folder_of(self.name)
        labels = self.labels or [""] * len(self.lines)
        return [
            self.finder.find(cell, folder, self.splits[row] or self.split, labels[row], self.where(row))
            for row, cell in enumerate(self.columns[self.image_column])
        ]

    def _refuse_ids_beside_file_names(self) -> None:
        """Row numbers match files such as 1.jpg by chance."""
        if self.data.image_column or not self.lines or not self.columns[self.image_column][0].isdecimal():
            return
        for name, values in self.columns.items():
            if is_image_name(values[0]):
                advice = how_to_set({"image_column": name})
                raise BadInput(
                    f"{self.where(0)}: does {self.image_column} or {name} name the files? For {name}, {advice}"
                )

    def by_image(self, values: list[str]) -> dict[str, str]:
        return {image: value for image, value in zip(self.images, values, strict=True) if image and value}

    @cached_property
    def group_columns(self) -> list[str]:
        found = columns.group_columns(list(self.columns), self.data)
        return [
            name for name in found if self.data.group_by or name not in (self.image_column, self.named_label_column)
        ]

    @cached_property
    def named_label_column(self) -> str | None:
        return columns.label_column(list(self.columns), self.data, str(self.path))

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
        counts = {name: len(set(values)) for name, values in self.unexplained.items()}
        return [name for name, count in counts.items() if 2 <= count <= len(self.lines) / 2]

    @cached_property
    def flags(self) -> Columns:
        """The columns of 0 and 1, if there are several."""
        found = {}
        for name, values in self.unexplained.items():
            certain = [value for value in values if value not in DOUBT]
            if self.has_header and columns.is_flag(certain):
                found[name] = values
        return found if len(found) > 1 else {}

    @cached_property
    def flagged(self) -> list[list[str]]:
        """The names of the flags that are set in each row."""
        flagged: list[list[str]] = [[] for _ in self.lines]
        for name, values in self.flags.items():
            for row in compress(range(len(values)), map(columns.TRUE.fullmatch, values)):
                flagged[row].append(name)
        return flagged

    @cached_property
    def is_one_hot(self) -> bool:
        """A few rows may have no label."""
        if self.data.label_column or self.named_label_column:
            return False
        counts = Counter(map(len, self.flagged))
        return max(counts, default=0) == 1 and counts[0] <= max(1, counts[1] / 100)

    @property
    def declares_labels(self) -> bool:
        """Whether the header shows which columns hold the labels."""
        return bool(self.named_label_column) or self.is_one_hot

    @cached_property
    def label_column(self) -> str | None:
        """The column that is named for the labels, or else the only one that can hold them."""
        if self.declares_labels or self.data.label_column:
            return self.named_label_column
        possible = list(self.unexplained)
        if len(possible) > 1 and not self.has_header:  # The numbers after a class name are a box.
            possible = [name for name in possible if not re.fullmatch(r"[-\d.]+", self.columns[name][0])]
        return possible[0] if len(possible) == 1 else None

    @cached_property
    def labels(self) -> list[str] | None:
        if self.is_one_hot:
            return [names[0] if names else "" for names in self.flagged]
        return self.columns[self.label_column] if self.label_column else None
