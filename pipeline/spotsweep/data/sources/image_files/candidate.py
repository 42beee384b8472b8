"""One way of labelling the image files."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from spotsweep.data.listing import split_named, tidy
from spotsweep.data.sources.advice import some_of
from spotsweep.data.sources.files import folder_of


class Labelled(NamedTuple):
    name: str
    label: str
    split: str | None


@dataclass
class Candidate:
    """The label of each image according to one origin: the folders, a pattern, or a set of tables."""

    origin: str  # Completes "The labels come from".
    settings: dict[str, object]  # The keys of the `data` section that select it.
    images: list[Labelled] = field(default_factory=list)
    blank: list[Labelled] = field(default_factory=list)  # The rows whose label is empty.
    unreadable: list[tuple[str, str]] = field(default_factory=list)  # Names, with reasons.
    notes: list[str] = field(default_factory=list)
    base: str = ""  # The folder that the items' names start from.
    label_column: str = ""
    flag_columns: list[str] = field(default_factory=list)
    first_seen: dict[str, str] = field(default_factory=dict)  # The table and line of each label.

    @cached_property
    def labels(self) -> dict[str, str]:
        return {image.name: image.label for image in self.images}

    @cached_property
    def classes(self) -> set[str]:
        return set(self.labels.values())

    def describe(self) -> str:
        return f"{self.origin} ({tidy(some_of(sorted(self.classes)))})"


def agree(first: dict[str, str], second: dict[str, str]) -> bool:
    """Whether the images that both label fall into the same classes, perhaps under other names, as `cat` and `0`."""
    pairs = {(label, second[name]) for name, label in first.items() if name in second}
    ours = {label for label, _ in pairs}
    theirs = {label for _, label in pairs}
    if ours == theirs:
        return all(one == other for one, other in pairs)
    return len(pairs) == len(ours) == len(theirs)


def _split_of_folder(folder: str, label: str = "") -> str | None:
    """Return the split that the path names, unless that part of it is the class, as `train` may be."""
    parts = [part for part in folder.split("/") if part != label]
    return next(filter(None, map(split_named, parts)), None)


def with_splits_of_folders(images: list[Labelled], base: str = "") -> list[Labelled]:
    """Where nothing else names the splits, train and test folders below `base` still do."""
    if any(image.split for image in images):
        return images
    keys = [(folder_of(image.name).removeprefix(base), image.label) for image in images]
    splits = {key: _split_of_folder(*key) for key in set(keys)}
    if "train" not in splits.values():
        return images
    return [Labelled(image.name, image.label, splits[key]) for image, key in zip(images, keys, strict=True)]
