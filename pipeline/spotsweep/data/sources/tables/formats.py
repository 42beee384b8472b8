"""The rows of a labels file, in each format that is read."""

import csv
import io
import json
import re
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from spotsweep.data.listing import IMAGE_SUFFIXES, tidy
from spotsweep.data.sources.files import suffix_of
from spotsweep.errors import BadInput


class Row(NamedTuple):
    line: int
    cells: list[str]


# One way to read a file: with one separator, or one sheet.
Reading = Iterator[Row]

TITLE_LINES = 2  # A list may start with a count and a header, as CelebA's does.
IMAGE_PATH = "|".join(rf".*?\{suffix}" for suffix in sorted(IMAGE_SUFFIXES))
PATH_AND_REST = re.compile(rf"({IMAGE_PATH}|\S+)\s+(.*)", re.IGNORECASE)


def is_table(name: str) -> bool:
    return suffix_of(name) in FORMATS


def readings(path: Path, lines: int | None = None) -> list[Reading]:
    """Return the ways to read a file. Given `lines`, it reads only that many, and passes over what is damaged."""
    try:
        return FORMATS[suffix_of(path.name)](path, lines)
    except OSError as error:
        raise BadInput(f"{path}: cannot be read ({error.strerror}). Make it readable, or remove it.") from None


def _text(path: Path, lines: int | None) -> str:
    if lines:  # A file in another encoding must be recognised as naming the images before it can be refused.
        with path.open(encoding="utf-8-sig", errors="ignore") as file:
            return "".join(islice(file, lines)).replace("\0", "")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise BadInput(f"{path}: is not UTF-8 text. In Excel, save it as CSV UTF-8.") from None


def _filled(rows: Iterable[tuple[int, Iterable[str]]]) -> Reading:
    for line, raw in rows:
        cells = list(map(tidy, raw))
        if any(cells):
            yield Row(line, cells)


def _delimited(path: Path, lines: int | None) -> list[Reading]:
    text = _text(path, lines)
    csv.field_size_limit(max(len(text) + 1, csv.field_size_limit()))
    return [_separated(text, delimiter) for delimiter in ",;\t|"] + [_spaced(text)]


def _separated(text: str, delimiter: str) -> Reading:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    yield from _filled((reader.line_num, cells) for cells in reader)


def _spaced(text: str) -> Reading:
    """Read `path label` lines. If their lengths differ, or a path has spaces, each is a path and one label."""
    numbered = enumerate(map(str.strip, text.split("\n")), 1)
    lines = {number: line for number, line in numbered if line and not line.startswith("#")}
    fields = {number: line.split() for number, line in lines.items()}
    pairs = {number: _path_and_rest(line) for number, line in lines.items()}
    is_ragged = len(set(map(len, list(fields.values())[TITLE_LINES:]))) > 1
    has_spaces = any(len(pair) == 2 and " " in pair[0] and not fields[n][0].isdecimal() for n, pair in pairs.items())
    yield from _filled((pairs if is_ragged or has_spaces else fields).items())


def _path_and_rest(line: str) -> list[str]:
    match = PATH_AND_REST.fullmatch(line)
    return list(match.groups()) if match else [line]


def _json_lines(path: Path, lines: int | None) -> list[Reading]:
    records = {}
    for number, line in enumerate(_text(path, lines).split("\n"), 1):
        if (record := _json_object(line)) is not None:
            records[number] = record
        elif line.strip() and not lines:
            raise BadInput(f"{path}: line {number}: is not a JSON object. Write one object on each line.")
    header = list(dict.fromkeys(key for record in records.values() for key in record))
    rows = [(number, [_cell(record.get(key)) for key in header]) for number, record in records.items()]
    return [_filled([(0, header), *rows])]


def _json_object(line: str) -> dict[str, object] | None:
    try:
        record = json.loads(line)
    except ValueError:
        return None
    return record if isinstance(record, dict) else None


def _workbook(path: Path, lines: int | None) -> list[Reading]:
    import openpyxl  # It is slow to import, and most sources do not need it.

    try:
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):  # It warns of styles that it lacks.
            sheets = []
            for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
                sheet.reset_dimensions()  # Some programs record a wrong size.
                sheets.append(list(islice(sheet.values, lines)))
    except (zipfile.BadZipFile, KeyError, ValueError, SyntaxError):
        raise BadInput(f"{path}: is not a whole Excel workbook. Save it again, without a password.") from None
    return [_filled((line, map(_cell, values)) for line, values in enumerate(rows, 1)) for rows in sheets]


def _cell(value: object) -> str:
    if isinstance(value, list) and len(value) == 1:
        return _cell(value[0])
    return "" if value is None else str(value)


FORMATS: dict[str, Callable[[Path, int | None], list[Reading]]] = {
    ".csv": _delimited,
    ".tsv": _delimited,
    ".txt": _delimited,
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".xlsx": _workbook,
    ".xlsm": _workbook,
}
