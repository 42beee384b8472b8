"""Decoding each image once."""

import hashlib
import json
import os
import sqlite3
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Self

import numpy as np

from spotsweep.data.decode import Unreadable, decode
from spotsweep.data.listing import Item
from spotsweep.errors import SweepError
from spotsweep.hashing import digest
from spotsweep.home import home
from spotsweep.locks import holding

FORMAT = 1  # Raise it when `decode` changes its output.
CHUNK_BYTES = 16 * 2**20
TABLE = "CREATE TABLE IF NOT EXISTS images (stamp PRIMARY KEY, identity, look, channels, data)"

Progress = Callable[[int, int], None]


@dataclass(slots=True)
class Decoded:
    item: Item
    row: int
    identity: str  # Of the file, so it survives a change of image size.
    look: str  # Of the pixels, so it finds copies that were saved differently.
    channels: int


class Cache:
    """One source's pixels at one size and fit, by each item's stamp."""

    def __init__(self, database: sqlite3.Connection, size: tuple[int, int], fit: str) -> None:
        self._database, self.size, self._fit = database, size, fit

    @classmethod
    @contextmanager
    def open(cls, source: str, size: tuple[int, int], fit: str) -> Iterator[Self]:
        path = home("cache", "decoded") / f"{digest(FORMAT, source, size, fit)}.db"
        try:
            with holding(path.with_suffix(".lock")), closing(sqlite3.connect(path)) as database:
                database.execute("PRAGMA locking_mode = EXCLUSIVE")  # Spares locking the file for each image.
                database.execute(TABLE)
                yield cls(database, size, fit)
        except sqlite3.DatabaseError as error:
            raise SweepError(f"{path}: {error}. Free some space, or delete this cache file, and run again.") from None

    def decode(self, items: list[Item], progress: Progress) -> tuple[list[Decoded], list[tuple[str, str]]]:
        """The readable items, and the names of the others with reasons. Forgets all other images."""
        found = [self._find(item) for item in items]
        with self._database:
            rows = json.dumps([decoded.row for decoded in found if decoded])
            self._database.execute("DELETE FROM images WHERE rowid NOT IN (SELECT value FROM json_each(?))", [rows])
        missing = [index for index, decoded in enumerate(found) if decoded is None]
        unreadable, cores = [], os.cpu_count() or 1
        chunk = min(CHUNK_BYTES // (3 * self.size[0] * self.size[1]), len(missing) // 50) + cores
        with ThreadPoolExecutor(cores) as threads:  # Pillow releases the GIL.
            for start in range(0, len(missing), chunk):
                indices = missing[start : start + chunk]
                shares = [[items[index] for index in share] for share in np.array_split(indices, cores)]
                done = threads.map(lambda share: list(map(self._decode, share)), shares)
                results = [result for share in done for result in share]
                with self._database:
                    for index, result in zip(indices, results, strict=True):
                        if isinstance(result, str):
                            unreadable.append((items[index].name, result))
                        else:
                            self._database.execute("INSERT OR IGNORE INTO images VALUES (?, ?, ?, ?, ?)", result)
                            found[index] = self._find(items[index])
                progress(start + len(indices), len(missing))
        return [decoded for decoded in found if decoded], unreadable

    def pixels(self, image: Decoded) -> np.ndarray:
        (data,) = self._database.execute("SELECT data FROM images WHERE rowid = ?", (image.row,)).fetchone()
        return np.frombuffer(data, np.uint8).reshape(*self.size, image.channels)

    def _find(self, item: Item) -> Decoded | None:
        query = "SELECT rowid, identity, look, channels FROM images WHERE stamp = ?"
        row = self._database.execute(query, (item.stamp,)).fetchone()
        return Decoded(item, *row) if row else None

    def _decode(self, item: Item) -> tuple[str, str, str, int, bytes] | str:
        try:
            source = item.load()
            pixels = decode(source, self.size, self._fit)
        except (Unreadable, OSError) as error:
            return getattr(error, "strerror", None) or str(error)
        original, data = source if isinstance(source, bytes) else source.tobytes(), pixels.tobytes()
        return item.stamp, _hash(original), _hash(data), pixels.shape[2], data


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:24]
