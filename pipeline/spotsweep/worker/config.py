"""What a machine is told when it starts."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from spotsweep.store import Store


@dataclass(frozen=True, kw_only=True)
class WorkerConfig:
    open_store: Callable[[], Store]  # Each process makes its own connections.
    machine: str
    data: Path  # The prepared arrays.
    disk: Path  # For checkpoints.
    scratch: Path  # For what the machine's workers share, and nobody needs afterwards.
    grace_seconds: float  # How long workers get to save their place once they are told to stop.
    wrap_up_at: float = math.inf  # When trials pause, and the best one so far is tested.
    needs_gpu: bool = False
    machines: int = 1  # How many like it share the sweep.
    storage_url: str | None = None  # `search.storage`, with its password.

    def is_wrapping_up(self) -> bool:
        return time.time() >= self.wrap_up_at


def every(seconds: float, ask: Callable[[], bool]) -> Callable[[], bool]:
    """A question that is too slow for every step: it is asked this often, until the answer is yes."""
    asked_at, answer = time.monotonic(), False

    def latest() -> bool:
        nonlocal asked_at, answer
        if not answer and time.monotonic() >= asked_at + seconds:
            asked_at, answer = time.monotonic(), ask()
        return answer

    return latest
