"""Finding where a table starts and which of its columns names the images."""

from dataclasses import dataclass

from spotsweep.data.sources.columns import image_columns, label_columns
from spotsweep.data.sources.files import is_image_name
from spotsweep.data.sources.tables.finder import Finder
from spotsweep.data.sources.tables.formats import Row
from spotsweep.spec.config import Data

HEADER_WITHIN = 30  # Rows. Titles and notes may come first.


@dataclass(frozen=True)
class Layout:
    header: list[str] | None
    start: int  # The line of the first row after the header or the titles.
    image: int  # The column that names the images.
    matches: int  # How many images that column names in the rows that were examined.
    width: int
    is_named: bool = False  # Whether the header names both an image column and a label column.

    @property
    def rank(self) -> tuple[bool, bool, int]:
        """Orders the readings of one file. Under a wrong separator, each line is one cell."""
        return self.is_named, self.width > 1, self.matches


def find_layout(rows: list[Row], finder: Finder, data: Data) -> Layout | None:
    """Examines the first rows of a table. Returns None if they have no image column, by its name or its contents."""
    by_names = [_by_names(rows, index, finder, data) for index in range(min(len(rows), HEADER_WITHIN))]
    found = [layout for layout in by_names if layout and (layout.is_named or layout.matches)]
    # A title may mention a photo, so the header is the row that names the most.
    best = max(found, key=lambda layout: (layout.is_named, layout.width), default=None)
    if best and (best.matches or data.image_column):
        return best
    return _by_contents(rows, finder, data) or best


def _by_names(rows: list[Row], index: int, finder: Finder, data: Data) -> Layout | None:
    line, header = rows[index]
    columns = [header.index(name) for name in image_columns(header, data)]
    if not columns:
        return None
    matches = {column: _count_images(rows[index + 1 :], column, finder) for column in columns}
    image = next((column for column in columns if matches[column]), columns[0])
    is_named = bool(label_columns(header, data))
    return Layout(header, line + 1, image, matches[image], _filled(header), is_named)


def _by_contents(rows: list[Row], finder: Finder, data: Data) -> Layout | None:
    matches = {column: _count_images(rows, column, finder) for column in _possible_columns(rows, finder, data)}
    if not any(matches.values()):
        return None
    image = max(matches, key=lambda column: matches[column])
    first = next(index for index, row in enumerate(rows) if finder.may_name_image(_cell(row, image)))
    while first and _is_data(rows[first - 1], rows[first:], image):  # Its image may be missing.
        first -= 1
    header = _as_header(rows[first - 1].cells, rows[first].cells) if first else None
    is_named = bool(header and label_columns(header, data))
    return Layout(header, rows[first].line, image, matches[image], _filled(rows[first].cells), is_named)


def _possible_columns(rows: list[Row], finder: Finder, data: Data) -> list[int]:
    columns = range(max((len(row.cells) for row in rows), default=0))
    if data.image_column:  # The columns of a table without a header are called 1, 2 and so on.
        return [column for column in columns if str(column + 1) == data.image_column]
    return [column for column in columns if not _is_numbering(rows, column, finder)]


def _as_header(above: list[str], first_row: list[str]) -> list[str] | None:
    """Return None for a title or a comment. R and CelebA leave out the name of the first column."""
    width = _filled(first_row)
    if _filled(above) < max(width - 1, min(width, 2)) or above[0].startswith("#"):
        return None
    return ["image", *above] if len(above) == width - 1 else above


def _count_images(rows: list[Row], column: int, finder: Finder) -> int:
    cells = {_cell(row, column) for row in rows}
    return sum(map(finder.may_name_image, cells))


def _is_numbering(rows: list[Row], column: int, finder: Finder) -> bool:
    """Class ids and row numbers match files such as 1.jpg by chance. Ids come first, and no cell names a file."""
    if not _cell(rows[-1], column).isdecimal():
        return False
    is_short = len(rows) < min(len(finder.files.images) / 2, 100)
    return column > 0 or is_short or any(map(is_image_name, rows[-1].cells))


def _is_data(row: Row, below: list[Row], image: int) -> bool:
    """Whether a row is like those below it, and so neither a header nor a title."""
    if len(row.cells) != len(below[0].cells):
        return False
    recurs = any(cell and cell == _cell(other, column) for column, cell in enumerate(row.cells) for other in below)
    return is_image_name(row.cells[image]) or (recurs and any(map(str.isdigit, row.cells[image])))


def _cell(row: Row, column: int) -> str:
    return row.cells[column] if column < len(row.cells) else ""


def _filled(cells: list[str]) -> int:
    return sum(map(bool, cells))
