"""Which images belong together, such as one patient's, and so must share a split."""

import re
from collections import Counter
from typing import Literal

from spotsweep.data.listing import Item, Listing
from spotsweep.data.sources.advice import how_to_set
from spotsweep.data.sources.files import first_group
from spotsweep.errors import BadInput

FEWEST_GROUPS = 3  # One for each split.
PERSON_IN_PATH = r"(?i)(?:patient|subject)[ _-]?(\d+)"


def assign_groups(listing: Listing, group_by: str | Literal[False] | None, *, by_class: bool) -> None:
    """Set each item's group: as `data.group_by` says, or by default from a column such as `patient`.

    With `by_class`, a default column must have enough groups in each class, and not just in all the images.
    """
    columns = {
        name: [values.get(item.name, "") for item in listing.items] for name, values in listing.group_columns.items()
    }
    if group_by is None:
        _group_by_default(listing, columns or _people_in_paths(listing.items), by_class)
    elif group_by and columns:
        _group_by_column(listing, *next(iter(columns.items())))
    elif group_by:
        _group_by_pattern(listing.items, group_by)


def _group_by_default(listing: Listing, columns: dict[str, list[str]], by_class: bool) -> None:
    """Take the column with the fewest groups. Where columns nest, that keeps the others' groups together too."""
    repeating = [name for name, groups in columns.items() if _count(groups) < len(groups)]
    for name in sorted(repeating, key=lambda name: _count(columns[name])):
        has_enough = _can_be_split(listing.items, columns[name]) if by_class else _count(columns[name]) >= FEWEST_GROUPS
        if has_enough:
            _group_by_column(listing, name, columns[name])
            listing.notes[-1] += f" To turn that off, {how_to_set({'group_by': False})}."
            listing.settings["group_by"] = name if listing.group_columns else PERSON_IN_PATH
            return
        listing.notes.append(
            f"There are too few values of {name} to give each split its own, so one {name} may be in several splits."
        )


def _count(groups: list[str]) -> int:
    """An image with an empty cell is a group of its own."""
    return len(set(groups) - {""}) + groups.count("")


def _can_be_split(items: list[Item], groups: list[str]) -> bool:
    """Whether most images are of classes that have a group for each split."""
    pairs = {(item.label, group or item.name) for item, group in zip(items, groups, strict=True)}
    groups_of_class = Counter(label for label, _ in pairs)
    return sum(groups_of_class[item.label] >= FEWEST_GROUPS for item in items) > len(items) / 2


def _group_by_column(listing: Listing, name: str, groups: list[str]) -> None:
    for item, group in zip(listing.items, groups, strict=True):
        item.group = group
    listing.notes.append(f"Images with the same {name} stay in one split: {_count(groups):,} groups.")


def _group_by_pattern(items: list[Item], pattern: str) -> None:
    try:
        compiled = re.compile(pattern)
    except re.error as error:
        raise BadInput(f"data.group_by: {pattern!r} is neither a column nor a regular expression ({error}).") from None
    for item in items:
        item.group = first_group(compiled, item.name)
        if item.group is None:
            raise BadInput(f"data.group_by: {pattern!r} is not a column, and does not match the name {item.name}.")


def _people_in_paths(items: list[Item]) -> dict[str, list[str]]:
    """Return a column of people, if every path names one, as `patient12/scan.png` does."""
    pattern = re.compile(PERSON_IN_PATH)
    if not all(pattern.search(item.name) for item in items):
        return {}
    return {"person": [first_group(pattern, item.name) or "" for item in items]}
