"""Parquet files in Hugging Face's image layout."""

import json
import threading
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from spotsweep.data.listing import Item, Listing, fingerprint, split_named, split_within, tidy
from spotsweep.data.sources.columns import find_columns, no_columns, split_in_cell
from spotsweep.errors import BadInput
from spotsweep.spec.config import Data

_reading = threading.Lock()  # Decoding threads want the same row group at the same time.


def read_parquet(files: list[Path], data: Data) -> Listing:
    listing = Listing()
    for file in files:
        split = (split_within(file.stem) or split_named(file.parent.name)) if len(files) > 1 else None
        try:
            _add_rows(listing, file, split, data)
        except pa.ArrowException as error:
            raise BadInput(f"{file}: is not a whole Parquet file ({error}).") from None
    return listing


def _add_rows(listing: Listing, file: Path, split: str | None, data: Data) -> None:
    table, version = pq.ParquetFile(file), fingerprint(file)
    header = table.schema_arrow.names
    if (columns := find_columns(header, data)) is None:
        raise no_columns(str(file), ", ".join(header))
    features = json.loads((table.schema_arrow.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features")
    names = [tidy(name) for name in (features or {}).get(header[columns.label], {}).get("names", [])]
    listing.class_order = names or listing.class_order
    wanted = [header[index] for index in {columns.label, columns.split, columns.group} if index is not None]
    number = unlabelled = 0
    for row_group in range(table.num_row_groups):
        for index, row in enumerate(table.read_row_group(row_group, wanted).to_pylist()):
            name, label = f"{file.parent.name}/{file.name}#{number}", row[header[columns.label]]
            number += 1
            if label is None or (names and not 0 <= label < len(names)):
                unlabelled += 1
                continue
            load = partial(_cell, file, version, header[columns.image], row_group, index)
            item = Item(name, names[label] if names else tidy(str(label)), split, f"{version} {number}", load)
            if columns.split is not None:
                item.split = split_in_cell(row[header[columns.split]] or "", name) or split
            if columns.group is not None:
                item.group = "" if row[header[columns.group]] is None else str(row[header[columns.group]])
            listing.items.append(item)
    if unlabelled:
        listing.notes.append(f"{unlabelled} rows of {file.name} have no label, and were left out.")


def _cell(file: Path, version: str, column: str, row_group: int, index: int) -> bytes:
    with _reading:
        cell = _column(file, version, column, row_group)[index].as_py()
    contents = cell.get("bytes") if isinstance(cell, dict) else cell
    return contents if isinstance(contents, bytes) else b""


@lru_cache(maxsize=2)
def _column(file: Path, version: str, column: str, row_group: int) -> Any:
    return pq.ParquetFile(file).read_row_group(row_group, [column]).column(0)
