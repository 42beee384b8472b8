"""Decoding each image once."""

import json
import os
import sqlite3
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

from spotsweep.data.cache import cache_folder
from spotsweep.data.decode import (
    PixelRange,
    Source,
    Unreadable,
    decode,
    decoding,
    deep_pixels,
    is_deep,
    load,
    open_image,
    resize,
    scale,
    to_pixels,
)
from spotsweep.data.listing import Item
from spotsweep.data.pixel_range import Extent, common_range, extent_of
from spotsweep.data.thumbnails import SIDE, jpeg_thumbnail, thumbnail_of
from spotsweep.errors import SweepError
from spotsweep.filesystem import holding, home
from spotsweep.hashing import digest, image_hash

FORMAT = 3  # Raise it when `decode` changes its output, the table its columns, or the splits their rules.
CHUNK_BYTES = 16 * 2**20
FIELDS = "identity, resized_hash, channels, area, short_side, is_jpeg, pixel_hash, extent_json, scaled_by"
TABLE = f"CREATE TABLE IF NOT EXISTS images (fingerprint PRIMARY KEY, {FIELDS}, thumbnail_width, thumbnail, data)"
INSERT = "INSERT OR IGNORE INTO images VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"
RESCALE = "UPDATE images SET resized_hash = ?, channels = ?, scaled_by = ?, data = ? WHERE rowid = ?"
THUMBNAILS = (
    "SELECT rowid, thumbnail_width, coalesce(thumbnail, data) FROM images "
    "WHERE rowid IN (SELECT value FROM json_each(?))"
)

ProgressCallback = Callable[[int, int], None]
Failures = list[tuple[str, str]]  # Names, with reasons.
T = TypeVar("T")


@dataclass(slots=True)
class DecodedImage:
    """A readable image, whose pixels are in a row of the cache. A deep one has none until it is scaled."""

    item: Item
    row: int
    identity: str  # Of the file, so it survives a change of image size.
    resized_hash: str  # Of the resized pixels. It orders the rows, and names the arrays.
    channels: int
    area: int  # At full size, in pixels.
    short_side: int  # Likewise.
    is_jpeg: bool
    pixel_hash: str | None  # Of the pixels at full size. A JPEG has none until `DecodedCache.hash_pixels` runs.
    extent_json: str | None  # Only a deep image has one.
    scaled_by: str | None  # The pixel range, as JSON, that a deep image's cached pixels were made with.
    key: str = ""  # The same for all copies of an image, at any size and fit. `find_copies` sets it.
    group: str | None = None  # The item's group, joined with those of its near-copies. `assign_groups` sets it.

    @property
    def extent(self) -> Extent | None:
        return Extent(*json.loads(self.extent_json)) if self.extent_json else None


class _Decoded(NamedTuple):
    pixels: np.ndarray
    full_size: tuple[int, ...]
    pixel_hash: str | None
    thumbnail: np.ndarray
    extent: Extent | None = None


