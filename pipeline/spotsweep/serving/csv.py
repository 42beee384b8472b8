"""CSV that a spreadsheet opens without running any of it."""

import csv
import io
import math
import re
from collections.abc import Iterable
from typing import IO

FORMULA = re.compile(r"(?![-+]?\d+(\.\d+)?$)\s*[-+=@]|[\t\r]")


def write_rows(file: IO[str], rows: Iterable[Iterable[object]]) -> None:
    """Write rows as CSV. Text that a spreadsheet would take for a formula gets an apostrophe in front."""
    writer = csv.writer(file, lineterminator="\n")
    writer.writerows(map(_cell, row) for row in rows)


def as_csv(rows: Iterable[Iterable[object]]) -> bytes:
    text = io.StringIO()
    write_rows(text, rows)
    return text.getvalue().encode(errors="backslashreplace")


def _cell(value: object) -> object:
    if isinstance(value, float):
        if abs(value) > 1:  # It may be a predicted number, which can be large and vary little.
            return f"{value:.15g}"
        return "" if math.isnan(value) else f"{value:.6g}"
    return f"'{value}" if isinstance(value, str) and FORMULA.match(value) else value
