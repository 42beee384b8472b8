"""Errors that the user reads as one message, without a traceback."""

import errno
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

from spotsweep.formatting import without_password

DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
MAX_NAMES_LISTED = 30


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
    """The device has too little memory for the trials that are running on it."""

    def __init__(self) -> None:
        super().__init__("out of memory. Lower train.batch_size or data.image_size, or use a larger machine.")


@contextmanager
def blaming_the_machine() -> Iterator[None]:
    """Turn any error into a MachineFault, so that our own reads and writes during a trial cannot fail the trial."""
    try:
        yield
    except Exception as error:
        raise MachineFault(explain(error)) from error


def explain(error: BaseException) -> str:
    """Return an error as a message for the user, with any password removed."""
    if isinstance(error, OSError) and error.errno in DISK_FULL:
        return "The disk is full. Free some space and run the same command again; it resumes."
    has_user_message = hasattr(error, "exit_code") or isinstance(error, DeviceFault)
    return without_password(str(error) if has_user_message else f"{type(error).__name__}: {error}")


def first_line(error: BaseException) -> str:
    return explain(error).partition("\n")[0]


def suggest(typed: object, known: Iterable[str], unlisted: Iterable[str] = (), otherwise: str = "Choose from") -> str:
    """Return the sentence that follows a complaint about a name: the closest match, or else a list of `known`.

    A name in `unlisted` can be the closest match, but is never listed.
    """
    known = list(known)
    if close := get_close_matches(str(typed).lower(), [*known, *unlisted], n=1):
        return f"Did you mean {close[0]}?"
    listed = ", ".join(known[:MAX_NAMES_LISTED])
    more = ", ..." if len(known) > MAX_NAMES_LISTED else ""
    return f"{otherwise}: {listed}{more}."
