"""Asking a sweep to stop, and telling a request that is meant for this run from one that ended an earlier run."""

import json
import time

from spotsweep.state import keys
from spotsweep.store import Store


def request_cancel(store: Store) -> None:
    """Write both keys. A resuming run deletes the marker, but the record survives even if it races with that run."""
    request = json.dumps({"format": 1, "at": time.time()}).encode()
    store.put(keys.LAST_CANCEL, request)
    store.put(keys.CANCEL, request)


def is_cancelled(store: Store) -> bool:
    return store.get(keys.CANCEL) is not None


class CancelWatch:
    """A watch notices the cancel requests that are meant for the current run.

    It reads the sweep folder, and also the local folder, which may take a request before the sweep has an address.
    """

    def __init__(self, store: Store, local: Store, started: float) -> None:
        self._store = store
        self._stores = [store] if local.url == store.url else [store, local]
        # Requests that are here already are judged by their time. Later ones count by being new, since clocks differ.
        markers = self._read(keys.CANCEL)
        records = self._read(keys.LAST_CANCEL)
        recent = {record for record in records if started <= json.loads(record)["at"] <= time.time()}
        self._earlier = (markers | records) - recent

    def is_cancelled(self) -> bool:
        """Return whether a request has come since the run started."""
        requests = self._read(keys.CANCEL) | self._read(keys.LAST_CANCEL)
        return bool(requests - self._earlier)

    def sync_marker(self) -> None:
        """Leave the marker in the sweep folder if this run is cancelled, and only then."""
        if not self.is_cancelled():
            for store in self._stores:
                store.delete(keys.CANCEL)
        if self.is_cancelled():  # Ask again, since a request may have come during the deletion.
            request_cancel(self._store)

    def _read(self, key: str) -> set[bytes]:
        return {data for store in self._stores if (data := store.get(key)) is not None}
