"""Finding out what kind of thing `data.source` is, and listing its images."""

import os
import re
from collections.abc import Callable
from pathlib import Path

from spotsweep.data.listing import Listing, is_image, split_named, tidy, walk
from spotsweep.data.sources import archives, arrays
from spotsweep.data.sources.downloads import DOWNLOADS, download
from spotsweep.data.sources.folders import read_folders
from spotsweep.data.sources.labels import holds_labels, read_labels, split_of_table
from spotsweep.data.sources.predictions import is_predictions
from spotsweep.errors import BadInput
from spotsweep.spec.config import Data

TABLES = (".csv", ".tsv")

# Copies what an s3:// address names to this machine.
Fetch = Callable[[str], Path]


def read_source(data: Data, fetch: Fetch) -> Listing:
    if data.source == "digits":
        listing = arrays.read_digits()
    elif data.source in DOWNLOADS:
        listing = _read_path(download(data.source), data, DOWNLOADS[data.source].classes)
    else:
        listing = _read_path(fetch(data.source) if data.source.startswith("s3://") else Path(data.source), data, [])
    if data.group_by and any(item.group is None for item in listing.items):
        _group_by_pattern(listing, data.group_by)
    return listing


def _read_path(path: Path, data: Data, classes: list[str]) -> Listing:
    if path.exists() and not os.access(path, os.R_OK):
        raise _unreadable(path, "Permission denied")
    if path.is_file() and path.name.lower().endswith(archives.SUFFIXES):
        path = archives.unpack(path)
    unreadable: list[tuple[Path, str]] = []
    if path.is_file() and path.suffix.lower() in (*TABLES, ".txt"):  # It names its images, so none goes unnoticed.
        return read_labels([path], walk(path.parent, unreadable), data)
    files = [path] if path.is_file() else walk(path, unreadable)
    if unreadable:  # It may be a class, a split, or a part of either.
        raise _unreadable(*unreadable[0])
    files = [file for file in files if not (file.suffix.lower() in TABLES and is_predictions(file))]
    if any(map(is_image, files)) and path.is_dir():
        listing = _read_images(path, files, data)
        if listing.items or listing.unreadable:
            return listing
    if found := [file for file in files if arrays.IDX_IMAGES.search(file.name)]:
        once_each = [file for file in found if file.with_suffix("") not in found or not file.suffix]  # Not its .gz too.
        return arrays.read_idx(once_each, classes)
    if found := [file for file in files if file.suffix == ".parquet"]:
        from spotsweep.data.sources.parquet import read_parquet

        return read_parquet(found, data)
    if found := [file for file in files if re.fullmatch(r"(data_batch_\d|test_batch)\.bin", file.name)]:
        return arrays.read_cifar(found, classes)
    if found := [file for file in files if file.suffix == ".npy"]:
        return arrays.read_numpy(found)
    raise BadInput(
        f"data.source: found no labelled images in {data.source}. Give a folder with a folder for each class, "
        "a labels CSV beside the images, an archive of either, or .npz, IDX or Parquet files."
    )


def _unreadable(path: Path, reason: str) -> BadInput:
    return BadInput(f"data.source: {path} cannot be read ({reason}). Make it readable, or move it out of the data.")


def _read_images(root: Path, files: list[Path], data: Data) -> Listing:
    """By labels files that lie above the images, if there are any; otherwise by their folders."""
    homes = {file.parent for file in files if is_image(file)}
    tables = [file for file in files if file.suffix.lower() in TABLES]
    above = [table for table in tables if all(folder.is_relative_to(table.parent) for folder in homes)]
    in_splits = [table for table in tables if table.name == "metadata.csv" and split_named(table.parent.name)]
    chosen = (
        [table for table in above if split_named(table.stem)]
        or [table for table in above if "label" in table.stem.lower()]
        or [table for table in above or in_splits if holds_labels(table, data)]
    )
    if not chosen:
        listing = read_folders(root, files)
        has_classes = len({item.label for item in listing.items}) > 1
        return listing if has_classes or not above else read_labels(above[:1], files, data)
    if len(chosen) > 1 and len({None, *map(split_of_table, chosen)}) <= len(chosen):
        raise BadInput(f"data.source: {chosen[0].name} and {chosen[1].name} could each hold the labels. Name one.")
    listing = read_labels(chosen, files, data)
    names = " and ".join(tidy(str(table.relative_to(root))) for table in chosen)
    listing.notes.append(f"The labels come from {names}.")
    return listing


def _group_by_pattern(listing: Listing, pattern: str) -> None:
    try:
        compiled = re.compile(pattern)
    except re.error as error:
        raise BadInput(f"data.group_by: {pattern!r} is neither a column nor a regular expression ({error}).") from None
    for item in listing.items:
        match = compiled.search(item.name.rpartition("/")[2]) or compiled.search(item.name)
        if not match:
            raise BadInput(f"data.group_by: {pattern!r} is not a column, and does not match the name {item.name}.")
        item.group = match[1 if compiled.groups else 0]
