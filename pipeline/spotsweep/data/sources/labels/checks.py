"""What the label readers share: refusing two spellings, leaving out unlabelled images, and merging an image's rows."""

import re
from collections.abc import Mapping

from spotsweep.data.listing import Item, Listing
from spotsweep.data.sources.advice import how_to_set
from spotsweep.errors import BadInput
from spotsweep.spec.config import Data

HELD_OUT_LAST = [None, "train", "val", "test"]


def refuse_two_spellings(places: Mapping[str, str], noun: str) -> None:
    """Refuse a class or a tag that is spelt in two ways. `places` says where each spelling first occurs."""
    letters_in_both_cases = [name for name in places if len(name) == 1 and name.islower() and name.upper() in places]
    is_alphabet = len(letters_in_both_cases) > 1
    spellings: dict[str, str] = {}
    for name in places:
        first = spellings.setdefault(name if is_alphabet and len(name) == 1 else _normalised(name), name)
        if first != name:
            there = places[first].removeprefix("data.source: ")
            raise BadInput(
                f"{places[name]}: is {name!r} the {noun} {first!r} of {there}? Spell each {noun} one way. "
                f"If they really differ, {how_to_set({'check_labels': False})}"
            )


def _normalised(label: str) -> str:
    """Return what `Sea lion`, `sea_lion` and `sea lion.`, or `1` and `1.0`, have in common."""
    spaced = re.sub(r"(?<=\w)[\s_-]+(?=\w)", " ", label.casefold())
    trimmed = spaced.rstrip(".,;: ") or spaced
    return re.sub(r"^(\d+)[.,]0+$", r"\1", trimmed)


def refuse_tag_settings(listing: Listing, data: Data) -> None:
    """Refuse what gives an image several labels, in a task that predicts one."""
    if data.tag_separator:
        raise BadInput(f"data.tag_separator: is for tags, and data.task is {data.task}. Remove one of them.")
    if listing.has_tag_columns:
        raise BadInput(
            f"data.task: {data.task} takes one label for each image, and the 0/1 columns give some images several, or "
            f"none. Name one column as data.label_column. To learn them all, {how_to_set({'task': 'multilabel'})}"
        )


def note_unlabelled(listing: Listing, items: list[Item]) -> None:
    if items:
        listing.notes.append(f"Images whose label is missing were left out: {len(items):,}, such as {items[0].name}.")


def most_held_out(rows: list[Item]) -> Item:
    """Return the row that stands for an image which is listed several times."""
    return max(rows, key=lambda row: HELD_OUT_LAST.index(row.split))
