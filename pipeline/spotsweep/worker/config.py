"""What a machine is told when it starts."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from spotsweep.store import Store


@dataclass(frozen=True, kw_only=True)
class WorkerConfig:
    """The settings that all the worker processes of one machine share."""

    open_store: Callable[[], Store]  # Each process makes its own connections.
    machine: str
    data: Path  # The prepared arrays.
    disk: Path  # For checkpoints.
    scratch: Path  # For what the machine's workers share, and nobody needs afterwards.
    feature_store: Path | None = None  # For pretrained features, on a machine that outlives the sweep.
    grace_seconds: float  # How long workers get to save a checkpoint once they are told to stop.
    wrap_up_at: float = math.inf  # When trials pause, and the best one so far is tested.
    needs_gpu: bool = False
    machine_count: int = 1  # How many machines like this one share the sweep.
    storage_url: str | None = None  # `search.storage`, with its password.

    def is_wrapping_up(self) -> bool:
        """Whether the time for trials is over, so that only the best one so far is left to test."""
        return time.time() >= self.wrap_up_at


def throttled(seconds: float, ask: Callable[[], bool]) -> Callable[[], bool]:
    """Throttle a check that is too slow for every step: `ask` is called once in `seconds`, until it returns True."""
    asked_at = time.monotonic()
    answer = False

    def latest() -> bool:
        nonlocal asked_at, answer
        if not answer and time.monotonic() >= asked_at + seconds:
            now = time.monotonic()
            answer = ask()
            asked_at = now
        return answer

    return latest