class DecodedCache:
    """One source's pixels at one size and fit, by each item's fingerprint."""

    def __init__(self, database: sqlite3.Connection, size: tuple[int, int], fit: str) -> None:
        self.size = size
        self.fit = fit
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

    def decode(self, items: list[Item], progress: ProgressCallback) -> tuple[list[DecodedImage], Failures]:
        """Return the readable items, and the names of the others with reasons. The cache forgets all other images."""
        known = self._known()
        with self._database:
            rows = json.dumps([known[item.fingerprint][0] for item in items if item.fingerprint in known])
            self._database.execute("DELETE FROM images WHERE rowid NOT IN (SELECT value FROM json_each(?))", [rows])
        missing = [item for item in items if item.fingerprint not in known]
        failures = self._write_rows(INSERT, self._decode, missing, progress)
        known = self._known() if missing else known
        images = [DecodedImage(item, *known[item.fingerprint]) for item in items if item.fingerprint in known]
        return images, [(item.name, reason) for item, reason in failures]

    def scale(
        self, images: list[DecodedImage], pixel_range: PixelRange | None, progress: ProgressCallback
    ) -> tuple[list[DecodedImage], Failures]:
        """Give the deep images their pixels. Return the readable images, and the names of the others with reasons."""
        stale = [image for image in images if image.extent_json and image.scaled_by != json.dumps(pixel_range)]
        failures = self._write_rows(RESCALE, partial(self._rescale, pixel_range), stale, progress)
        failed = {image.row for image, _ in failures}
        readable = [image for image in images if image.row not in failed]
        return readable, [(image.item.name, reason) for image, reason in failures]

    def pixels(self, image: DecodedImage) -> np.ndarray:
        (data,) = self._database.execute("SELECT data FROM images WHERE rowid = ?", (image.row,)).fetchone()
        return np.frombuffer(data, np.uint8).reshape(*self.size, image.channels)

    def thumbnails(self, images: list[DecodedImage]) -> list[np.ndarray]:
        rows = self._database.execute(THUMBNAILS, [json.dumps([image.row for image in images])])
        by_row = {row: np.ndarray((len(data) // width, width), np.uint8, data) for row, width, data in rows}
        return [by_row[image.row] for image in images]

    def hash_pixels(self, images: list[DecodedImage]) -> None:
        """Give each image its `pixel_hash`."""
        missing = [image for image in images if image.pixel_hash is None]
        with ThreadPoolExecutor(os.cpu_count()) as threads, self._database:
            for image, found in zip(missing, threads.map(_hash_at_full_size, missing), strict=True):
                image.pixel_hash = found
                self._database.execute("UPDATE images SET pixel_hash = ? WHERE rowid = ?", (found, image.row))

    def _known(self) -> dict[str, tuple[Any, ...]]:
        """Return each image's row number and fields, by its fingerprint."""
        return {row[0]: row[1:] for row in self._database.execute(f"SELECT fingerprint, rowid, {FIELDS} FROM images")}

    def _write_rows(
        self, statement: str, values_of: Callable[[T], tuple[Any, ...]], inputs: list[T], progress: ProgressCallback
    ) -> list[tuple[T, str]]:
        """Run the statement with the values of each input, made on all cores. Return the unreadable, with reasons."""
        failures: list[tuple[T, str]] = []

        def rows_of(share: list[T]) -> list[tuple[Any, ...]]:
            rows = []
            for entry in share:
                try:
                    rows.append(values_of(entry))
                except (Unreadable, OSError) as error:
                    failures.append((entry, getattr(error, "strerror", None) or str(error)))
            return rows

        cores = os.cpu_count() or 1
        chunk_size = min(CHUNK_BYTES // (3 * self.size[0] * self.size[1]), max(len(inputs) // 50, 32)) + cores
        with ThreadPoolExecutor(cores) as threads:  # Pillow releases the GIL.
            for start in range(0, len(inputs), chunk_size):
                chunk = inputs[start : start + chunk_size]
                with self._database:
                    for rows in list(threads.map(rows_of, [chunk[core::cores] for core in range(cores)])):
                        self._database.executemany(statement, rows)
                progress(start + len(chunk), len(inputs))
        return failures

    def _decode(self, item: Item) -> tuple[Any, ...]:
        """Return the item's row of the table."""
        source = item.load()
        pixels, full_size, pixel_hash, thumbnail, extent = _decode_source(source, self.size, self.fit)
        data = pixels.tobytes()
        thumbnail_data = thumbnail.tobytes()
        return (
            item.fingerprint,
            image_hash(source),
            image_hash(data),
            pixels.shape[2],
            full_size[0] * full_size[1],
            min(full_size),
            pixel_hash is None,
            pixel_hash,
            json.dumps(extent) if extent else None,
            None,
            thumbnail.shape[1],
            None if thumbnail_data == data and not extent else thumbnail_data,  # A small grey image is stored once.
            data,
        )

    def _rescale(self, pixel_range: PixelRange | None, image: DecodedImage) -> tuple[Any, ...]:
        """Decode a deep image with this range, update it, and return the values that update its row."""
        pixels = decode(image.item.load(), self.size, self.fit, pixel_range)
        image.resized_hash = image_hash(pixels)
        image.channels = pixels.shape[2]
        image.scaled_by = json.dumps(pixel_range)
        return image.resized_hash, image.channels, image.scaled_by, pixels.tobytes(), image.row


def _decode_source(source: Source, size: tuple[int, int], fit: str) -> _Decoded:
    if isinstance(source, np.ndarray) and source.shape == size and max(size) <= SIDE and not is_deep(source):
        return _Decoded(source[:, :, None], size, image_hash(source), source)  # As MNIST's, it needs no decoding.
    with decoding():
        if isinstance(source, np.ndarray) and is_deep(source):
            return _measure_deep(source)
        opened = open_image(source)
        if is_deep(opened):
            return _measure_deep(source)
        full_size = opened.size
        image = load(opened, size)
        pixels = to_pixels(resize(image, size, fit))
        if isinstance(opened, JpegImageFile):
            return _Decoded(pixels, full_size, None, jpeg_thumbnail(source, full_size, image))
        return _Decoded(pixels, full_size, image_hash(to_pixels(image)), thumbnail_of(image))


def _measure_deep(source: Source) -> _Decoded:
    """Describe a deep image by its own values. Its pixels must wait for the training split's range."""
    values = deep_pixels(source)
    extent = extent_of(values)
    thumbnail = thumbnail_of(Image.fromarray(scale(values, common_range([extent]))))
    return _Decoded(np.empty((0, 0, 1), np.uint8), values.shape[:2], image_hash(values), thumbnail, extent)


def _hash_at_full_size(image: DecodedImage) -> str | None:
    try:
        with decoding():
            return image_hash(to_pixels(load(open_image(image.item.load()))))
    except Unreadable:  # It has changed since it was decoded, which the next run will see.
        return None
