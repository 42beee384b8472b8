"""Reading a file into a Table, if it names the images."""

from pathlib import Path

from spotsweep.data.sources import columns
from spotsweep.data.sources.tables.finder import Finder
from spotsweep.data.sources.tables.formats import Reading, Row, readings
from spotsweep.data.sources.tables.header import Layout, find_layout
from spotsweep.data.sources.tables.table import Table
from spotsweep.errors import BadInput
from spotsweep.spec.config import Data

LINES_EXAMINED = 200


def open_table(name: str, finder: Finder, data: Data, *, required: bool) -> Table | None:
    """Read a table if its first rows name the images. One that is `required` may name few, or none that exist."""
    path = finder.files.root / name
    heads = [list(rows) for rows in readings(path, LINES_EXAMINED)]
    layouts = {index: layout for index, rows in enumerate(heads) if (layout := find_layout(rows, finder, data))}
    if not layouts:
        return None
    best = max(layouts, key=lambda index: layouts[index].rank)
    layout = layouts[best]
    if not (required or _names_images(heads[best], layout, data)):
        return None
    if path.suffix.lower().startswith(".xls") and sum(other.matches > 1 for other in layouts.values()) > 1:
        raise BadInput(f"{path}: has several sheets that name the images. Save each as a file of its own.")
    return _table(name, layout, _body(path, layout, readings(path)[best]), finder, data)


def _table(name: str, layout: Layout, rows: list[Row], finder: Finder, data: Data) -> Table:
    path = finder.files.root / name
    width = _width(layout, rows)
    numbers = [str(number) for number in range(1, width + 1)]
    header = _unique(path, (layout.header or numbers)[:width], data)
    values = {column: [row.cells[index] for row in rows] for index, column in enumerate(header)}
    lines = [row.line for row in rows]
    return Table(path, values, header[layout.image], layout.header is not None, data, name, lines, finder)


def _names_images(head: list[Row], layout: Layout, data: Data) -> bool:
    """A labels file whose images are all missing must not pass for a list of classes, whose labels never repeat."""
    if layout.matches >= max(2, len(head) / 10):
        return True
    if not (layout.header and layout.is_named):
        return False
    column = layout.header.index(columns.label_columns(layout.header, data)[0])
    labels = [row.cells[column] for row in head if row.line >= layout.start and column < len(row.cells)]
    return 0 < len(set(labels)) <= len(labels) / 2


def _width(layout: Layout, rows: list[Row]) -> int:
    """Counts the columns, without the empty ones that a spreadsheet adds at the end."""
    examples = [layout.header] if layout.header else [row.cells for row in rows[:2]]
    last = layout.image
    for cells in examples:
        last = max(last, *(index for index, cell in enumerate(cells) if cell))
    return last + 1


def _body(path: Path, layout: Layout, reading: Reading) -> list[Row]:
    """Return the rows after the header, all of one width."""
    rows = [row for row in reading if row.line >= layout.start and row.cells != layout.header]
    width = _width(layout, rows)
    for line, cells in rows:
        if any(cells[width:]):
            raise BadInput(f"{path}: line {line}: has more cells than the header. Quote cells that hold a separator.")
        if "".join(cells).count("\n") > 5:
            raise BadInput(f"{path}: a cell runs over many lines, up to line {line}. Close its quotation mark.")
        cells.extend([""] * (width - len(cells)))
    return rows


def _unique(path: Path, header: list[str], data: Data) -> list[str]:
    """Numbers the columns whose names repeat. It refuses two label columns of one name."""
    if repeated := [name for name in columns.label_columns(header, data) if header.count(name) > 1]:
        raise BadInput(f"{path}: has two columns called {repeated[0]}. Remove one.")
    return [f"{name} {index + 1}" if name and name in header[:index] else name for index, name in enumerate(header)]
