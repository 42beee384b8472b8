"""Several trials on one GPU at once. Each runs in a lane: a thread with a stream of its own.

Lanes take turns at torch, so its global state needs no other guard. A lane gives its turn away while it waits, and
the work that it has queued then runs beside that of the others. Outside a lane, the functions here do nothing.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from queue import SimpleQueue

from spotsweep.errors import DeviceFault
from spotsweep.training.streams import Event, Stream
from spotsweep.watchdog import unwatched

STEPS_PER_TURN = 32
SECONDS_PER_TURN = 0.02  # On the host.
QUEUED_SECONDS = 0.1  # On the device. A checkpoint must wait for all that is queued, so slow steps get short turns.

_current: ContextVar["Lane | None"] = ContextVar("lane", default=None)


class FairLock:
    """Threads get this lock in the order in which they asked. A plain lock would let a busy lane starve the others."""

    def __init__(self) -> None:
        self._queue: deque[int] = deque()
        self._changed = threading.Condition()

    def acquire(self) -> None:
        with self._changed:
            self._queue.append(threading.get_ident())
            self._changed.wait_for(lambda: self._queue[0] == threading.get_ident())

    def release(self) -> None:
        with self._changed:
            self._queue.popleft()
            self._changed.notify_all()


class Lane:
    """One thread's stream and its turns at torch, whose length adapts to how long the device takes over them."""

    def __init__(self, stream: Stream, turns: FairLock) -> None:
        self.stream = stream
        self._turns = turns
        self._last_turn_event = stream.record()
        self._steps_per_turn = 1
        self._steps_left = 0
        self._turn_ends_at = 0.0

    def begin_turn(self) -> None:
        with unwatched():
            self._turns.acquire()
        self.stream.begin_turn()
        self._steps_left = self._steps_per_turn
        self._turn_ends_at = time.monotonic() + SECONDS_PER_TURN

    def end_turn(self) -> None:
        self._turns.release()

    def count_step(self) -> None:
        """At the end of a turn, wait only for the turn before it, so that the stream never runs dry."""
        self._steps_left -= 1
        if self._steps_left <= 0 or time.monotonic() > self._turn_ends_at:
            earlier = self._last_turn_event
            self._last_turn_event = self.stream.record()
            if self.wait_for(earlier) > QUEUED_SECONDS:
                self._steps_per_turn = max(1, self._steps_per_turn // 2)
            else:
                self._steps_per_turn = min(STEPS_PER_TURN, 2 * self._steps_per_turn)

    def wait_for(self, event: Event) -> float:
        """Let the other lanes run until the device reaches the event, and return the seconds that this took."""
        self.end_turn()
        began = time.monotonic()
        try:
            event.synchronize()
            return time.monotonic() - began
        finally:
            self.begin_turn()


def run_in_lanes(work: Callable[[], None], count: int, open_stream: Callable[[], Stream]) -> None:
    """Call `work` in each of `count` lanes. The first error is raised at once, and should end the process."""
    turns = FairLock()
    errors: SimpleQueue[BaseException | None] = SimpleQueue()

    def run_lane() -> None:
        try:
            turns.acquire()
            lane = Lane(open_stream(), turns)
            turns.release()
            _current.set(lane)
            work()
            with turn():
                lane.stream.close()
        except BaseException as error:
            errors.put(error)
        else:
            errors.put(None)

    threads = [threading.Thread(target=run_lane, daemon=True) for _ in range(count)]
    for thread in threads:
        thread.start()
    for _ in threads:
        if error := errors.get():
            raise error
    for thread in threads:
        thread.join()


def current_stream() -> Stream | None:
    lane = _current.get()
    return lane.stream if lane else None


@contextmanager
def turn() -> Iterator[None]:
    """Hold the turn, as all code must that touches the GPU or a random generator.

    After a DeviceFault the lane keeps the turn for good, so that no other trial runs, and fails, on a broken device.
    """
    lane = _current.get()
    if lane is None:
        yield
        return
    lane.begin_turn()
    try:
        yield
    except BaseException as error:
        if not isinstance(error, DeviceFault):
            lane.end_turn()
        raise
    lane.end_turn()


def count_step() -> None:
    """Call this after each training step. It lets the other lanes run when this one has had its turn."""
    if lane := _current.get():
        lane.count_step()


def wait_for_device() -> None:
    """Call this before reading from the device, which would otherwise wait without letting the other lanes run."""
    if lane := _current.get():
        lane.wait_for(lane.stream.record())
