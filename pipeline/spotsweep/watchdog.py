"""Noticing, from another process, that a trial has stopped making progress."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from multiprocessing import RawArray, RawValue

_set_watched: ContextVar[Callable[[bool], None]] = ContextVar("set_watched", default=lambda _: None)


def heartbeat() -> None:
    """Tell this thread's watchdog, if it has one, that the work has moved on."""
    _set_watched.get()(True)


@contextmanager
def unwatched() -> Iterator[None]:
    """Suspend this thread's watchdog while the thread waits for another thread's work, which is itself watched."""
    _set_watched.get()(False)
    yield
    heartbeat()


class Watchdog:
    """A worker process shares this memory with its supervisor. It has a slot for each task that can run at once.

    The clock moves only when the supervisor ticks it, so a suspended laptop does not look like a stall.
    """

    def __init__(self, slots: int) -> None:
        self._clock = RawValue("d", 0)
        self._heartbeats = RawArray("d", [math.inf] * slots)
        self._is_trial = RawArray("b", slots)
        self._free_slots = list(range(slots))

    @contextmanager
    def watching(self, *, is_trial: bool) -> Iterator[None]:
        """Expect heartbeats from this thread of the worker until the block ends."""
        slot = self._free_slots.pop()

        def set_watched(is_watched: bool) -> None:
            self._heartbeats[slot] = self._clock.value if is_watched else math.inf

        self._is_trial[slot] = is_trial
        token = _set_watched.set(set_watched)
        set_watched(True)
        try:
            yield
        finally:
            _set_watched.reset(token)
            set_watched(False)
            self._free_slots.append(slot)

    def tick(self, seconds: float) -> None:
        self._clock.value += seconds

    def silence(self, *, trials_only: bool = False) -> float:
        """Return the longest time, in seconds, that any watched task has now gone without a heartbeat."""
        slots = zip(self._heartbeats[:], self._is_trial[:], strict=True)
        heartbeats = [last_beat for last_beat, is_trial in slots if is_trial or not trials_only]
        return self._clock.value - min([self._clock.value, *heartbeats])
