"""Optuna's journal on a Store: one object for each append, so that a kill can neither tear it nor leave a lock."""

import json
import time
import uuid
from itertools import takewhile
from typing import Any

from optuna.storages.journal import BaseJournalBackend

from spotsweep.state import keys
from spotsweep.store import Store, get_many

SNAPSHOT_EVERY = 100
FIRST_PROBES = 4
FRESH_SECONDS = 1.0  # Optuna reads several times for each question that it is asked.


class Journal(BaseJournalBackend):
    """This backend stores each of Optuna's appends under the next numbered key, and caches all that it has read."""

    def __init__(self, store: Store) -> None:
        self._store = store
        snapshot = json.loads(store.get(keys.JOURNAL_SNAPSHOT) or '{"appends": 0, "logs": []}')
        self._appends: int = snapshot["appends"]
        self._logs: list[dict[str, Any]] = snapshot["logs"]
        self.catch_up()

    def catch_up(self) -> None:
        """Read the new appends. It asks for the next keys by name, since a listing would get slower with each one."""
        count = FIRST_PROBES
        while True:
            wanted = [keys.journal_entry(self._appends + ahead) for ahead in range(1, count + 1)]
            found = [json.loads(data) for data in takewhile(bool, get_many(self._store, wanted)) if data]
            for append in found:
                self._logs += append["logs"]
            self._appends += len(found)
            if len(found) < count:
                break
            count *= 4
        self._read_at = time.monotonic()

    def read_logs(self, log_number_from: int) -> list[dict[str, Any]]:
        self._catch_up_if_stale()
        return self._logs[log_number_from:]

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        data = json.dumps({"writer": uuid.uuid4().hex, "logs": logs}).encode()
        self._catch_up_if_stale()
        while not self._store.create(keys.journal_entry(self._appends + 1), data):
            self.catch_up()
        self._logs += json.loads(data)["logs"]
        self._appends += 1
        self._read_at = time.monotonic()
        if self._appends % SNAPSHOT_EVERY == 0:
            snapshot = {"appends": self._appends, "logs": self._logs}
            self._store.put(keys.JOURNAL_SNAPSHOT, json.dumps(snapshot).encode())

    def _catch_up_if_stale(self) -> None:
        if time.monotonic() - self._read_at > FRESH_SECONDS:
            self.catch_up()
