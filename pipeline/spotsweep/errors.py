"""Errors that the user reads as one message, without a traceback."""

import errno
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

from spotsweep.formatting import without_password

DISK_FULL = (errno.ENOSPC, errno.EDQUOT)


class SweepError(Exception):
    """The sweep cannot go on. The message gives the cause."""

    exit_code = 1

    def __init__(self, message: str, exit_code: int | None = None) -> None:
        super().__init__(message)
        self.exit_code = exit_code or self.exit_code


class BadInput(SweepError):
    """The sweep file, the data or the command is wrong. The message gives the fix."""

    exit_code = 2


class MachineFault(SweepError):
    """The store, the disk or the machine has failed. No trial is to blame, and the sweep can be resumed."""


class DeviceFault(Exception):
    """A CUDA error or a lack of memory. The process cannot go on, and any of its trials may be the cause."""


class OutOfMemory(DeviceFault):
    def __init__(self) -> None:
        super().__init__("out of memory. Lower train.batch_size or data.image_size, or use a larger machine.")


@contextmanager
def blaming_the_machine() -> Iterator[None]:
    """For our own reads and writes in the middle of a trial, whose errors would otherwise count as the trial's."""
    try:
        yield
    except Exception as error:
        raise MachineFault(explain(error)) from error


def explain(error: BaseException) -> str:
    if isinstance(error, OSError) and error.errno in DISK_FULL:
        return "The disk is full. Free some space and run the same command again; it resumes."
    is_worded = hasattr(error, "exit_code") or isinstance(error, DeviceFault)
    return without_password(str(error) if is_worded else f"{type(error).__name__}: {error}")


def first_line(error: BaseException) -> str:
    return explain(error).partition("\n")[0]


def suggest(typed: object, known: Iterable[str], unlisted: Iterable[str] = (), otherwise: str = "Choose from") -> str:
    """The sentence that follows a complaint about a name."""
    known = list(known)
    if close := get_close_matches(str(typed).lower(), [*known, *unlisted], n=1):
        return f"Did you mean {close[0]}?"
    return f"{otherwise}: {', '.join(known[:30])}{', ...' if len(known) > 30 else ''}."
