"""Any number of tags for each image. Its label is a JSON list of them, sorted."""

import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress

from spotsweep.data.listing import Item, Listing, held_out_split
from spotsweep.data.sources.advice import some_of
from spotsweep.data.sources.files import file_name, folder_of
from spotsweep.data.sources.labels.checks import most_held_out, note_unlabelled, refuse_two_spellings
from spotsweep.data.sources.labels.tag_cells import find_separator, split_cells
from spotsweep.spec.config import Data

Tags = Mapping[str, list[str]]  # The tags in each cell.


def read_tags(listing: Listing, data: Data) -> None:
    listing.items += listing.take_blank()
    cells = listing.places()
    separator = data.tag_separator or _usual_separator(listing, cells)
    tags = split_cells(cells, separator)
    places: dict[str, str] = {}
    for cell, place in cells.items():
        for tag in tags[cell]:
            places.setdefault(tag, place)
    if data.check_labels:
        refuse_two_spellings(places, "tag")
    _drop_unlabelled_splits(listing, tags)
    listing.items = [_merged(rows, tags) for rows in _rows_of_each_image(listing)]
    listing.class_order = [tag for tag in listing.flag_columns or listing.class_order if tag in places]
    if separator:
        listing.settings["tag_separator"] = separator
    listing.notes.append(_describe(listing, sorted(places), separator))


def tags_label(tags: Iterable[str]) -> str:
    return json.dumps(sorted(set(tags)), ensure_ascii=False)


def has_a_row_for_each_tag(items: list[Item]) -> bool:
    """Whether more images have several labels than mistakes would explain."""
    pairs = {(item.name, item.label) for item in items}
    labels_of = Counter(name for name, _ in pairs)
    return sum(count > 1 for count in labels_of.values()) > max(2, len(labels_of) / 50)


def _usual_separator(listing: Listing, cells: Mapping[str, str]) -> str | None:
    """The name of a folder, of a 0/1 column or of a numbered class is one tag, whatever it holds."""
    if listing.has_class_folders or listing.flag_columns or listing.class_order:
        return None
    return find_separator(cells, expected=not has_a_row_for_each_tag(listing.items))


def _drop_unlabelled_splits(listing: Listing, tags: Tags) -> None:
    """A held-out split in which no image has a tag was published without its labels."""
    splits = [item.split or held_out_split(folder_of(item.name)) for item in listing.items]
    rows = list(zip(listing.items, splits, strict=True))
    unlabelled = {"val", "test"} - {split for item, split in rows if tags[item.label]}
    note_unlabelled(listing, [item for item, split in rows if split in unlabelled])
    listing.items = [item for item, split in rows if split not in unlabelled]


def _rows_of_each_image(listing: Listing) -> Iterable[list[Item]]:
    """In class folders, files with the same name and the same bytes are one image."""
    namesakes = Counter(file_name(item.name) for item in listing.items)
    rows: dict[object, list[Item]] = defaultdict(list)
    for item in listing.items:
        may_be_copy = listing.has_class_folders and namesakes[file_name(item.name)] > 1
        rows[_name_and_contents(item) if may_be_copy else item.fingerprint].append(item)
    return rows.values()


def _name_and_contents(item: Item) -> object:
    with suppress(OSError):  # Decoding will say why it cannot be read.
        return file_name(item.name), hashlib.sha256(bytes(item.load())).digest()
    return item.fingerprint


def _merged(rows: list[Item], tags: Tags) -> Item:
    item = most_held_out(rows)
    item.label = tags_label(tag for row in rows for tag in tags[row.label])
    return item


def _describe(listing: Listing, tags: list[str], separator: str | None) -> str:
    separated = f", separated by {separator!r}" if separator else ""
    tagless = sum(item.label == "[]" for item in listing.items)
    return (
        f"The labels are tags{separated}, so the task is multilabel. "
        f"Tags: {len(tags):,} ({some_of(tags, 5)}). Images with no tag: {tagless:,}."
    )
