"""Writing a file whole or not at all."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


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
