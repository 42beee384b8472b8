"""When checkpoints are written, where, and which one a run resumes from."""

import time
from collections.abc import Callable
from typing import Any

from spotsweep.state import keys
from spotsweep.store import Store
from spotsweep.training.checkpoint import unpack

# With time for a step, a validation and the write itself, these keep the losses under 60 s and 5 minutes.
DISK_SECONDS = 45
REMOTE_SECONDS = 200
EPOCH_SECONDS = 2  # Shorter epochs are not each worth a checkpoint.
COST_SHARE = 0.02
KEPT = 2


class Checkpoints:
    """Those of one run: often to the machine's disk, and less often to the sweep folder if that is elsewhere."""

    def __init__(self, name: str, disk: Store, folder: Store, clock: Callable[[], float] = time.monotonic) -> None:
        self._name = name
        self._prefix = keys.checkpoints(name)
        self._clock = clock
        self._stores = [disk] if disk.url == folder.url else [disk, folder]
        self._saved_at = self._uploaded_at = clock()
        self._cost = 0.0

    def load(self) -> Any | None:
        """The newest state that is whole."""
        found = [(key, store) for store in self._stores for key in store.list(self._prefix)]
        for key, store in sorted(found, key=lambda pair: pair[0], reverse=True):
            if (state := unpack(store.get(key) or b"")) is not None:
                return state
            print(f"{key} is damaged; going back to the checkpoint before it.", flush=True)
            store.delete(key)
        return None

    def due(self, *, at_epoch_end: bool = False) -> bool:
        interval = max(EPOCH_SECONDS, self._cost / COST_SHARE) if at_epoch_end else DISK_SECONDS
        return self._clock() - self._saved_at >= min(interval, DISK_SECONDS)

    def save(self, position: int, pack_state: Callable[[], bytes], *, everywhere: bool) -> None:
        began = self._clock()
        data = pack_state()
        if everywhere := everywhere or began - self._uploaded_at >= REMOTE_SECONDS:
            self._uploaded_at = began
        for store in self._stores if everywhere else self._stores[:1]:
            store.put(keys.checkpoint(self._name, position), data)
            for key in list(store.list(self._prefix))[:-KEPT]:
                store.delete(key)
        self._saved_at, self._cost = self._clock(), self._clock() - began

    def clear(self) -> None:
        for store in self._stores:
            for key in store.list(self._prefix):
                store.delete(key)
