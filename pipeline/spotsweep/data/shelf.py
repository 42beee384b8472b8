"""Folders of the cache that are made once, and that make way for newer ones when no process uses them."""

import os
import shutil
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from spotsweep.locks import holding

_loans: dict[Path, ExitStack] = {}  # By shelf.


def borrow(folder: Path) -> bool:
    """Whether the folder exists. If so, it stays until this process ends, or borrows another from beside it."""
    loan = _loans.setdefault(folder.parent, ExitStack())
    with loan.pop_all():
        loan.enter_context(holding(folder.with_suffix(".lock"), shared=True))
    with suppress(FileNotFoundError):
        os.utime(folder)
    return folder.exists()


def stock(folder: Path, fill: Callable[[Path], None], *, room: int) -> Path:
    """Borrow the folder, having made it if need be. Its shelf has `room` for so many, besides those on loan."""
    with holding(folder.with_name("lock")):  # A second run waits, and then finds the work done.
        if not borrow(folder):
            _evict(folder.parent, keep=room - 1)
            (staging := folder.with_name("staging")).mkdir()
            try:
                fill(staging)
                staging.rename(folder)
            finally:
                shutil.rmtree(staging, ignore_errors=True)
    return folder


def _evict(shelf: Path, keep: int) -> None:
    for left_by_a_kill in ("staging", "trash"):
        shutil.rmtree(shelf / left_by_a_kill, ignore_errors=True)
    latest_first = sorted(filter(Path.is_dir, shelf.iterdir()), key=os.path.getmtime, reverse=True)
    for old in latest_first[keep:]:
        with suppress(BlockingIOError), holding(old.with_suffix(".lock"), wait=False):
            shutil.rmtree(old.rename(shelf / "trash"))  # So that a kill cannot leave half of it under its name.
