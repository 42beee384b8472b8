"""Finding out what kind of thing `data.source` is, and listing its images."""

import re
from collections.abc import Callable
from pathlib import Path

from spotsweep.data import archives, arrays
from spotsweep.data.downloads import DOWNLOADS, download
from spotsweep.data.folders import read_folders
from spotsweep.data.labels import read_labels
from spotsweep.data.listing import Listing, is_image, split_named, walk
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
    if path.is_file() and path.name.lower().endswith(archives.SUFFIXES):
        path = archives.unpack(path)
    if path.is_file() and path.suffix.lower() in (*TABLES, ".txt"):
        return read_labels([path], list(walk(path.parent)), data)
    files = [path] if path.is_file() else list(walk(path))
    if any(map(is_image, files)) and path.is_dir():
        listing = _read_images(path, files, data)
        if listing.items or listing.unreadable:
            return listing
    if found := [file for file in files if arrays.IDX_IMAGES.search(file.name)]:
        return arrays.read_idx(
            [file for file in found if file.with_suffix("") not in found or not file.suffix], classes
        )
    if found := [file for file in files if file.suffix == ".parquet"]:
        from spotsweep.data.parquet import read_parquet

        return read_parquet(found, data)
    if found := [file for file in files if re.fullmatch(r"(data_batch_\d|test_batch)\.bin", file.name)]:
        return arrays.read_cifar(found, classes)
    if found := [file for file in files if file.suffix == ".npy"]:
        return arrays.read_numpy(found)
    raise BadInput(
        f"data.source: found no labelled images in {data.source}. Give a folder with a folder for each class, "
        "a labels CSV beside the images, an archive of either, or .npz, IDX or Parquet files."
    )


def _read_images(root: Path, files: list[Path], data: Data) -> Listing:
    """By a labels file that lies above all the images, if there is one; otherwise by their folders."""
    homes = {file.parent for file in files if is_image(file)}
    tables = [file for file in files if file.suffix.lower() in TABLES]
    tables = [table for table in tables if all(folder.is_relative_to(table.parent) for folder in homes)]
    chosen = [table for table in tables if split_named(table.stem)]
    chosen = chosen or [table for table in tables if re.search("label|metadata|annotation", table.stem.lower())]
    if not chosen:
        listing = read_folders(root, files)
        if not tables or len({item.label for item in listing.items}) > 1:
            return listing
        chosen = tables
    if len(chosen) > 1 and not all(split_named(table.stem) for table in chosen):
        raise BadInput(f"data.source: {chosen[0].name} and {chosen[1].name} could each hold the labels. Name one.")
    listing = read_labels(chosen, [file for file in files if file.is_relative_to(chosen[0].parent)], data)
    listing.notes.append(f"The labels come from {' and '.join(table.name for table in chosen)}.")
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
