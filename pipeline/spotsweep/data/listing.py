"""What every source is read into, and the naming rules that they share."""

import os
import re
import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePath

import numpy as np

SPLIT_NAMES = {
    **dict.fromkeys(["train", "training", "trn"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "validate", "dev"], "val"),
    **dict.fromkeys(["test", "testing", "tst", "t10k", "holdout"], "test"),
}
IMAGE_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"),
    *(".heic", ".heif", ".avif", ".ppm", ".pgm", ".pbm"),
}
JUNK = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "$recycle.bin", "@eadir", "icon\r"}


@dataclass(slots=True)
class Item:
    name: str
    label: str
    split: str | None  # None when the source leaves it to us.
    stamp: str  # Changes whenever the contents may have.
    load: Callable[[], bytes | np.ndarray]
    group: str | None = None


@dataclass
class Listing:
    items: list[Item] = field(default_factory=list)
    unreadable: list[tuple[str, str]] = field(default_factory=list)  # Names, with reasons.
    notes: list[str] = field(default_factory=list)
    class_order: list[str] = field(default_factory=list)  # When the source has one of its own.

    def add_file(self, path: Path, name: str, label: str, split: str | None, group: str | None = None) -> None:
        try:
            self.items.append(Item(tidy(name), tidy(label), split, stamp(path), path.read_bytes, group))
        except OSError as error:
            self.unreadable.append((tidy(name), str(error.strerror)))


def stamp(path: Path) -> str:
    stat = path.stat()
    return f"{os.fsencode(path)!r} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"


def tidy(text: str) -> str:
    """One spelling for a name: macOS stores accents apart from their letters, and old disks hold any bytes."""
    decoded = text.encode(errors="surrogateescape").decode(errors="backslashreplace")
    return unicodedata.normalize("NFC", decoded).strip("\0").strip()


def words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name.lower())


def split_named(name: str) -> str | None:
    """The split that a name such as `Training`, `val_set`, `seg_test` or `train2017` stands for."""
    core = re.sub(r"(?<!t10)(set|data|dataset|images?|imgs?|seg|split|labels?|\d+$)", "", "".join(words(name)))
    return SPLIT_NAMES.get(core)


def split_within(name: str) -> str | None:
    """The split that a longer name such as `train-00000-of-00002.parquet` mentions."""
    return next((SPLIT_NAMES[word] for word in words(name) if word in SPLIT_NAMES), None)


def is_junk(name: str) -> bool:
    return name.startswith((".", "~$")) or name.lower() in JUNK


def is_image(path: PurePath) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


def walk(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """The files under a folder, in order, without what systems and tools leave behind. Follows links, but no loop."""
    if (real := folder.resolve()) in above:
        return
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if not is_junk(entry.name):
            yield from walk(folder / entry.name, above | {real}) if entry.is_dir() else [folder / entry.name]
