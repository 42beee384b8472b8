"""One run at a time in a folder."""

import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from spotsweep.errors import BadInput
from spotsweep.locks import holding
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
    with ExitStack() as stack:
        lock = _wait_for(folder, stack)
        shutil.rmtree(folder / FolderStore.STAGING, ignore_errors=True)
        yield lock


def _wait_for(folder: Path, stack: ExitStack) -> int:
    deadline = time.monotonic() + LOCK_WAIT_SECONDS
    while time.monotonic() < deadline:
        try:
            return stack.enter_context(holding(folder / LOCK, wait=False))
        except BlockingIOError:
            time.sleep(0.1)
    raise BadInput(f"Another run is using {folder}. Follow it with `spotsweep status`, or choose another --out.")
