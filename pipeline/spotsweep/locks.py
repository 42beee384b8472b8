"""Locks between processes. The system frees one when its holder dies."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def holding(path: Path, *, shared: bool = False, wait: bool = True) -> Iterator[int]:
    """Gives the descriptor, with which a child can inherit the lock. Raises BlockingIOError if it may not wait.

    An exclusive holder may delete the file. Whoever was waiting for it then locks a new one.
    """
    while True:
        with path.open("a+") as file:
            fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))
            if _is_at(path, file.fileno()):
                yield file.fileno()
                return


def _is_at(path: Path, descriptor: int) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(descriptor))
    except FileNotFoundError:
        return False


def is_held(path: Path) -> bool:
    """Whether a process has the lock to itself."""
    try:
        with path.open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
