"""Asking a sweep to stop, and telling a request that is meant for this run from one that ended an earlier run."""

import json
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from spotsweep.store import Store

MARKER = "cancel"  # Every controller and worker stops while it exists.
RECORD = "cancelled.json"  # The latest request. It is never deleted, so no run can delete one that it has not read.
POLL_SECONDS = 3


class Cancelled(BaseException):
    """Like KeyboardInterrupt, it passes through the error handling of whatever it interrupts."""


def request_cancel(store: Store) -> None:
    request = json.dumps({"format": 1, "at": time.time()}).encode()
    store.put(RECORD, request)
    store.put(MARKER, request)


class CancelWatch:
    """Watches the sweep folder, and the local folder that may take a request before the sweep has an address."""

    def __init__(self, store: Store, local: Store, started: float) -> None:
        self._store = store
        self._stores = [store] if local.url == store.url else [store, local]
        # Only the requests that are here already need a clock, which may be another computer's.
        markers = self._read(MARKER)
        records = self._read(RECORD)
        recent = {record for record in records if started <= json.loads(record)["at"] <= time.time()}
        self._earlier = (markers | records) - recent

    def _read(self, key: str) -> set[bytes]:
        return {data for store in self._stores if (data := store.get(key)) is not None}

    def is_cancelled(self) -> bool:
        """Whether a request has come since the run started."""
        return bool((self._read(MARKER) | self._read(RECORD)) - self._earlier)

    def settle(self) -> None:
        """Leave the marker in the sweep folder if this run is cancelled, and only then."""
        if not self.is_cancelled():
            for store in self._stores:
                store.delete(MARKER)
        if self.is_cancelled():
            request_cancel(self._store)


@contextmanager
def interruptible(is_cancelled: Callable[[], bool]) -> Iterator[None]:
    """Raise Cancelled inside a long block. Only the main thread takes signals, so in another it runs to its end."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    seen = threading.Event()
    ended = threading.Event()

    def watch(thread: int) -> None:
        while not ended.wait(POLL_SECONDS):
            with suppress(Exception):  # The block's own work reports what is wrong with the store.
                if is_cancelled():
                    seen.set()
                    signal.pthread_kill(thread, signal.SIGURG)  # A process ignores this one if it comes late.

    def interrupt(*_: object) -> None:
        if seen.is_set() and not ended.is_set():
            ended.set()
            raise Cancelled

    previous = signal.signal(signal.SIGURG, interrupt)
    try:
        threading.Thread(target=watch, args=[threading.get_ident()], daemon=True).start()
        yield
    finally:
        ended.set()
        signal.signal(signal.SIGURG, previous)
