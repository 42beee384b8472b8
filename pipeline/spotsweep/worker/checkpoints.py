"""When checkpoints are written, where, and which one training resumes from."""

import time
from collections.abc import Callable
from typing import Any

from spotsweep.state import keys
from spotsweep.store import Store
from spotsweep.training.checkpoint import unpack

# With time for a step, a validation and the write itself, these keep the lost work under 60 s and 5 minutes.
DISK_SECONDS = 45
REMOTE_SECONDS = 200
EPOCH_SECONDS = 2  # Shorter epochs are not each worth a checkpoint.
COST_SHARE = 0.02  # The share of the time that checkpoints at the ends of epochs may take.
KEEP_LAST = 2


class Checkpoints:
    """Saves one trainer's state often to the machine's disk, and less often to the sweep folder if that is remote."""

    def __init__(self, name: str, disk: Store, folder: Store, clock: Callable[[], float] = time.monotonic) -> None:
        self._name = name
        self._prefix = keys.checkpoints(name)
        self._clock = clock
        self._stores = [disk] if disk.url == folder.url else [disk, folder]
        self._saved_at = self._uploaded_at = clock()
        self._cost = 0.0

    def load(self) -> Any | None:
        """Return the newest state that is whole, if there is one, and delete any damaged ones that are newer."""
        found: list[tuple[str, Store]] = []
        for store in self._stores:
            found += [(key, store) for key in store.list(self._prefix)]
        for key, store in sorted(found, key=lambda pair: pair[0], reverse=True):
            state = unpack(store.get(key) or b"")
            if state is not None:
                return state
            print(f"{key} is damaged; going back to the checkpoint before it.", flush=True)
            store.delete(key)
        return None

    def due(self, *, at_epoch_end: bool = False) -> bool:
        interval = max(EPOCH_SECONDS, self._cost / COST_SHARE) if at_epoch_end else DISK_SECONDS
        return self._clock() - self._saved_at >= min(interval, DISK_SECONDS)

    def save(self, position: int, pack_state: Callable[[], bytes], *, everywhere: bool) -> None:
        """Write a checkpoint to the disk, and to the sweep folder too if `everywhere` or if an upload is due."""
        began = self._clock()
        data = pack_state()
        uploads = everywhere or began - self._uploaded_at >= REMOTE_SECONDS
        if uploads:
            self._uploaded_at = began
        stores = self._stores if uploads else self._stores[:1]
        for store in stores:
            store.put(keys.checkpoint(self._name, position), data)
            for key in list(store.list(self._prefix))[:-KEEP_LAST]:
                store.delete(key)
        self._saved_at = self._clock()
        self._cost = self._clock() - began

    def clear(self) -> None:
        for store in self._stores:
            for key in store.list(self._prefix):
                store.delete(key)
