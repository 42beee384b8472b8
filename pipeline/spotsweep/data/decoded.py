"""Decoding each image once."""

import json
import os
import sqlite3
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from PIL.JpegImagePlugin import JpegImageFile

from spotsweep.data.cache import cache_folder
from spotsweep.data.decode import Unreadable, decode, load, open_image, resize, to_pixels
from spotsweep.data.listing import Item
from spotsweep.errors import SweepError
from spotsweep.filesystem import holding, home
from spotsweep.hashing import digest, image_hash

FORMAT = 2  # Raise it when `decode` changes its output, or the table its columns.
CHUNK_BYTES = 16 * 2**20
FIELDS = "identity, resized_hash, channels, area, is_jpeg, pixel_hash"
TABLE = f"CREATE TABLE IF NOT EXISTS images (fingerprint PRIMARY KEY, {FIELDS}, data)"
INSERT = "INSERT OR IGNORE INTO images VALUES (?, ?, ?, ?, ?, ?, ?, ?)"

ProgressCallback = Callable[[int, int], None]


@dataclass(slots=True)
class DecodedImage:
    """A readable image, whose pixels are in a row of the cache."""

    item: Item
    row: int
    identity: str  # Of the file, so it survives a change of image size.
    resized_hash: str  # Of the resized pixels. It orders the rows, and names the arrays.
    channels: int
    area: int  # At full size, in pixels.
    is_jpeg: bool
    pixel_hash: str | None  # Of the pixels at full size. A JPEG has none until `DecodedCache.hash_pixels` runs.
    key: str = ""  # The same for all copies of an image, at any size and fit. `find_copies` sets it.


class DecodedCache:
    """One source's pixels at one size and fit, by each item's fingerprint."""

    def __init__(self, database: sqlite3.Connection, size: tuple[int, int], fit: str) -> None:
        self.size = size
        self._fit = fit
        self._database = database

    @classmethod
    @contextmanager
    def open(cls, source: str, size: tuple[int, int], fit: str) -> Iterator[Self]:
        path = cache_folder(home("cache", "decoded") / digest(FORMAT, source, size, fit)) / "images.db"
        try:
            with holding(path.with_suffix(".lock")), closing(sqlite3.connect(path)) as database:
                database.execute("PRAGMA locking_mode = EXCLUSIVE")  # Spares locking the file for each image.
                database.execute(TABLE)
                yield cls(database, size, fit)
        except sqlite3.DatabaseError as error:
            raise SweepError(f"{path}: {error}. Free some space, or delete this cache file, and run again.") from None

    def decode(self, items: list[Item], progress: ProgressCallback) -> tuple[list[DecodedImage], list[tuple[str, str]]]:
        """Return the readable items, and the names of the others with reasons. The cache forgets all other images."""
        known = self._known()
        with self._database:
            rows = json.dumps([known[item.fingerprint][0] for item in items if item.fingerprint in known])
            self._database.execute("DELETE FROM images WHERE rowid NOT IN (SELECT value FROM json_each(?))", [rows])
        missing = [index for index, item in enumerate(items) if item.fingerprint not in known]
        unreadable = []
        cores = os.cpu_count() or 1
        chunk = min(CHUNK_BYTES // (3 * self.size[0] * self.size[1]), len(missing) // 50) + cores
        with ThreadPoolExecutor(cores) as threads:  # Pillow releases the GIL.
            for start in range(0, len(missing), chunk):
                indices = missing[start : start + chunk]
                shares = [[items[index] for index in share] for share in np.array_split(indices, cores)]
                done = threads.map(lambda share: list(map(self._decode, share)), shares)
                results = [result for share in done for result in share]
                outcomes = zip(indices, results, strict=True)
                unreadable += [(items[index].name, result) for index, result in outcomes if isinstance(result, str)]
                with self._database:
                    self._database.executemany(INSERT, (result for result in results if not isinstance(result, str)))
                progress(start + len(indices), len(missing))
        known = self._known() if missing else known
        return [DecodedImage(item, *known[item.fingerprint]) for item in items if item.fingerprint in known], unreadable

    def pixels(self, image: DecodedImage) -> np.ndarray:
        (data,) = self._database.execute("SELECT data FROM images WHERE rowid = ?", (image.row,)).fetchone()
        return np.frombuffer(data, np.uint8).reshape(*self.size, image.channels)

    def hash_pixels(self, images: list[DecodedImage]) -> None:
        """Give each image its `pixel_hash`."""
        missing = [image for image in images if image.pixel_hash is None]
        with ThreadPoolExecutor(os.cpu_count()) as threads, self._database:
            for image, found in zip(missing, threads.map(_hash_at_full_size, missing), strict=True):
                image.pixel_hash = found
                self._database.execute("UPDATE images SET pixel_hash = ? WHERE rowid = ?", (found, image.row))

    def _known(self) -> dict[str, tuple[Any, ...]]:
        """By its fingerprint, each image's row number and fields."""
        return {row[0]: row[1:] for row in self._database.execute(f"SELECT fingerprint, rowid, {FIELDS} FROM images")}

    def _decode(self, item: Item) -> tuple[object, ...] | str:
        """The item's row of the table, or why it has none."""
        try:
            source = item.load()
            pixels, area, pixel_hash = _decode_and_hash(source, self.size, self._fit)
        except (Unreadable, OSError) as error:
            return getattr(error, "strerror", None) or str(error)
        identity = image_hash(source)
        data = pixels.tobytes()
        return item.fingerprint, identity, image_hash(data), pixels.shape[2], area, pixel_hash is None, pixel_hash, data


def _decode_and_hash(source: bytes | np.ndarray, size: tuple[int, int], fit: str) -> tuple[np.ndarray, int, str | None]:
    """The resized pixels; and at full size their number and, unless the source is a JPEG, their hash."""
    if isinstance(source, np.ndarray) and source.ndim == 2:
        return decode(source, size, fit), source.size, image_hash(source)
    opened = open_image(source)
    area = opened.width * opened.height
    image = load(opened, size)
    pixel_hash = None if isinstance(opened, JpegImageFile) else image_hash(to_pixels(image))
    return to_pixels(resize(image, size, fit)), area, pixel_hash


def _hash_at_full_size(image: DecodedImage) -> str | None:
    try:
        return image_hash(to_pixels(load(open_image(image.item.load()))))
    except (Unreadable, OSError):  # It has changed since it was decoded, which the next run will see.
        return None
