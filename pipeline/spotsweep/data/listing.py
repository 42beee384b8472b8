"""What every source is read into, and the naming rules that they share."""

import os
import re
import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import filterfalse
from pathlib import Path, PurePath

import numpy as np

from spotsweep.filesystem import home
from spotsweep.spec.config import TaskName

SPLIT_NAMES = {
    **dict.fromkeys(["train", "training", "trn"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "validate", "dev"], "val"),
    **dict.fromkeys(["test", "testing", "tst", "t10k", "holdout"], "test"),
}
IMAGE_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"),
    *(".heic", ".heif", ".avif", ".ppm", ".pgm", ".pbm"),
}
JUNK = {
    *("__macosx", "__pycache__", "thumbs.db", "desktop.ini", "$recycle.bin", "@eadir", "icon\r"),
    *("lost+found", "system volume information"),
}
# A folder that has both files of a pair holds a sweep, or the results of one that lives in S3.
SWEEP_FILES = ({"sweep.json", "manifest.json"}, {"remote.json", ".lock"}, {"result.json", "best.yaml"})
NO_LABEL = "no label"  # Why a row of a labels file is unreadable.


@dataclass(slots=True)
class Item:
    """One labelled image, which has not been read yet."""

    name: str
    label: str  # A class, a JSON list of tags, or a number. Until the task is known, the source's own text.
    split: str | None  # None when the source leaves it to us.
    fingerprint: str  # Changes whenever the contents may have.
    load: Callable[[], bytes | np.ndarray]
    group: str | None = None
    load_8bit: Callable[[], np.ndarray] | None = None  # A deep array as sweeps that have no pixel range read it.


@dataclass
class Listing:
    """The labelled images of a source, and what was learnt while finding them."""

    items: list[Item] = field(default_factory=list)
    task: TaskName = "classification"
    blank: list[Item] = field(default_factory=list)  # Images whose cell is empty. The task says what that means.
    unreadable: list[tuple[str, str]] = field(default_factory=list)  # Names, with reasons.
    notes: list[str] = field(default_factory=list)
    class_order: list[str] = field(default_factory=list)  # When the source has one of its own.
    settings: dict[str, object] = field(default_factory=dict)  # The keys of `data` that spell out what was detected.
    label_column: str = ""
    flag_columns: list[str] = field(default_factory=list)  # The 0/1 columns that the labels come from.
    first_seen: dict[str, str] = field(default_factory=dict)  # The table and line where each label first occurs.
    group_columns: dict[str, dict[str, str]] = field(default_factory=dict)  # By column, and then by item name.

    @property
    def has_class_folders(self) -> bool:
        return self.settings.get("labels") == "folders"

    @property
    def has_tag_columns(self) -> bool:
        """Whether the labels are 0/1 columns that are not one-hot, so that each cell is a list of their names."""
        lists = {item.label for item in self.items if item.label.startswith("[")}
        return bool(self.flag_columns and lists.difference(self.flag_columns))

    def places(self) -> dict[str, str]:
        """Return where each label first occurs: its table and line, or else its image."""
        places: dict[str, str] = {}
        for item in self.items:
            if item.label not in places:
                places[item.label] = self.first_seen.get(item.label, f"data.source: {item.name}")
        return places

    def take_blank(self) -> list[Item]:
        """Return the images whose cell is empty, and stop counting them as unreadable."""
        self.unreadable = [(name, reason) for name, reason in self.unreadable if reason != NO_LABEL]
        blank, self.blank = self.blank, []
        return blank

    def add(self, item: Item) -> None:
        (self.items if item.label else self.blank).append(item)

    def add_file(self, path: Path, name: str, label: str, split: str | None) -> None:
        try:
            self.add(Item(tidy(name), tidy(label), split, fingerprint(path), path.read_bytes))
        except OSError as error:
            self.unreadable.append((tidy(name), str(error.strerror)))


def fingerprint(path: Path) -> str:
    stat = path.stat()
    return f"{os.fsencode(path)!r} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"


def tidy(text: str) -> str:
    """Gives a name one spelling: macOS stores accents apart from their letters, and old disks hold any bytes."""
    decoded = text.encode(errors="surrogateescape").decode(errors="backslashreplace")
    return unicodedata.normalize("NFC", decoded).strip("\0").strip()


def words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name.lower())


def split_named(name: str) -> str | None:
    """Returns the split that a name such as `Training`, `val_set`, `seg_test` or `train2017` stands for."""
    core = re.sub(r"(?<!t10)(set|data|dataset|images?|imgs?|seg|split|labels?|\d+$)", "", "".join(words(name)))
    return SPLIT_NAMES.get(core)


def split_within(name: str) -> str | None:
    """Returns the split that a longer name such as `train-00000-of-00002.parquet` mentions."""
    return next((SPLIT_NAMES[word] for word in words(name) if word in SPLIT_NAMES), None)


def held_out_split(folder: str) -> str | None:
    """Return val or test if a folder of the path mentions it, as `Final_Test` does."""
    splits = [split_named(part) or split_within(part) for part in folder.split("/")]
    return next((split for split in splits if split in ("val", "test")), None)


def is_junk(name: str) -> bool:
    return name.startswith((".", "~$")) or name.lower() in JUNK


def is_image(path: PurePath) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


def walk(folder: Path, unreadable: list[tuple[Path, str]]) -> list[Path]:
    """Lists the files under a folder, in order, without what systems, tools and spotsweep itself leave behind.

    It follows links, but no loop. Folders that cannot be listed are added to `unreadable`, with reasons.
    """
    own_home = home()

    def visit(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
        real = folder.resolve()
        if above and (real == own_home or any(parent.is_relative_to(real) for parent in above)):
            return
        try:
            entries = {entry.name: entry for entry in os.scandir(folder)}
        except OSError as error:
            unreadable.append((folder, str(error.strerror)))
            return
        if above and any(pair <= entries.keys() for pair in SWEEP_FILES):
            return
        for name in sorted(filterfalse(is_junk, entries)):
            if _is_folder(entries[name]):
                yield from visit(folder / name, (*above, real))
            else:
                yield folder / name

    return list(visit(folder, ()))


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # A link that cannot be followed. If it is named like an image, reading it will say why.
        return False
