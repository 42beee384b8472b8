"""Labels as a 0/1 column for each class or tag."""

from collections import Counter
from collections.abc import Callable, Iterable
from itertools import compress

from spotsweep.data.sources.advice import alternatives
from spotsweep.data.sources.columns import FALSE, TRUE, Columns, is_flag
from spotsweep.data.sources.labels.tags import tags_label
from spotsweep.errors import BadInput

MINUS_ONE = {"-1", "-1.0"}  # CheXpert marks an uncertain finding so, and CelebA an absent one.


def flags_among(columns: Columns) -> Columns:
    """Return the columns of 0 and 1."""
    return {name: cells for name, cells in columns.items() if is_flag([c for c in cells if c not in MINUS_ONE])}


def set_in_each_row(flags: Columns) -> list[list[str]]:
    """Return the names of the columns that are set in each row."""
    true = set(filter(TRUE.fullmatch, set().union(*flags.values())))
    return [list(compress(flags, map(true.__contains__, row))) for row in zip(*flags.values(), strict=True)]


def are_one_hot(rows: list[list[str]]) -> bool:
    """A few rows may have no label."""
    counts = Counter(map(len, rows))
    return max(counts, default=0) == 1 and counts[0] <= max(1, counts[1] / 100)


def flag_cells(rows: list[list[str]]) -> list[str]:
    """Return a cell for each row: the name of its column if they are one-hot, and otherwise a list of names."""
    if are_one_hot(rows):
        return [names[0] if names else "" for names in rows]
    return list(map(tags_label, rows))


def refuse_uncertain(flags: Columns, rows: Iterable[int], where: Callable[[int], str]) -> None:
    """Refuse a cell of these rows that is neither true nor false. Where nothing else is false, -1 is."""
    rows = list(rows)
    found = {name: {cells[row] for row in rows} for name, cells in flags.items()}
    values: set[str] = set().union(*found.values())
    uncertain = {value for value in values if not (TRUE.fullmatch(value) or FALSE.fullmatch(value))}
    if not any(map(FALSE.fullmatch, values)):
        uncertain -= MINUS_ONE
    if not uncertain:
        return
    certain = [name for name in flags if uncertain.isdisjoint(found[name])]
    name = next(name for name in flags if name not in certain)
    row = next(row for row in rows if flags[name][row] in uncertain)
    as_classes: dict[str, object] = {"label_column": name, "task": "classification"}
    choices = [(f"the values of {name} as classes", as_classes)]
    if certain:
        choices.insert(0, ("the columns that have no such value", {"label_column": certain}))
    raise BadInput(
        f"{where(row)}: {name} is {flags[name][row]!r}, and a tag is either present or absent. "
        f"Replace such values with 1 or 0, or remove their rows.{alternatives(choices)}"
    )
