"""How a run shows itself to the other commands on this computer, from before it has a folder."""

import json
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

from spotsweep.hashing import digest
from spotsweep.home import home
from spotsweep.locks import holding, is_held
from spotsweep.store import FolderStore, Store, read_many
from spotsweep_flows.places import LOCK, Place, read_pointer

CONTROLLERS = "controllers"  # In a sweep folder in S3: the local folders that it has been run from.
STARTING = "starting.lock"
START_SECONDS = 2  # For a command to get as far as `starting`.


def starting() -> AbstractContextManager[int]:
    """A run holds this until its folder can be found."""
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


def announce(store: Store, folder: FolderStore) -> None:
    """Say in S3 which local folder's lock shows whether this run is alive."""
    record = {"format": 1, "url": store.url, "folder": folder.url}
    store.put(f"{CONTROLLERS}/{digest(folder.url)}.json", json.dumps(record).encode())


def has_had_a_run(store: Store) -> bool:
    return store.get(LOCK) is not None or bool(store.list(CONTROLLERS))


def is_attended(place: Place) -> bool:
    """Whether a run on this computer has the sweep, be it given by its folder or by its address."""
    if place.folder and is_held(place.folder.root / LOCK):
        return True
    records = map(json.loads, read_many(place.store, place.store.list(CONTROLLERS)))
    return any(_is_running_in(Path(record["folder"]), record["url"]) for record in records)


def _is_running_in(folder: Path, url: str) -> bool:
    pointer = read_pointer(FolderStore(folder)) if is_held(folder / LOCK) else None
    return pointer is not None and pointer.url == url
