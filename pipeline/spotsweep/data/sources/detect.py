"""Finding out what kind of thing `data.source` is, and listing its images."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path

from spotsweep.data.listing import Listing, walk
from spotsweep.data.sources import archives, arrays
from spotsweep.data.sources.downloads import DOWNLOADS, download
from spotsweep.data.sources.files import SourceFiles, apply_exclude, by_name
from spotsweep.data.sources.groups import assign_groups
from spotsweep.data.sources.image_files.reader import read_image_files
from spotsweep.data.sources.labels.readers import LABEL_READERS
from spotsweep.data.sources.labels.recognise import recognise_task
from spotsweep.data.sources.parquet import read_parquet
from spotsweep.data.sources.tables.formats import is_table
from spotsweep.data.sources.unsupported import nothing_to_read
from spotsweep.errors import BadInput
from spotsweep.spec.config import Data

# Copies what an s3:// address names to this machine.
Fetch = Callable[[str], Path]
# Returns None if the files are not of its kind.
Reader = Callable[[SourceFiles, Data], Listing | None]

LABEL_KEYS = ("labels", "label_pattern", "image_column", "label_column")
# Each reader, in the order in which they are tried, with those of LABEL_KEYS that it obeys.
READERS: dict[Reader, tuple[str, ...]] = {
    read_image_files: LABEL_KEYS,
    arrays.read_idx: (),
    read_parquet: ("image_column", "label_column"),
    arrays.read_cifar: (),
    arrays.read_numpy: (),
}


def read_source(data: Data, fetch: Fetch) -> Listing:
    if data.source == "digits":
        _refuse_settings(data, [*LABEL_KEYS, "exclude"])
        listing = arrays.read_digits()
    else:
        listing = _read_files(_list_files(data, fetch), data)
    listing.task = data.task or recognise_task(listing, data)
    listing.settings["task"] = listing.task
    reader = LABEL_READERS[listing.task]
    reader.read(listing, data)
    assign_groups(listing, data.group_by, by_class=reader.has_classes)
    return listing


def _read_files(files: SourceFiles, data: Data) -> Listing:
    files, notes = apply_exclude(files, data.exclude)
    for read, obeyed in READERS.items():
        if (listing := read(files, data)) is not None:
            _refuse_settings(data, [key for key in LABEL_KEYS if key not in obeyed])
            listing.notes += notes
            return listing
    raise nothing_to_read(files, data.source)


def _refuse_settings(data: Data, keys: Iterable[str]) -> None:
    for key in keys:
        if getattr(data, key):
            raise BadInput(f"data.{key}: does not apply to {data.source}, which holds its own labels. Remove it.")


def _list_files(data: Data, fetch: Fetch) -> SourceFiles:
    path = _local_path(data.source, fetch)
    classes = DOWNLOADS[data.source].classes if data.source in DOWNLOADS else []
    unreadable: list[tuple[Path, str]] = []
    if path.is_file() and is_table(path.name):  # It names its images, so an unreadable one does not go unnoticed.
        return SourceFiles(path.parent, by_name(path.parent, walk(path.parent, unreadable)), table=path.name)
    if path.is_file():
        return SourceFiles(path.parent, {path.name: path})
    paths = walk(path, unreadable)
    if unreadable:  # It may be a class, a split, or a part of either.
        raise _unreadable(*unreadable[0])
    return SourceFiles(path, by_name(path, paths), classes=classes)


def _local_path(source: str, fetch: Fetch) -> Path:
    """Download and unpack the source, if it needs that."""
    if source in DOWNLOADS:
        path = download(source)
    elif source.startswith("s3://"):
        path = fetch(source)
    else:
        path = Path(source)
    if path.exists() and not os.access(path, os.R_OK):
        raise _unreadable(path, "Permission denied")
    if path.is_file() and path.name.lower().endswith(archives.SUFFIXES):
        return archives.unpack(path)
    return path


def _unreadable(path: Path, reason: str) -> BadInput:
    return BadInput(f"data.source: {path} cannot be read ({reason}). Make it readable, or move it out of the data.")
