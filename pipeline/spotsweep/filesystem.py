"""Where state that outlives a sweep is kept."""

import fcntl
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from spotsweep.errors import BadInput


def home(*parts: str) -> Path:
    """A folder under $SPOTSWEEP_HOME, created if need be."""
    root = Path(os.environ.get("SPOTSWEEP_HOME") or "~/.spotsweep").expanduser().resolve()
    if re.search(r"\?|%[0-9a-fA-F]{2}", str(root)):  # MLflow and Prefect put it in a URL as it is.
        raise BadInput(f"SPOTSWEEP_HOME: {root} has a ? or a % in it. Choose another folder.")
    (folder := root.joinpath(*parts)).mkdir(parents=True, exist_ok=True)
    return folder


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A new file to fill. It takes the place and the permissions of `path` unless the block raises."""
    staged = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        staged.touch()
        with suppress(FileNotFoundError):
            shutil.copymode(path, staged)
        yield staged
        with staged.open("r+b") as file:
            os.fsync(file.fileno())
        staged.replace(path)
    finally:
        staged.unlink(missing_ok=True)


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
