"""How the other commands on this computer detect a run, even before it has a folder."""

import json
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

from spotsweep.filesystem import holding, home, is_held
from spotsweep.hashing import digest
from spotsweep.state import keys
from spotsweep.store import FolderStore, Store, read_many
from spotsweep_flows.access.sweeps import read_pointer

STARTING = "starting.lock"
START_SECONDS = 2  # Time for a command that has just been launched to call `starting`.


def starting() -> AbstractContextManager[int]:
    """A run holds this shared lock until other commands can find its folder."""
    return holding(home() / STARTING, shared=True)


def wait_for_start(is_found: Callable[[], bool]) -> None:
    """Wait for as long as a run that is starting might yet make `is_found` true."""
    deadline = time.monotonic() + START_SECONDS
    while not is_found() and (time.monotonic() < deadline or _is_any_starting()):
        time.sleep(0.1)


def _is_any_starting() -> bool:
    try:
        with holding(home() / STARTING, wait=False):
            return False
    except BlockingIOError:
        return True


def register_controller(store: Store, folder: FolderStore) -> None:
    """Record in S3 which local folder's lock shows whether this run is alive."""
    record = {"format": 1, "url": store.url, "folder": folder.url}
    store.put(keys.controller(digest(folder.url)), json.dumps(record).encode())


def has_had_a_run(store: Store) -> bool:
    return store.get(keys.LOCK) is not None or bool(store.list(keys.CONTROLLERS))


def has_local_controller(store: Store, folder: FolderStore | None) -> bool:
    """Whether a run on this computer controls the sweep, which may be given by its folder or by its address."""
    if folder and is_held(folder.root / keys.LOCK):
        return True
    records = map(json.loads, read_many(store, store.list(keys.CONTROLLERS)))
    return any(_is_running_in(Path(record["folder"]), record["url"]) for record in records)


def _is_running_in(folder: Path, url: str) -> bool:
    if not is_held(folder / keys.LOCK):
        return False
    pointer = read_pointer(FolderStore(folder))
    return pointer is not None and pointer.url == url
