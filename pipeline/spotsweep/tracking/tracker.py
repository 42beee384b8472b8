"""Keeping MLflow up to date from a thread of its own, through outages."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar

from spotsweep.errors import SweepError, explain
from spotsweep.passwords import without_password
from spotsweep.sweep import Sweep
from spotsweep.tracking.server import connect, tracking_uri

if TYPE_CHECKING:
    from spotsweep.tracking.mirror import Mirror

SYNC_SECONDS = 3
PATIENCE_SECONDS = 30  # At the end, for an MLflow that is down.
CLOSING_SECONDS = 1.5
T = TypeVar("T")


class Tracker:
    def __init__(self, sweep: Sweep, say: Callable[[str], None]) -> None:
        self._sweep, self._say = sweep, say
        self._mirror: Mirror | None = None
        self._lock, self._ending = threading.Lock(), threading.Event()
        threading.Thread(target=self._follow, daemon=True).start()

    def _follow(self) -> None:
        is_down = False
        while not self._ending.is_set():
            try:
                self._synced(lambda _: None)
                is_down = False
            except Exception as error:
                if not is_down:
                    self._say(f"MLflow is behind, and will be brought up to date: {_brief(error)}")
                is_down = True
            self._ending.wait(SYNC_SECONDS)

    def _synced(self, then: Callable[["Mirror"], T]) -> T:
        with self._lock:
            try:
                if self._mirror is None:
                    client = connect()
                    import spotsweep.tracking.outcome  # noqa: F401  Now, rather than while the user waits at the end.
                    from spotsweep.tracking.mirror import Mirror

                    self._mirror = Mirror(client, self._sweep)
                self._mirror.sync(self._sweep.trials())
                return then(self._mirror)
            except Exception:
                self._mirror = None
                raise

    def finish(self, action: Callable[["Mirror"], T], status: str) -> T:
        """Bring MLflow up to date, do one more thing there, and end the sweep's run."""
        self._ending.set()

        def last(mirror: "Mirror") -> Any:
            outcome = action(mirror)
            mirror.close(status)
            self._mirror = None
            return outcome

        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            try:
                return self._synced(last)
            except Exception as error:
                if isinstance(error, SweepError) or time.monotonic() > deadline:
                    raise SweepError(
                        f"The results are saved, but MLflow at {without_password(tracking_uri())} lacks them: "
                        f"{_brief(error)}\nRun the same command again to send them."
                    ) from None
                time.sleep(SYNC_SECONDS)

    def abandon(self, status: str) -> None:
        """End the runs if that is quick. Otherwise the next run of this sweep does."""
        self._ending.set()

        def close() -> None:
            with self._lock, suppress(Exception):
                if self._mirror:
                    self._mirror.close(status)

        (closing := threading.Thread(target=close, daemon=True)).start()
        closing.join(CLOSING_SECONDS if self._mirror else 0)


def _brief(error: Exception) -> str:
    return explain(error).partition("\n")[0][:300]
