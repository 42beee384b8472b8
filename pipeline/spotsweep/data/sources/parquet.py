"""Parquet files in Hugging Face's image layout."""

import json
import threading
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from spotsweep.data.listing import Item, Listing, fingerprint, split_named, split_within, tidy
from spotsweep.data.sources import columns
from spotsweep.data.sources.advice import alternatives, some_of
from spotsweep.data.sources.files import SourceFiles
from spotsweep.errors import BadInput
from spotsweep.spec.config import Data

_reading = threading.Lock()  # Decoding threads want the same row group at the same time.


def read_parquet(files: SourceFiles, data: Data) -> Listing | None:
    if not (found := files.matching(r"\.parquet$")):
        return None
    from pyarrow import ArrowException

    listing = Listing()
    for file in found:
        split = (split_within(file.stem) or split_named(file.parent.name)) if len(found) > 1 else None
        try:
            _add_rows(listing, file, split, data)
        except ArrowException as error:
            raise BadInput(f"{file}: is not a whole Parquet file ({error}).") from None
    return listing


def _open(file: Path) -> Any:
    import pyarrow.parquet  # It is slow to import, and most sources do not need it.

    return pyarrow.parquet.ParquetFile(file)


def _add_rows(listing: Listing, file: Path, file_split: str | None, data: Data) -> None:
    table = _open(file)
    version = fingerprint(file)
    header = table.schema_arrow.names
    image_column, listing.label_column = _image_and_label_columns(file, header, data)
    labels = _labels(table, listing)
    others = [name for name in header if name != listing.label_column]
    splits = _splits(file, _texts(table, list(filter(columns.may_name_splits, others))))
    groups = _texts(table, columns.group_columns(others, data))
    for number, (row_group, index) in enumerate(_positions(table)):
        if not labels[number]:
            continue
        name = f"{file.parent.name}/{file.name}#{number}"
        load = partial(_cell, file, version, image_column, row_group, index)
        listing.items.append(
            Item(name, labels[number], splits.get(number) or file_split, f"{version} {number + 1}", load)
        )
        for column, values in groups.items():
            listing.group_columns.setdefault(column, {})[name] = values[number]
    if unlabelled := labels.count(""):
        listing.notes.append(f"{unlabelled} rows of {file.name} have no label, and were left out.")


def _image_and_label_columns(file: Path, header: list[str], data: Data) -> tuple[str, str]:
    images = columns.image_columns(header, data)
    label = columns.label_column(header, data, str(file))
    if not images:
        raise _no_column("image_column", data.image_column, file, header)
    if not label:
        raise _no_column("label_column", data.label_column, file, [name for name in header if name != images[0]])
    return images[0], label


def _no_column(key: str, given: str | None, file: Path, header: list[str]) -> BadInput:
    if given:
        return columns.no_such_column(key, given, file.name, header)
    choices = alternatives((name, {key: name}) for name in header[:5])
    return BadInput(f"{file}: which of {some_of(header, 30)} is the {key.replace('_', ' ')}?{choices}")


def _labels(table: Any, listing: Listing) -> list[str]:
    """Return each row's label, which is empty if it has none. Hugging Face stores the classes' names apart."""
    info = json.loads((table.schema_arrow.metadata or {}).get(b"huggingface", "{}")).get("info", {})
    feature = (info.get("features") or {}).get(listing.label_column, {})
    names = [tidy(name) for name in feature.get("names", [])] if isinstance(feature, dict) else []
    labels = _texts(table, [listing.label_column])[listing.label_column]
    if not names:
        return list(map(tidy, labels))
    listing.class_order = names
    by_number = {str(number): name for number, name in enumerate(names)}
    return [by_number.get(label, "") for label in labels]


def _texts(table: Any, names: list[str]) -> columns.Columns:
    values = table.read(names).to_pydict()
    return {name: ["" if value is None else str(value) for value in values[name]] for name in names}


def _splits(file: Path, candidates: columns.Columns) -> dict[int, str | None]:
    if (column := columns.split_column(candidates)) is None:
        return {}
    cells = enumerate(candidates[column])
    return {number: columns.split_in_cell(column, cell, f"{file}#{number}") for number, cell in cells}


def _positions(table: Any) -> list[tuple[int, int]]:
    """Return the row group of each row, and its index there."""
    sizes = [table.metadata.row_group(row_group).num_rows for row_group in range(table.num_row_groups)]
    return [(row_group, index) for row_group, size in enumerate(sizes) for index in range(size)]


def _cell(file: Path, version: str, column: str, row_group: int, index: int) -> bytes:
    with _reading:
        cell = _column(file, version, column, row_group)[index].as_py()
    contents = cell.get("bytes") if isinstance(cell, dict) else cell
    return contents if isinstance(contents, bytes) else b""


@lru_cache(maxsize=2)
def _column(file: Path, version: str, column: str, row_group: int) -> Any:
    return _open(file).read_row_group(row_group, [column]).column(0)
