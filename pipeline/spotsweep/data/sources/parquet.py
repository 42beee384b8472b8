"""Parquet files in Hugging Face's image layout."""

import json
import re
import threading
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from spotsweep.data.listing import Item, Listing, fingerprint, split_named, split_within, tidy
from spotsweep.data.sources import columns
from spotsweep.data.sources.advice import alternatives, some_of
from spotsweep.data.sources.cells import Cells
from spotsweep.data.sources.files import SourceFiles
from spotsweep.data.sources.flags import refuse_uncertain
from spotsweep.data.sources.labels.tags import tags_label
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
    image_column = _image_column(file, header, data)
    labels = _labels(file, table, image_column, listing, data)
    others = [name for name in header if name not in (listing.label_column, *listing.flag_columns)]
    splits = _splits(file, _texts(table, list(filter(columns.may_name_splits, others))))
    groups = _texts(table, columns.group_columns(others, data))
    for number, (row_group, index) in enumerate(_positions(table)):
        name = f"{file.parent.name}/{file.name}#{number}"
        load = partial(_cell, file, version, image_column, row_group, index)
        listing.add(Item(name, labels[number], splits.get(number) or file_split, f"{version} {number + 1}", load))
        for column, values in groups.items():
            listing.group_columns.setdefault(column, {})[name] = values[number]


def _image_column(file: Path, header: list[str], data: Data) -> str:
    if found := columns.image_columns(header, data):
        return found[0]
    if data.image_column:
        raise columns.no_such_column("image_column", data.image_column, file.name, header)
    choices = alternatives((name, {"image_column": name}) for name in header[:5])
    raise BadInput(f"{file}: which of {some_of(header, 30)} is the image column?{choices}")


def _labels(file: Path, table: Any, image_column: str, listing: Listing, data: Data) -> list[str]:
    """Return each row's label, which is empty if it has none."""
    if named := columns.label_column(table.schema_arrow.names, data, str(file)):
        return _column_labels(table, named, listing)
    readable = [field.name for field in table.schema_arrow if not re.search("binary|struct", str(field.type))]
    cells = Cells(file, _texts(table, readable), image_column, True, data)
    if cells.column_for_task and not data.label_column:
        return _column_labels(table, cells.column_for_task, listing)
    if not cells.unexplained and not all(map(any, cells.columns.values())):  # A split published without its labels.
        return [""] * table.metadata.num_rows
    if not cells.flag_columns:
        raise cells.unclear_labels()
    labels = cells.labels or []
    refuse_uncertain(cells.flag_columns, range(len(labels)), lambda row: f"{file}#{row}")
    listing.flag_columns = list(dict.fromkeys([*listing.flag_columns, *cells.flag_columns]))
    return labels


def _column_labels(table: Any, column: str, listing: Listing) -> list[str]:
    listing.label_column = column
    if not (names := _class_names(table, column)):
        return list(map(tidy, _texts(table, [column])[column]))
    listing.class_order = names
    by_number = {str(number): name for number, name in enumerate(names)}
    return [_named(value, by_number) for value in table.read([column]).column(0).to_pylist()]


def _class_names(table: Any, column: str) -> list[str]:
    """Return the names that Hugging Face stores apart from a column of class numbers, or of lists of them."""
    info = json.loads((table.schema_arrow.metadata or {}).get(b"huggingface", "{}")).get("info", {})
    feature = (info.get("features") or {}).get(column, {})
    inner = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
    return [tidy(name) for name in inner.get("names", [])] if isinstance(inner, dict) else []


def _named(value: object, by_number: dict[str, str]) -> str:
    if isinstance(value, list):
        return tags_label(by_number[str(number)] for number in value if str(number) in by_number)
    return by_number.get(str(value), "")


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
