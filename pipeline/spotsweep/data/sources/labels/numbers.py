"""One number for each image. Its label is the `repr` of a finite float."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Mapping

from spotsweep.data.listing import Item, Listing
from spotsweep.data.sources.advice import how_to_set
from spotsweep.data.sources.columns import Columns, is_flag
from spotsweep.data.sources.labels.checks import most_held_out, note_unlabelled, refuse_tag_settings
from spotsweep.errors import BadInput
from spotsweep.spec.config import Data

MISSING = {"", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "?", "-", "--", "."}
MINUS = "\N{MINUS SIGN}"
NUMBER = r"[-+{minus}]?(?=\{mark}?\d)([1-9]\d?\d?([{thousands}\s']\d\d\d)+|\d*)(\{mark}\d*)?([eE][-+]?\d+)?\s?%?"
# How a number is written with each decimal mark.
NOTATIONS = {
    ".": re.compile(NUMBER.format(minus=MINUS, mark=".", thousands=",")),
    ",": re.compile(NUMBER.format(minus=MINUS, mark=",", thousands=".")),
}
MOSTLY = 0.9  # A column of numbers may have a few stray words, which are then refused by their line.


def read_numbers(listing: Listing, data: Data) -> None:
    refuse_tag_settings(listing, data)
    rows = listing.items + listing.take_blank()
    listing.items = [row for row in rows if not is_missing(row.label)]
    note_unlabelled(listing, [row for row in rows if is_missing(row.label)])
    values = _values(listing.places())
    listing.items = _one_row_each(listing, values)
    distinct = sorted(set(values.values()))
    if not distinct:
        raise BadInput("data.source: no image has a number, so there is nothing to predict. Check data.label_column.")
    for item in listing.items:
        item.label = repr(values[item.label])
    listing.class_order = []
    listing.notes.append(
        f"The labels are numbers from {distinct[0]:g} to {distinct[-1]:g}, so the task is regression. "
        f"If each is a class, {how_to_set({'task': 'classification'})}."
    )


def is_missing(cell: str) -> bool:
    return cell.lower() in MISSING


def is_number(cell: str) -> bool:
    return any(notation.fullmatch(cell) for notation in NOTATIONS.values())


def are_numbers(counts: Counter[str]) -> bool:
    """Whether a column holds numbers, apart from missing values and a few stray words, which may be frequent."""
    numbers = [count for cell, count in counts.items() if is_number(cell)]
    filled = [count for cell, count in counts.items() if not is_missing(cell)]
    return bool(numbers) and (sum(numbers) >= MOSTLY * sum(filled) or len(numbers) >= MOSTLY * len(filled))


def whole_number(cell: str) -> int | None:
    """Return the value of a cell that could be a class id, as `7` and `7.0` could, and `7%` and `1,234` could not."""
    try:
        value = float(cell.replace(",", "."))
    except ValueError:
        return None
    return int(value) if value.is_integer() else None


def only_numeric_column(columns: Columns) -> str | None:
    """Return the column of numbers, if there is just one besides those of 0 and 1."""
    found = [name for name, cells in columns.items() if are_numbers(Counter(cells)) and not is_flag(cells)]
    return found[0] if len(found) == 1 else None


def _values(places: Mapping[str, str]) -> dict[str, float]:
    """Return the value of each cell. `places` says where each first occurs."""
    for cell, place in places.items():
        if not is_number(cell):
            raise _not_a_number(cell, place)
    mark = _decimal_mark(places)
    values = {cell: _value(cell, mark) for cell in places}
    percentage = next((cell for cell in places if cell.endswith("%")), None)
    for cell, value in values.items():
        if not math.isfinite(value):
            raise _not_a_number(cell, places[cell])
        if percentage and value and not cell.endswith("%"):
            raise BadInput(f"{places[cell]}: {cell} has no % sign, and {percentage} has one. Write them all one way.")
    return values


def _not_a_number(cell: str, place: str) -> BadInput:
    return BadInput(
        f"{place}: the label {cell!r} is not a finite number. Write a number with no unit, or leave it empty to skip "
        f"the image. If the labels are classes, {how_to_set({'task': 'classification'})}"
    )


def _decimal_mark(places: Mapping[str, str]) -> str:
    """Return the decimal mark that fits every cell. It refuses a column that both fit, with different values."""
    needs_comma = next((cell for cell in places if not NOTATIONS["."].fullmatch(cell)), None)
    needs_point = next((cell for cell in places if not NOTATIONS[","].fullmatch(cell)), None)
    if needs_comma and needs_point:
        raise BadInput(
            f"{places[needs_comma]}: {needs_comma} and {needs_point} ({places[needs_point]}) use the comma and the "
            "point differently. Write every number with a decimal point and no thousands separator."
        )
    if needs_comma or needs_point:
        return "," if needs_comma else "."
    # Three decimals after a point are usual, so 1.234 is in doubt only beside a number such as 987.
    has_hundreds = any(re.fullmatch(r"\d\d\d", cell) for cell in places)
    for cell, place in places.items():
        if "," in cell or ("." in cell and has_hundreds):
            raise BadInput(
                f"{place}: is {cell} the number {re.sub('[.,]', '', cell)} or {cell.replace(',', '.')}? "
                "Write every number with a decimal point and no thousands separator."
            )
    return "."


def _value(cell: str, mark: str) -> float:
    digits = re.sub(rf"[^-+\deE{mark}]", "", cell.replace(MINUS, "-"))
    return float(digits.replace(mark, ".")) + 0.0  # Adding zero turns -0.0 into 0.0.


def _one_row_each(listing: Listing, values: Mapping[str, float]) -> list[Item]:
    rows_of: dict[str, list[Item]] = defaultdict(list)
    for row in listing.items:
        rows_of[row.fingerprint].append(row)
        first = rows_of[row.fingerprint][0]
        if values[first.label] != values[row.label]:
            raise BadInput(
                f"data.source: {row.name} has two labels, {first.label} and {row.label}. "
                "Give each image one row, for example with their mean."
            )
    return [most_held_out(rows) for rows in rows_of.values()]
