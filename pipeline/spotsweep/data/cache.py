"""Entries of the cache, which make way for newer ones when no process uses them.

Each folder under `cache` holds one kind of entry. An entry is a file or a folder, last modified when it was last used.
"""

import os
import shutil
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from spotsweep.filesystem import holding, home, replacing
from spotsweep.hashing import digest

SOURCES_KEPT = 4

_pins: dict[Path, ExitStack] = {}  # The lock on the pinned entry, by its parent folder.


def pin(folder: Path) -> bool:
    """Return whether the folder exists. If so, it is not evicted until this process ends or pins a sibling of it."""
    pinned = _pins.setdefault(folder.parent, ExitStack())
    with pinned.pop_all():
        pinned.enter_context(holding(folder.with_suffix(".lock"), shared=True))
    with suppress(FileNotFoundError):
        os.utime(folder)
    return folder.exists()


def get_or_create(folder: Path, fill: Callable[[Path], None], *, room: int) -> Path:
    """Pin the folder, having made it if need be. Its parent keeps `room` entries, besides those that are pinned."""
    with holding(folder.with_name("lock")):  # A second run waits, and then finds the work done.
        if not pin(folder):
            _evict(folder.parent, keep=room - 1)
            staging = folder.with_name("staging")
            staging.mkdir()
            try:
                fill(staging)
                staging.rename(folder)
            finally:
                shutil.rmtree(staging, ignore_errors=True)
    return folder


def cache_folder(folder: Path) -> Path:
    """Pin the folder in which a source's files are kept up to date. It is empty at first."""
    with holding(folder.with_name("lock")):
        pin(folder)
        folder.mkdir(exist_ok=True)
        _evict(folder.parent, keep=SOURCES_KEPT)
    return folder


def feature_folder(source: str) -> Path:
    """Pin the folder in which pretrained backbones' features of a source's images are kept."""
    return cache_folder(home("cache", "features") / digest(source))


def read_cached(file: Path) -> bytes | None:
    try:
        os.utime(file)
        return file.read_bytes()
    except FileNotFoundError:
        return None


def write_cached(file: Path, contents: bytes, *, room: int) -> None:
    with holding(file.with_name("lock")):
        with replacing(file) as staged:
            staged.write_bytes(contents)
        _evict(file.parent, keep=room)


def _evict(parent: Path, keep: int) -> None:
    """Remove all but the latest entries, and what a kill has left. The caller holds the parent's lock."""
    for left_by_a_kill in ("staging", "trash"):
        shutil.rmtree(parent / left_by_a_kill, ignore_errors=True)
    paths = set(parent.iterdir()) - {parent / "lock"}
    locks = {path for path in paths if path.suffix == ".lock"}
    latest_first = sorted(paths - locks, key=os.path.getmtime, reverse=True)
    unused_locks = locks - {entry.with_suffix(".lock") for entry in latest_first[:keep]}
    for path in (*latest_first[keep:], *unused_locks):
        _remove_unless_in_use(path)


def _remove_unless_in_use(path: Path) -> None:
    lock = path.with_suffix(".lock")
    with suppress(BlockingIOError), holding(lock, wait=False):
        if path.is_dir():
            shutil.rmtree(path.rename(path.with_name("trash")))  # So that a kill cannot leave half under its name.
        elif path != lock:
            path.unlink()
        lock.unlink()
