"""Telling what `predict` wrote from what people wrote."""

import csv
from pathlib import Path

HEADER = ["path", "label", "confidence"]  # Then p_<class> for each class.


def is_predictions(file: Path) -> bool:
    """Whether a file has the columns of `predict` and no others, and nobody has corrected a label in it."""
    start = ",".join(HEADER)
    try:
        with file.open(encoding="utf-8-sig", newline="") as text:
            if text.read(len(start) + 1) != f"{start},":
                return False
            rows = csv.reader(text)
            columns = next(rows)
            return all(name.startswith("p_") for name in columns) and all(_is_predicted(row, columns) for row in rows)
    except (OSError, UnicodeDecodeError, csv.Error, StopIteration):
        return False


def _is_predicted(row: list[str], columns: list[str]) -> bool:
    """`predict` repeats the label's probability as the confidence. It may put an apostrophe before the label."""
    if len(row) != len(HEADER) + len(columns):
        return False
    _, label, confidence, *probabilities = row
    by_column = dict(zip(columns, probabilities, strict=True))
    return confidence in (by_column.get(f"p_{label}"), by_column.get("p_" + label.removeprefix("'")))
