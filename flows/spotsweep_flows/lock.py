"""One run at a time in a folder."""

import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from spotsweep.errors import BadInput, SweepError
from spotsweep.locks import holding, is_held
from spotsweep.store import FolderStore
from spotsweep.sweep import Sweep
from spotsweep_flows.cancelling import MARKER
from spotsweep_flows.places import LOCK, read_pointer

LOCK_WAIT_SECONDS = 1.5  # For the workers of a run that was killed a moment ago.
CANCELLED_WAIT_SECONDS = 60  # For a run that was cancelled to save its results.


class Refused(BadInput):
    """The folder is not this run's to use. Nothing is wrong with any sweep that it holds."""


@contextmanager
def locked(folder: Path) -> Iterator[int]:
    _refuse_a_stranger(folder)
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        lock = _wait_for(folder, stack)
        shutil.rmtree(folder / FolderStore.STAGING, ignore_errors=True)
        try:
            yield lock
        except Exception:
            check_in_place(folder)  # If it has gone, that is the cause of any other error.
            raise


def check_in_place(folder: Path) -> None:
    """Raise if a folder that we have locked is no longer there."""
    if not is_held(folder / LOCK):
        raise SweepError(
            f"{folder} was moved or deleted while it was in use. "
            "If it was moved, resume the sweep with --out and its new name."
        ) from None


def _refuse_a_stranger(folder: Path) -> None:
    store = FolderStore(folder)
    if store.get("sweep.json") is not None:
        Sweep(store)  # It raises unless the file is ours.
    elif read_pointer(store) or (folder / LOCK).exists():
        return
    elif folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise Refused(f"--out: {folder} holds other files. Give a new or an empty folder.")


def _wait_for(folder: Path, stack: ExitStack) -> int:
    began = time.monotonic()
    while True:
        try:
            return stack.enter_context(holding(folder / LOCK, wait=False))
        except BlockingIOError:
            if time.monotonic() > began + (CANCELLED_WAIT_SECONDS if (folder / MARKER).exists() else LOCK_WAIT_SECONDS):
                advice = "Follow it with `spotsweep status`, or choose another --out."
                raise Refused(f"Another run is using {folder}. {advice}") from None
            time.sleep(0.1)
