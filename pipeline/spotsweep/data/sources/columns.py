"""Which column of a labels file or a Parquet file holds what."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from spotsweep.data.listing import split_named, words
from spotsweep.data.sources.advice import alternatives, some_of
from spotsweep.errors import BadInput
from spotsweep.spec.config import Data

# The values of each column, by its name.
Columns = dict[str, list[str]]

IMAGE = (
    *("image", "img", "path", "filepath", "imagepath", "imgpath", "file", "filename", "imagefile", "imagename"),
    *("imagefilename", "imgname", "photo", "picture", "imageid", "imgid", "id", "name"),
)
LABEL = ("label", "labels", "class", "classname", "labelname", "category", "target")
# These count only in a table that has none of the above.
OTHER_LABEL = ("classid", "labelid", "categoryid", "diagnosis", "dx", "choice", "breed", "species", "tag", "tags")
SPLIT = ("split", "set", "subset", "partition")
SPLIT_FLAG = re.compile(r"(?:is|in)?(train|training|val|valid|validation|test)(?:set|image|img)?")
# Nouns such as `plant` may be a kind of thing, so they count only as an id.
GROUP = re.compile(
    r"(patient|subject|participant|person|individual|lesion|case|study|specimen|slide|video|session|group)"
    r"(id|uid|no|nr|num|number|name|code)?"
    r"|(animal|plant|leaf|product|item|scene|user|writer|driver|series|sequence|seq|track|exam|scan|volume|wsi|pat)"
    r"(id|uid|no|nr|num|number)"
    r"|(study|series)instanceuid"
)
TRUE = re.compile(r"1([.,]0*)?(e\+?0+)?|true|yes", re.IGNORECASE)
FALSE = re.compile(r"0([.,]0*)?(e[-+]?\d+)?|false|no|", re.IGNORECASE)


def plain(name: str) -> str:
    """Return what `File Name` and `file_name` have in common."""
    return "".join(words(name)) or name


def image_columns(header: Sequence[str], data: Data) -> list[str]:
    """Return the columns whose names say that they name the images, the likeliest first."""
    return _named(header, [data.image_column] if data.image_column else IMAGE)


def label_columns(header: Sequence[str], data: Data) -> list[str]:
    if data.label_column:
        return _named(header, [data.label_column] if isinstance(data.label_column, str) else data.label_column)
    ending_in_label = [name for name in header if words(name)[-1:] in (["label"], ["labels"])]
    return _named(header, LABEL) or _named(header, OTHER_LABEL) or ending_in_label


def label_column(header: Sequence[str], data: Data, where: str) -> str | None:
    """Return the column whose name says that it holds the labels. It refuses several, unless one is `label`."""
    if data.label_column and isinstance(data.label_column, list):
        return None
    found = label_columns(header, data)
    if len(found) > 1 and plain(found[0]) == plain(found[1]):
        raise BadInput(f"{where}: the columns {found[0]} and {found[1]} have the same name. Remove one.")
    if len(found) > 1 and plain(found[0]) != "label":
        choices = alternatives((name, {"label_column": name}) for name in found)
        raise BadInput(f"{where}: the columns {' and '.join(found)} could each hold the labels.{choices}")
    return found[0] if found else None


def listed_columns(header: Sequence[str], data: Data, file: Path) -> list[str]:
    """Return the columns of a list in `data.label_column`. It refuses a file that has only some of them."""
    if not (isinstance(data.label_column, list) and label_columns(header, data)):
        return []
    if not all(_named(header, [name]) for name in data.label_column):
        raise no_such_column("label_column", data.label_column, file.name, header)
    return [name if name in header else _named(header, [name])[0] for name in data.label_column]


def group_columns(header: Sequence[str], data: Data) -> list[str]:
    if data.group_by:
        return _named(header, [data.group_by])
    return [name for name in header if GROUP.fullmatch(plain(name))]


def _named(header: Sequence[str], wanted: Sequence[str]) -> list[str]:
    names = [(plain(name), name) for name in header if name]
    return [name for key in map(plain, wanted) for other, name in names if other == key]


def no_such_column(key: str, name: str | list[str], where: str, header: Sequence[str]) -> BadInput:
    if isinstance(name, list):
        name = some_of([each for each in name if not _named(header, [each])] or name)
    return BadInput(f"data.{key}: there is no column {name} in {where}. Choose from: {some_of(header, 30)}.")


def is_flag(values: list[str]) -> bool:
    """Whether a column holds true and false, apart from a few cells such as a total or a typing mistake."""
    counts = Counter(values)
    flags = sum(count for value, count in counts.items() if TRUE.fullmatch(value) or FALSE.fullmatch(value))
    return flags >= 0.9 * len(values)


def may_name_splits(name: str) -> bool:
    return plain(name) in SPLIT or bool(SPLIT_FLAG.fullmatch(plain(name)))


def split_column(columns: Columns) -> str | None:
    """Return the column that is named for the splits, or else one that holds their names or a true/false for one."""
    if named := _named(list(columns), SPLIT):
        return named[0]
    for name, values in columns.items():
        if _holds_split_names(values) or _flags_a_split(name, values):
            return name
    return None


def _holds_split_names(values: list[str]) -> bool:
    distinct = set(values) - {""}
    return 2 <= len(distinct) <= 3 and all(map(split_named, distinct))


def _flags_a_split(name: str, values: list[str]) -> bool:
    """A `valid` that is true of most rows says that they are usable, not that they are for validation."""
    flag = SPLIT_FLAG.fullmatch(plain(name))
    if not (flag and is_flag(values)):
        return False
    share = sum(bool(TRUE.fullmatch(value)) for value in values) / max(len(values), 1)
    return 0 < share < 1 and (flag[1] != "valid" or share <= 0.5)


def split_in_cell(column: str, cell: str, where: str) -> str | None:
    flag = SPLIT_FLAG.fullmatch(plain(column))
    if flag and TRUE.fullmatch(cell):
        return split_named(flag[1])
    if flag and FALSE.fullmatch(cell):
        return "test" if split_named(flag[1]) == "train" else "train"
    if flag and not split_named(cell):
        raise BadInput(f"{where}: {column} is {cell!r}. Write true or false.")
    if cell and not split_named(cell):
        raise BadInput(f"{where}: {cell!r} is no split. Write train, val or test, or leave it empty.")
    return split_named(cell)
