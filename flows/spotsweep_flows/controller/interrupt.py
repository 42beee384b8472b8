"""Interrupting a long step of a run, such as decoding or pushing the image, when the sweep is cancelled."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

POLL_SECONDS = 3


class Cancelled(BaseException):
    """The sweep was cancelled. Like KeyboardInterrupt, this passes through the error handling of what it interrupts."""


@contextmanager
def interruptible(is_cancelled: Callable[[], bool]) -> Iterator[None]:
    """Raise Cancelled inside the block once `is_cancelled` is true.

    Only the main thread takes signals, so in any other thread the block runs to its end.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    cancel_seen = threading.Event()
    ended = threading.Event()

    def watch(thread: int) -> None:
        while not ended.wait(POLL_SECONDS):
            with suppress(Exception):  # The block's own work reports what is wrong with the store.
                if is_cancelled():
                    cancel_seen.set()
                    signal.pthread_kill(thread, signal.SIGURG)  # If it comes late, SIGURG is ignored by default.

    def interrupt(*_: object) -> None:
        if cancel_seen.is_set() and not ended.is_set():
            ended.set()
            raise Cancelled

    previous = signal.signal(signal.SIGURG, interrupt)
    try:
        threading.Thread(target=watch, args=[threading.get_ident()], daemon=True).start()
        yield
    finally:
        ended.set()
        signal.signal(signal.SIGURG, previous)
