"""A CSV or TSV file of labels beside the images, as spreadsheets save it."""

import csv
import io
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from pathlib import Path, PurePath

from spotsweep.data.listing import IMAGE_SUFFIXES, Item, Listing, is_image, split_named, tidy
from spotsweep.data.sources.columns import Columns, find_columns, no_columns, split_in_cell
from spotsweep.errors import BadInput
from spotsweep.filesystem import home
from spotsweep.spec.config import Data

HEADER_WITHIN = 30  # Rows. Titles and notes may come first.


def read_labels(tables: list[Path], files: list[Path], data: Data) -> Listing:
    """Several tables are the splits that their names, or their folders' names, say."""
    listing, root, named = Listing(), Path(os.path.commonpath([table.parent for table in tables])), set()
    spellings: dict[str, tuple[str, str]] = {}
    for table in tables:
        text, own_split = _text(table), split_of_table(table)
        if (found := _header(text, data)) is None:
            if own_split == "test" and len(tables) > 1:
                listing.notes.append(f"{table.name} has no labels, and was left out.")
                continue
            raise no_columns(str(table), text.strip().partition("\n")[0].strip())
        finder, (columns, header, rows) = Finder(table.parent, files), found
        for line, cells in _body(table, header, rows):
            where, name, label = f"{table}: line {line}", cells[columns.image], cells[columns.label]
            if not is_image(PurePath(name)) and any(is_image(PurePath(cell)) for cell in cells):
                raise BadInput(f"{where}: does {header[columns.image]} name the files? Set data.image_column.")
            split = None if columns.split is None else split_in_cell(cells[columns.split], where)
            file = finder.find(name, split or own_split, where)
            if not (file and label):
                listing.unreadable.append((name or where, "no label" if file else f"no such file (line {line})"))
                continue
            first, first_seen = spellings.setdefault(_sameness(label), (label, where))
            if first != label:
                raise BadInput(f"{where}: is {label!r} the class {first!r} of {first_seen}? Spell each class one way.")
            group = None if columns.group is None else cells[columns.group]
            split = split or (own_split if len(tables) > 1 else None)
            listing.add_file(file, os.path.relpath(file, root), label, split, group)
            named.add(file)
    _split_by_folders(listing.items)
    if unnamed := [file for file in files if is_image(file) and file.is_relative_to(root) and file not in named]:
        example = tidy(os.path.relpath(unnamed[0], root))
        listing.notes.append(f"Images that have no label were left out: {len(unnamed):,}, such as {example}.")
    return listing


def split_of_table(table: Path) -> str | None:
    return split_named(table.stem) or split_named(table.parent.name)


def holds_labels(table: Path, data: Data) -> bool:
    """Whether it has the header of a labels file, and did not begin as the output of `predict`."""
    found = _header(_text(table), data)
    return found is not None and "confidence" not in found[1]


def _split_by_folders(items: list[Item]) -> None:
    """Where the table names no splits, train and test folders still do."""
    folders = [[folder for folder in item.name.split("/")[:-1] if folder != item.label] for item in items]
    splits = [next(filter(None, map(split_named, each)), None) for each in folders]
    if "train" in splits and not any(item.split for item in items):
        for item, split in zip(items, splits, strict=True):
            item.split = split


def _text(table: Path) -> str:
    try:
        return table.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise BadInput(f"{table}: is not UTF-8 text. In Excel, save it as CSV UTF-8.") from None
    except OSError as error:
        raise BadInput(f"{table}: cannot be read ({error.strerror}). Make it readable, or remove it.") from None


def _header(text: str, data: Data) -> tuple[Columns, list[str], Iterator[tuple[int, list[str]]]] | None:
    """The columns, the header and the rows after it, under whichever delimiter shows a header."""
    for delimiter in ",;\t|":
        rows = _rows(text, delimiter)
        for _, cells in islice(rows, HEADER_WITHIN):
            if columns := find_columns(cells, data):
                return columns, cells, rows
    return None


def _rows(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    csv.field_size_limit(len(text) + 1)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    for cells in reader:
        if any(cells := [tidy(cell) for cell in cells]):
            yield reader.line_num, cells


def _body(table: Path, header: list[str], rows: Iterator[tuple[int, list[str]]]) -> Iterator[tuple[int, list[str]]]:
    width = max(index for index, name in enumerate(header) if name) + 1
    for line, cells in rows:
        if any(cells[width:]):
            raise BadInput(f"{table}: line {line}: has more cells than the header. Quote cells that hold a separator.")
        if any(cell.count("\n") > 5 for cell in cells):
            raise BadInput(f"{table}: a cell runs over many lines, up to line {line}. Close its quotation mark.")
        if cells != header:
            yield line, cells + [""] * (width - len(cells))


def _sameness(label: str) -> str:
    """What `Cat` and `cat`, or `1` and `1.0`, have in common. Single letters may differ by case alone."""
    return label if len(label) == 1 else re.sub(r"^(\d+)[.,]0+$", r"\1", " ".join(label.casefold().split()))


class Finder:
    """Finds the file that a cell means: a path, the end of one, or a path on the machine where the table was made."""

    def __init__(self, root: Path, files: list[Path]) -> None:
        self._root = root
        self._whole: dict[tuple[str, ...], list[Path]] = defaultdict(list)
        self._endings: dict[tuple[str, ...], list[Path]] = defaultdict(list)
        for file in (file for file in files if is_image(file) and file.is_relative_to(root)):
            *folders, name = tidy(file.relative_to(root).as_posix()).casefold().split("/")
            stem = name.rpartition(".")[0]
            for last in {name, stem, _without_zeros(stem)}:
                self._whole[*folders, last].append(file)
                for start in range(len(folders) + 1):
                    self._endings[*folders[start:], last].append(file)

    def find(self, cell: str, split: str | None, where: str) -> Path | None:
        path = cell.replace("\\", "/")
        if self._is_exact(path):
            return self._root / path
        parts = tuple(part for part in path.casefold().split("/") if part not in ("", "."))
        tails = (self._whole.get(parts[start:]) for start in range(1, len(parts)))
        matches = self._endings.get(parts) or next(filter(None, tails), [])
        if len(matches) > 1 and split:
            matches = [file for file in matches if split in map(split_named, file.parent.parts)] or matches
        if len(matches) > 1:
            first, second = (file.relative_to(self._root) for file in matches[:2])
            raise BadInput(f"{where}: {cell!r} could be {first} or {second}. Give the whole path.")
        return matches[0] if matches else None

    def _is_exact(self, path: str) -> bool:
        file = self._root / path
        leaves = path.startswith("/") or ".." in path.split("/")
        # A table that came in an archive or from S3 has no business with the files of this machine.
        if len(path) > 255 or "\0" in path or (leaves and self._root.is_relative_to(home("cache"))):
            return False
        return (file.suffix.lower() in IMAGE_SUFFIXES or not file.suffix) and os.path.isfile(file)  # noqa: PTH113


def _without_zeros(stem: str) -> str:
    """Spreadsheets turn the id 007 into 7."""
    return str(int(stem)) if stem.isdecimal() else stem
