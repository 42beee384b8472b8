"""The lock that lets only one run at a time use a sweep folder."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import tenacity

from spotsweep.errors import BadInput, SweepError
from spotsweep.filesystem import holding, is_held
from spotsweep.state import keys
from spotsweep.state.sweep import Sweep, holds_sweep
from spotsweep.store import FolderStore
from spotsweep_flows.access.sweeps import read_pointer

LOCK_WAIT_SECONDS = 1.5  # Time for the workers of a run that has just been killed to exit.
CANCELLED_WAIT_SECONDS = 60  # Time for a cancelled run to save its results.


class Refused(BadInput):
    """This run may not use the folder. Nothing is wrong with any sweep that it holds."""


@contextmanager
def locked(folder: Path) -> Iterator[int]:
    """Create the folder if need be, hold its lock, and yield the lock's file descriptor."""
    _refuse_unrelated_folder(folder)
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        lock = _acquire(folder, stack)
        shutil.rmtree(folder / FolderStore.STAGING, ignore_errors=True)
        try:
            yield lock
        except Exception:
            check_in_place(folder)  # If the folder is gone, that is the cause of any other error.
            raise


def check_in_place(folder: Path) -> None:
    """Raise if a folder that we have locked is no longer there."""
    if not is_held(folder / keys.LOCK):
        raise SweepError(
            f"{folder} was moved or deleted while it was in use. "
            "If it was moved, resume the sweep with --out and its new name."
        ) from None


def _refuse_unrelated_folder(folder: Path) -> None:
    """Raise unless the folder is new or empty, or spotsweep has used it before."""
    store = FolderStore(folder)
    if holds_sweep(store):
        Sweep(store)  # This raises unless spotsweep wrote the sweep.json.
    elif read_pointer(store) or (folder / keys.LOCK).exists():
        return
    elif folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise Refused(f"--out: {folder} holds other files. Give a new or an empty folder.")


def _acquire(folder: Path, stack: ExitStack) -> int:
    def has_waited_enough(state: tenacity.RetryCallState) -> bool:
        limit = CANCELLED_WAIT_SECONDS if (folder / keys.CANCEL).exists() else LOCK_WAIT_SECONDS
        return (state.seconds_since_start or 0) > limit

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(BlockingIOError), stop=has_waited_enough, wait=tenacity.wait_fixed(0.1)
    )
    try:
        return retrying(lambda: stack.enter_context(holding(folder / keys.LOCK, wait=False)))
    except tenacity.RetryError:
        advice = "Follow it with `spotsweep status`, or choose another --out."
        raise Refused(f"Another run is using {folder}. {advice}") from None
