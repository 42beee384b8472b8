"""Listing image files: leave out the masks, decide where the labels come from, and say so."""

from spotsweep.data.listing import Listing, tidy
from spotsweep.data.sources.advice import how_to_set
from spotsweep.data.sources.audits import is_audit
from spotsweep.data.sources.columns import plain
from spotsweep.data.sources.files import SourceFiles, matching_glob
from spotsweep.data.sources.image_files.candidate import Candidate
from spotsweep.data.sources.image_files.choice import LabelChoice, no_labels
from spotsweep.data.sources.image_files.masks import Masks, find_masks
from spotsweep.data.sources.predictions import is_predictions, is_scored
from spotsweep.data.sources.tables.search import table_names
from spotsweep.data.sources.tables.table import Table
from spotsweep.data.sources.unsupported import nothing_to_read, unread_images
from spotsweep.errors import BadInput
from spotsweep.spec.config import Data

HOLDS_IMAGES = r"\.(parquet|npy|bin)$|-ubyte"  # Images without labels beside such a file are only its previews.


def read_image_files(files: SourceFiles, data: Data) -> Listing | None:
    if not (files.images or files.table):
        return None
    files = files.without(_predictions(files))
    masks = [] if data.keep_masks else find_masks(files)
    unmasked = files.without([name for found in masks for name in found.names])
    choice = LabelChoice(unmasked, data)
    chosen = choice.decide()
    if not (chosen and chosen.images) and unread_images(files):
        raise nothing_to_read(files, data.source)
    if chosen is None:
        if files.matching(HOLDS_IMAGES):
            return None
        raise no_labels(unmasked)
    listing = _listing(chosen, unmasked)
    _add_group_columns(listing, choice.tables, chosen.base)
    _report_masks(listing, masks, files, data)
    return listing


def _predictions(files: SourceFiles) -> list[str]:
    """Return the files that `predict`, `evaluate` or `audit` wrote. They are read only if a setting names them."""
    tests = is_predictions, is_scored, is_audit
    return [name for name in table_names(files) if any(is_ours(files.paths[name]) for is_ours in tests)]


def _listing(chosen: Candidate, files: SourceFiles) -> Listing:
    listing = Listing(
        unreadable=chosen.unreadable,
        notes=[*chosen.notes, f"The labels come from {chosen.origin}."],
        settings={key: value for key, value in chosen.settings.items() if not (files.table and key == "labels")},
        label_column=chosen.label_column,
        flag_columns=chosen.flag_columns,
        first_seen=chosen.first_seen,
    )
    for name, label, split in chosen.images + chosen.blank:
        path = files.paths.get(name) or files.root / name  # A table may name a file outside the source.
        listing.add_file(path, name.removeprefix(chosen.base), label, split)
    return listing


def _add_group_columns(listing: Listing, tables: list[Table], base: str) -> None:
    """A table that holds no labels may still say which patient each image is of."""
    spellings: dict[str, str] = {}
    for table in tables:
        try:
            columns = {column: table.by_image(table.columns[column]) for column in table.group_columns}
        except BadInput as error:  # Never for the table that gave the labels, which has been read already.
            listing.notes.append(f"The groups in {tidy(table.name)} were not used: {error}")
            continue
        for column, values in columns.items():
            spelling = spellings.setdefault(plain(column), column)
            groups = listing.group_columns.setdefault(spelling, {})
            groups.update({tidy(name.removeprefix(base)): group for name, group in values.items()})


def _report_masks(listing: Listing, masks: list[Masks], files: SourceFiles, data: Data) -> None:
    if not masks:
        return
    names = [name for found in masks for name in found.names]
    listing.notes.append(
        f"Files that look like masks were left out: {len(names):,}, such as {tidy(names[0])}. "
        f"To train on them, {how_to_set({'keep_masks': True})}."
    )
    if exact := [found.glob for found in masks if set(matching_glob(found.glob, files.paths)) == set(found.names)]:
        listing.settings["exclude"] = [*data.exclude, *exact]
