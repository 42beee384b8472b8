"""Telling what `predict` and `evaluate` wrote from what people wrote."""

import csv
import math
from pathlib import Path

from spotsweep.scoring.rules import RULES, TAG_SEPARATOR

ANSWERS = {("path", *rule.ANSWER_COLUMNS) for rule in RULES.values()}  # The probabilities and embeddings follow.
SCORED_OPENING = b"path,split,label,predicted,"  # Of the tables that have both labels and predictions.


def is_scored(file: Path) -> bool:
    try:
        with file.open("rb") as contents:
            return contents.read(len(SCORED_OPENING)) == SCORED_OPENING
    except OSError:
        return False


def is_predictions(file: Path) -> bool:
    """Whether a file has the columns of `predict` and no others, and nobody has corrected a label in it."""
    try:
        with file.open(encoding="utf-8-sig", newline="") as text:
            if text.read(len("path,label,")) != "path,label,":
                return False
            text.seek(0)
            rows = csv.reader(text)
            columns = next(rows)
            if tuple(name for name in columns if not name.startswith(("p_", "embedding_"))) not in ANSWERS:
                return False
            return all(_is_predicted(dict(zip(columns, row, strict=True))) for row in rows)
    except (OSError, ValueError, csv.Error):
        return False


def _is_predicted(row: dict[str, str]) -> bool:
    """Whether the other cells imply the label. `predict` may put an apostrophe before it."""
    if "lower" in row:
        lower = float(row["lower"])
        upper = float(row["upper"])
        return math.isclose(float(row["label"]), (lower + upper) / 2, abs_tol=1e-5 * max(abs(lower), abs(upper)))
    spellings = row["label"], row["label"].removeprefix("'")
    if any(row["confidence"] == row.get(f"p_{label}") for label in spellings):
        return True
    given = {f"p_{tag}" for label in spellings for tag in (label, *label.split(TAG_SEPARATOR))}
    factors = [float(row[name]) if name in given else 1 - float(row[name]) for name in row if name.startswith("p_")]
    return math.isclose(float(row["confidence"]), math.prod(factors), rel_tol=1e-3)
