"""The local file system: spotsweep's home folder, atomic replacement of files, and file locks."""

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
    """Return a folder under $SPOTSWEEP_HOME, where state outlives a sweep. The folder is created if need be."""
    root = Path(os.environ.get("SPOTSWEEP_HOME") or "~/.spotsweep").expanduser().resolve()
    if re.search(r"\?|%[0-9a-fA-F]{2}", str(root)):  # MLflow and Prefect put it in a URL as it is.
        raise BadInput(f"SPOTSWEEP_HOME: {root} has a ? or a % in it. Choose another folder.")
    folder = root.joinpath(*parts)
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a new file to fill. It replaces `path`, and takes its permissions, unless the block raises."""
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
    """Lock a file, and yield the descriptor through which a child process can inherit the lock.

    Without `wait`, it raises BlockingIOError if the lock is taken. An exclusive holder may delete the file, and whoever
    was waiting for it then locks a new one.
    """
    operation = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
    if not wait:
        operation |= fcntl.LOCK_NB
    while True:
        with path.open("a+") as file:
            fcntl.flock(file, operation)
            if _is_at(path, file.fileno()):
                yield file.fileno()
                return


def _is_at(path: Path, descriptor: int) -> bool:
    """Return whether the path still names the open file."""
    try:
        return os.path.samestat(path.stat(), os.fstat(descriptor))
    except FileNotFoundError:
        return False


def is_held(path: Path) -> bool:
    """Return whether any process holds an exclusive lock on the file."""
    try:
        with path.open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
