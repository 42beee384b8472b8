"""Keeping MLflow up to date from a thread of its own, through outages."""

import importlib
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
RETRY_SECONDS = 30  # How long a sweep that has ended goes on retrying while MLflow is down.
CLOSING_SECONDS = 1.5  # How long an abandoned sweep waits for its runs to be ended.
REFUSALS = ("INVALID_PARAMETER_VALUE", "UNAUTHENTICATED", "PERMISSION_DENIED")  # Waiting does not cure these errors.


class Tracker:
    """A tracker mirrors a sweep to MLflow in the background, from its construction until `finish` or `abandon`."""

    def __init__(self, sweep: Sweep, say: Callable[[str], None]) -> None:
        self._sweep = sweep
        self._say = say
        self._mirror: Mirror | None = None
        self._is_stale = True  # After an error, the mirror no longer knows what MLflow has.
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._sync_until_stopped, daemon=True)
        self._thread.start()

    def finish(self, result: SweepResult, files: dict[str, bytes]) -> MlflowLinks:
        """Bring MLflow up to date, publish the outcome, end the sweep's run, and return the links for result.json."""
        self._stopping.set()
        deadline = time.monotonic() + RETRY_SECONDS
        self._wait_for_thread()
        while True:
            was_stale = self._is_stale
            try:
                return self._publish(result, files)
            except Exception as error:
                self._is_stale = True
                # A new mirror cures some refusals, such as that of a run which the user has deleted.
                is_permanent = was_stale and _is_refusal(error)
                if is_permanent or time.monotonic() > deadline:
                    raise SweepError(
                        f"The results are saved, but MLflow at {without_password(tracking_uri())} lacks them: "
                        f"{first_line(error)}\nOnce that is fixed, run the same command again to send them."
                    ) from None
                time.sleep(SYNC_SECONDS)

    def abandon(self, status: str) -> None:
        """End the sweep's MLflow runs if that is quick. Otherwise they are ended when the sweep is next run."""
        self._stopping.set()

        def close() -> None:
            self._thread.join()
            with suppress(Exception):
                if self._mirror:
                    self._mirror.close(status)

        closing = threading.Thread(target=close, daemon=True)
        closing.start()
        closing.join(CLOSING_SECONDS if self._mirror else 0)

    def _sync_until_stopped(self) -> None:
        is_down = False
        while not self._stopping.is_set():
            try:
                self._sync()
                is_down = False
            except Exception as error:
                if not is_down:
                    self._say(f"MLflow is behind, and the sweep goes on without it: {first_line(error)}")
                is_down = True
                self._is_stale = True
            self._stopping.wait(SYNC_SECONDS)

    def _sync(self) -> "Mirror":
        """Send the trials to MLflow, through a new mirror if there is no usable one, and return the mirror."""
        if self._is_stale or not self._mirror:
            client = connect()  # It sets MLflow's environment, so it comes before the imports.
            from spotsweep.tracking.mirror import Mirror

            # These imports take seconds, so the one that `_publish` needs is also made while the sweep trains.
            importlib.import_module("spotsweep.tracking.outcome")
            self._mirror = Mirror(client, self._sweep)
            self._is_stale = False
        self._mirror.sync(self._sweep.trials())
        return self._mirror

    def _wait_for_thread(self) -> None:
        self._thread.join(RETRY_SECONDS / 3)
        if self._thread.is_alive():
            self._say("The results are saved. Waiting for MLflow.")
            self._thread.join()

    def _publish(self, result: SweepResult, files: dict[str, bytes]) -> MlflowLinks:
        mirror = self._sync()
        from spotsweep.tracking.outcome import publish

        links = publish(mirror, self._sweep, result, files)
        mirror.close(result.status)
        self._mirror = None
        return links


def _is_refusal(error: Exception) -> bool:
    return isinstance(error, SweepError) or getattr(error, "error_code", None) in REFUSALS
