"""Folders of the cache that are made once, and that make way for newer ones when no process uses them."""

import fcntl
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

from spotsweep.locks import holding


def borrow(folder: Path) -> bool:
    """Whether the folder exists. If so, it stays for as long as this process lives."""
    _hold_for_good(folder.with_suffix(".lock"))
    with suppress(FileNotFoundError):
        os.utime(folder)
    return folder.exists()


def stock(folder: Path, fill: Callable[[Path], None], *, keep: int) -> Path:
    """Borrow the folder, having made it if need be. Of those beside it, the `keep` that were used last stay."""
    shelf, staging = folder.parent, folder.with_name("staging")
    with holding(shelf / "lock"):  # A second run waits, and then finds the work done.
        if borrow(folder):
            return folder
        shutil.rmtree(staging, ignore_errors=True)
        for old in sorted(filter(Path.is_dir, shelf.iterdir()), key=os.path.getmtime, reverse=True)[keep:]:
            with suppress(BlockingIOError), holding(old.with_suffix(".lock"), wait=False):
                shutil.rmtree(old.rename(staging))  # So that a kill cannot leave half of it under its name.
        staging.mkdir()
        try:
            fill(staging)
            staging.rename(folder)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
    return folder


@cache
def _hold_for_good(lock: Path) -> None:
    fcntl.flock(os.open(lock, os.O_RDWR | os.O_CREAT, 0o666), fcntl.LOCK_SH)
