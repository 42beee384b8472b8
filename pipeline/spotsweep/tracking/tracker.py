"""Keeping MLflow up to date from a thread of its own, through outages."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from spotsweep.errors import SweepError, first_line
from spotsweep.formatting import without_password
from spotsweep.state.result import MlflowLinks, SweepResult
from spotsweep.state.sweep import Sweep
from spotsweep.tracking.server import connect, tracking_uri

if TYPE_CHECKING:
    from spotsweep.tracking.mirror import Mirror

SYNC_SECONDS = 3
PATIENCE_SECONDS = 30  # At the end, for an MLflow that is down.
CLOSING_SECONDS = 1.5
REFUSALS = ("INVALID_PARAMETER_VALUE", "UNAUTHENTICATED", "PERMISSION_DENIED")  # Which waiting does not cure.


class Tracker:
    def __init__(self, sweep: Sweep, say: Callable[[str], None]) -> None:
        self._sweep, self._say = sweep, say
        self._mirror: Mirror | None = None
        self._is_stale = True  # After an error, nobody knows what MLflow has.
        self._ending, self._follower = threading.Event(), threading.Thread(target=self._follow, daemon=True)
        self._follower.start()

    def _follow(self) -> None:
        is_down = False
        while not self._ending.is_set():
            try:
                self._synced()
                is_down = False
            except Exception as error:
                if not is_down:
                    self._say(f"MLflow is behind, and the sweep goes on without it: {first_line(error)}")
                is_down = self._is_stale = True
            self._ending.wait(SYNC_SECONDS)

    def _synced(self) -> "Mirror":
        if self._is_stale or not self._mirror:
            client = connect()  # It sets MLflow up, so it comes before the imports. They take seconds.
            from spotsweep.tracking.mirror import Mirror
            from spotsweep.tracking.outcome import publish

            self._mirror, self._publish, self._is_stale = Mirror(client, self._sweep), publish, False
        self._mirror.sync(self._sweep.trials())
        return self._mirror

    def finish(self, result: SweepResult, files: dict[str, bytes]) -> MlflowLinks:
        """Bring MLflow up to date, publish the outcome, and end the sweep's run. Returns the `mlflow` of the result."""
        self._ending.set()
        deadline = time.monotonic() + PATIENCE_SECONDS
        self._follower.join(PATIENCE_SECONDS / 3)
        if self._follower.is_alive():
            self._say("The results are saved. Waiting for MLflow.")
            self._follower.join()
        while True:
            was_stale = self._is_stale
            try:
                mirror = self._synced()
                links = self._publish(mirror, self._sweep, result, files)
                mirror.close(result.status)
                self._mirror = None
                return links
            except Exception as error:
                self._is_stale = True
                # A new mirror cures some refusals, such as that of a run which the user has deleted.
                if (was_stale and _is_refusal(error)) or time.monotonic() > deadline:
                    raise SweepError(
                        f"The results are saved, but MLflow at {without_password(tracking_uri())} lacks them: "
                        f"{first_line(error)}\nOnce that is mended, run the same command again to send them."
                    ) from None
                time.sleep(SYNC_SECONDS)

    def abandon(self, status: str) -> None:
        """End the runs if that is quick. Otherwise the next run of this sweep does."""
        self._ending.set()

        def close() -> None:
            self._follower.join()
            with suppress(Exception):
                if self._mirror:
                    self._mirror.close(status)

        (closing := threading.Thread(target=close, daemon=True)).start()
        closing.join(CLOSING_SECONDS if self._mirror else 0)


def _is_refusal(error: Exception) -> bool:
    return isinstance(error, SweepError) or getattr(error, "error_code", None) in REFUSALS
