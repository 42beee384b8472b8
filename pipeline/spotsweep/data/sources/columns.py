"""Which column of a table holds what."""

from collections.abc import Sequence
from dataclasses import dataclass

from spotsweep.data.listing import split_named, words
from spotsweep.errors import BadInput
from spotsweep.spec.config import Data

IMAGE = (
    *("image", "img", "path", "filepath", "imagepath", "imgpath", "file", "filename", "imagefile", "imagename"),
    *("imagefilename", "imgname", "photo", "picture", "imageid", "imgid", "id", "name"),
)
LABEL = ("label", "labels", "class", "classname", "labelname", "category", "target")
SPLIT = ("split", "set", "subset", "partition")


@dataclass(frozen=True)
class Columns:
    image: int
    label: int
    split: int | None
    group: int | None


def find_columns(header: Sequence[str], data: Data) -> Columns | None:
    """None unless the row names an image column and a label column."""
    names = ["".join(words(cell)) for cell in header]

    def among(known: Sequence[str], given: str | None = None) -> list[int]:
        wanted = ["".join(words(given))] if given else known
        return [index for name in wanted for index, other in enumerate(names) if name and other == name]

    images, labels = among(IMAGE, data.image_column), among(LABEL, data.label_column)
    if not (images and labels):
        return None
    if len(labels) > 1 and (names[labels[0]] != "label" or names[labels[1]] == "label"):
        rivals = " and ".join(header[index].strip() for index in labels)
        raise BadInput(f"data.label_column: the columns {rivals} could each hold the labels. Name one.")
    return Columns(images[0], labels[0], next(iter(among(SPLIT)), None), next(iter(among((), data.group_by)), None))


def no_columns(where: str, first_row: str) -> BadInput:
    return BadInput(
        f"{where}: found no header with an image column (such as path) and a label column (such as label) in "
        f"{first_row[:80]!r}. Add one, or set data.image_column and data.label_column."
    )


def split_in_cell(cell: str, where: str) -> str | None:
    if cell and not split_named(cell):
        raise BadInput(f"{where}: {cell!r} is no split. Write train, val or test, or leave it empty.")
    return split_named(cell)
