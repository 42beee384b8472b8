"""One run at a time in a folder."""

import fcntl
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from spotsweep.errors import BadInput
from spotsweep.store import FolderStore
from spotsweep_flows.places import POINTER

LOCK = ".lock"
LOCK_WAIT_SECONDS = 1.5  # For the workers of a run that was killed a moment ago.


@contextmanager
def locked(folder: Path) -> Iterator[int]:
    is_ours = any((folder / name).exists() for name in (LOCK, POINTER, "sweep.json"))
    if folder.exists() and not is_ours and (not folder.is_dir() or any(folder.iterdir())):
        raise BadInput(f"--out: {folder} holds other files. Give a new or an empty folder.")
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / LOCK).open("w") as lock:
        deadline = time.monotonic() + LOCK_WAIT_SECONDS
        while not _try_lock(lock.fileno()):
            if time.monotonic() > deadline:
                raise BadInput(
                    f"Another run is using {folder}. Follow it with `spotsweep status`, or choose another --out."
                )
            time.sleep(0.1)
        shutil.rmtree(folder / FolderStore.STAGING, ignore_errors=True)
        yield lock.fileno()


def is_busy(folder: Path) -> bool:
    if not (folder / LOCK).exists():
        return False
    with (folder / LOCK).open() as lock:
        return not _try_lock(lock.fileno(), fcntl.LOCK_SH)


def _try_lock(descriptor: int, mode: int = fcntl.LOCK_EX) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
