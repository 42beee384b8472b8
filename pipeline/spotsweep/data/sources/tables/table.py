"""A table that names the images, and what its columns say about them."""

from dataclasses import dataclass
from functools import cached_property

from spotsweep.data.listing import SPLIT_NAMES, split_named, words
from spotsweep.data.sources import columns
from spotsweep.data.sources.advice import how_to_set
from spotsweep.data.sources.cells import Cells
from spotsweep.data.sources.files import folder_of, is_image_name, stem_of
from spotsweep.data.sources.tables.finder import Finder
from spotsweep.errors import BadInput


@dataclass
class Table(Cells):
    """The cells of a labels file, with the image and the split of each row."""

    name: str
    lines: list[int]
    finder: Finder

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
