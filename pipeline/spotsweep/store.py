"""The storage that a sweep folder needs, and its implementation on a disk."""

import os
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Protocol

from spotsweep.errors import SweepError

READ_THREADS = 32


class Store(Protocol):
    """A store maps keys to bytes. A write is atomic and durable, and every later read sees it."""

    url: str

    def get(self, key: str) -> bytes | None: ...

    def put(self, key: str, data: bytes) -> None: ...

    def create(self, key: str, data: bytes) -> bool:
        """Write a key unless it exists, and return whether this call wrote it.

        Competing writers must write different bytes, because a writer whose reply is lost finds out by reading the key.
        """

    def list(self, folder: str) -> dict[str, str]:
        """Return the keys under `folder` in order, each with a token that changes when its contents do."""

    def delete(self, key: str) -> None: ...


def read(store: Store, key: str) -> bytes:
    """Return the contents of a key that must exist."""
    if (data := store.get(key)) is None:
        raise FileNotFoundError(f"{store.url}/{key} is missing")
    return data


def get_many(store: Store, keys: Iterable[str]) -> list[bytes | None]:
    with ThreadPoolExecutor(READ_THREADS) as threads:
        return list(threads.map(store.get, keys))


def read_many(store: Store, keys: Iterable[str]) -> list[bytes]:
    with ThreadPoolExecutor(READ_THREADS) as threads:
        return list(threads.map(lambda key: read(store, key), keys))


def put_many(store: Store, files: dict[str, bytes]) -> None:
    for key, data in files.items():
        store.put(key, data)


@contextmanager
def on_disk(files: dict[str, bytes]) -> Iterator[Path]:
    """Yield a temporary folder that holds these files, for a library that takes only paths."""
    with tempfile.TemporaryDirectory() as scratch:
        for name, data in files.items():
            path = Path(scratch, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
        yield Path(scratch)


def copy_folder(source: Store, target: Store, folder: str) -> None:
    for key in source.list(folder):
        target.put(key, read(source, key))


class FolderStore:
    """This store keeps each key as a file under a local folder."""

    STAGING = ".staging"

    def __init__(self, root: Path | str) -> None:
        self.root = Path(root).absolute()
        self.url = str(self.root)
        self._inode = self._current_inode()

    def get(self, key: str) -> bytes | None:
        try:
            return (self.root / key).read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            return None

    def put(self, key: str, data: bytes) -> None:
        with self._staged(key, data) as staged:
            staged.replace(self.root / key)

    def create(self, key: str, data: bytes) -> bool:
        with self._staged(key, data) as staged:
            try:
                (self.root / key).hardlink_to(staged)
            except FileExistsError:
                return False
        return True

    def list(self, folder: str) -> dict[str, str]:
        found = {}
        for parent, _, names in os.walk(self.root / folder):
            prefix = Path(parent).relative_to(self.root).as_posix()
            for name in names:
                with suppress(FileNotFoundError):
                    stat = Path(parent, name).stat()
                    found[f"{prefix}/{name}"] = f"{stat.st_ino}-{stat.st_mtime_ns}-{stat.st_size}"
        return dict(sorted(found.items()))

    def delete(self, key: str) -> None:
        (self.root / key).unlink(missing_ok=True)

    def _current_inode(self) -> int | None:
        return self.root.stat().st_ino if self.root.is_dir() else None

    def _make_folder(self, folder: Path) -> None:
        """Make a folder. The root is made only if it never existed, so a moved or deleted one does not come back."""
        if self._inode is None:
            self.root.mkdir(parents=True, exist_ok=True)
            self._inode = self._current_inode()
        if self._current_inode() != self._inode:
            raise SweepError(f"{self.root} was moved or deleted while it was in use.")
        path = self.root
        for part in folder.relative_to(self.root).parts:
            path /= part
            path.mkdir(exist_ok=True)

    @contextmanager
    def _staged(self, key: str, data: bytes) -> Iterator[Path]:
        """Yield a durable temporary file that holds `data`, for the caller to move or link to the key's path."""
        staged = self.root / self.STAGING / uuid.uuid4().hex
        folder = (self.root / key).parent
        self._make_folder(staged.parent)
        self._make_folder(folder)
        try:
            with staged.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            yield staged
        finally:
            staged.unlink(missing_ok=True)
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)  # Otherwise a power cut can lose the rename.
        finally:
            os.close(descriptor)
