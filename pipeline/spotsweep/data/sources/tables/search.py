"""Finding the tables of a source: those that the user named, or all that name the images."""

import os
import re
from collections import Counter

from spotsweep.data.listing import split_named, tidy
from spotsweep.data.sources.advice import some_of
from spotsweep.data.sources.columns import plain
from spotsweep.data.sources.files import SourceFiles, folder_of, matching_glob, stem_of
from spotsweep.data.sources.tables.finder import Finder
from spotsweep.data.sources.tables.formats import FORMATS, is_table
from spotsweep.data.sources.tables.opening import open_table
from spotsweep.data.sources.tables.table import Table
from spotsweep.data.sources.unsupported import nothing_to_read
from spotsweep.errors import BadInput
from spotsweep.filesystem import home
from spotsweep.spec.config import Data

MOST_IN_A_FOLDER = 100  # More than this are a caption or a list of boxes for each image.
MODEL_OUTPUT = re.compile(r"submi(ssion|t)|predict|(?<![a-z])preds?(?![a-z])", re.IGNORECASE)
MODEL_COLUMNS = {"confidence", "probability", "prob", "prediction", "predicted", "pred", "predictedlabel"}


def named_tables(finder: Finder, data: Data) -> list[Table]:
    """Open the table that is `data.source`, or those that `data.labels` names."""
    files = finder.files
    wanted = [data.labels] if isinstance(data.labels, str) else data.labels or []
    names = [files.table] if files.table else [name for text in wanted for name in _locate(text, files)]
    return [_open_required(name, finder, data) for name in names]


def _locate(text: str, files: SourceFiles) -> list[str]:
    path = os.path.normpath(files.root / text.replace("\\", "/"))
    name = os.path.relpath(path, files.root)
    # A sweep file whose source is an archive or is in S3 cannot reach out of it.
    is_allowed = not (name.startswith("..") and files.root.is_relative_to(home("cache")))
    tables = list(filter(is_table, files.others))
    if is_allowed and os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on a long name)
        if not is_table(name):
            raise BadInput(f"data.labels: {text} is not read. Save it as one of {', '.join(FORMATS)}.")
        return [name]
    if found := matching_glob(text, tables):
        return found
    raise BadInput(
        f"data.labels: there is no {text} in data.source, where its path starts. "
        f"Choose from: {some_of(['folders', *map(tidy, tables)], 30)}."
    )


def _open_required(name: str, finder: Finder, data: Data) -> Table:
    if table := open_table(name, finder, data, required=True):
        return table
    path = finder.files.root / name
    if data.image_column:
        raise BadInput(f"data.image_column: there is no column {data.image_column} in {path}. Correct or remove it.")
    if not finder.files.images:
        raise nothing_to_read(finder.files, str(path.parent))
    raise BadInput(
        f"{path}: no column names an image such as {tidy(finder.files.images[0])}. "
        "Give it the header path,label and a row for each image."
    )


def find_tables(finder: Finder, data: Data, notes: list[str], *, strict: bool) -> list[Table]:
    """Open the tables that name the images, except a model's. Unless `strict`, it passes over damaged ones."""
    tables = []
    for name in table_names(finder.files):
        if MODEL_OUTPUT.search(stem_of(name)):
            notes.append(f"{tidy(name)} is a submission or a model's output, and was not used.")
            continue
        try:
            table = open_table(name, finder, data, required=False)
        except BadInput:
            if strict:
                raise
            continue
        if table and not _holds_model_output(table):
            tables.append(table)
    return tables


def table_names(files: SourceFiles) -> list[str]:
    """Return the files that may be tables of labels."""
    names = list(filter(is_table, files.others))
    counts = Counter(map(folder_of, names))
    return [name for name in names if counts[folder_of(name)] <= MOST_IN_A_FOLDER]


def _holds_model_output(table: Table) -> bool:
    """Whether it has a model's columns, and nobody has renamed it as the labels after correcting it."""
    stem = stem_of(table.name)
    is_renamed = "label" in stem.lower() or split_named(stem)
    return not is_renamed and not MODEL_COLUMNS.isdisjoint(map(plain, table.columns))


def sets_of(tables: list[Table]) -> list[list[Table]]:
    """Return the sets of tables that complete each other, with the likeliest to hold the labels first."""
    sets: list[list[Table]] = []
    for table in tables:
        for members in sets:
            if all(_complete(table, other) for other in members):
                members.append(table)
                break
        else:
            sets.append([table])
    return sorted(sets, key=_rank, reverse=True)


def _complete(table: Table, other: Table) -> bool:
    """Whether two tables are parts of one labelling: they are different splits, or they name different images."""
    if bool(table.split) != bool(other.split):
        return False
    return table.split != other.split or set(filter(None, table.images)).isdisjoint(other.images)


def _rank(tables: list[Table]) -> tuple[bool, bool, int]:
    stems = [stem_of(table.name) for table in tables]
    names_splits = any(map(split_named, stems)) or len({table.split for table in tables}) > 1
    return names_splits, any("label" in stem.lower() for stem in stems), sum(len(table.lines) for table in tables)
