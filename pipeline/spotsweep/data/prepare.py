"""From a source to arrays in the cache, named by their contents."""

import statistics
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from spotsweep.data.cache import get_or_create, pin, read_cached, write_cached
from spotsweep.data.class_counts import count_classes, notes_on, refuse_too_many
from spotsweep.data.dataset import Dataset, DataSummary, Manifest
from spotsweep.data.decode import Unreadable, open_image, with_channels
from spotsweep.data.decoded import FORMAT, DecodedCache, DecodedImage, ProgressCallback
from spotsweep.data.duplicates import find_copies
from spotsweep.data.listing import Item, Listing
from spotsweep.data.splits import make_splits
from spotsweep.data.stored import restore_splits
from spotsweep.filesystem import home
from spotsweep.hashing import digest
from spotsweep.spec.config import Data

SCRATCH_SIDE = 64
PRETRAINED_SIDE = 224
ARRAYS_KEPT = 4  # Making them again needs no decoding.
MANIFESTS_KEPT = 2 * ARRAYS_KEPT


class PreparedData(BaseModel):
    basis: str  # Changes with the source.
    summary: DataSummary
    manifest: Manifest

    @property
    def dataset(self) -> Dataset:
        return Dataset(self.summary, home("cache", "data") / self.summary.hash)


def prepare(
    listing: Listing,
    data: Data,
    *,
    pretrained: bool,
    progress: ProgressCallback,
    placed: dict[str, str],
    stored: Manifest | None = None,
) -> PreparedData:
    """Decode and split a source. Images keep the splits that they were `placed` in, and a `stored` sweep its rows."""
    items = [(item.fingerprint, item.name, item.label, item.split, item.group) for item in listing.items]
    basis = digest(FORMAT, items, listing.unreadable, listing.notes, placed)
    settings = digest(data.model_dump(exclude={"balance", "positive"}), pretrained)
    # A stored sweep usually has the rows that a new one would get. If not, it has an entry of its own.
    names = [settings, digest(settings, stored.rows())] if stored else [settings]
    entries = [home("cache", "prepared") / name for name in names]
    for known in filter(None, map(read_cached, entries)):
        last = PreparedData.model_validate_json(known)
        has_the_rows = stored is None or last.manifest.rows() == stored.rows()
        if last.basis == basis and has_the_rows and pin(last.dataset.folder):
            return last

    original = typical_size(listing.items)
    size = _image_size(data.image_size, original, pretrained)
    with DecodedCache.open(data.source, size, data.fit) as cache:
        images, undecoded = cache.decode(listing.items, progress)
        unreadable = listing.unreadable + undecoded
        refuse_too_many(unreadable, len(images) + len(unreadable))
        find_copies(images, cache)
        images, dropped = restore_splits(images, data, placed, stored) if stored else make_splits(images, data, placed)
        classes, counts = count_classes(images, listing.class_order)
        groups = [image.item.group or None for image in images]
        contents = digest(size, data.fit, classes, counts, groups, [(i.resized_hash, i.item.label) for i in images])
        write = partial(_write_arrays, images, classes, cache)
        folder = get_or_create(home("cache", "data") / contents, write, room=ARRAYS_KEPT)
    pixels = np.load(folder / "images.npy", mmap_mode="r")
    mean, std = _moments(pixels[: sum(counts["train"])])
    prepared = PreparedData(
        basis=basis,
        summary=DataSummary(
            hash=contents,
            classes=classes,
            counts=counts,
            size=size,
            channels=pixels.shape[3],
            fit=data.fit,
            mean=mean,
            std=std,
            grouped=any(groups),
            skipped=sorted(unreadable + dropped),
            notes=listing.notes + notes_on(original, size, classes, counts),
        ),
        manifest=Manifest(
            identities=[image.identity for image in images],
            names=[image.item.name for image in images],
            labels=[image.item.label for image in images],
            splits=[str(image.item.split) for image in images],
            groups=groups,
        ),
    )
    if not undecoded:  # What kept a file from being read may pass without changing the file.
        write_cached(entries[-1], prepared.model_dump_json().encode(), room=MANIFESTS_KEPT)
    return prepared


def typical_size(items: list[Item]) -> tuple[int, int]:
    """Return the median height and width of a sample."""
    sizes = []
    for item in items[:: len(items) // 32 + 1]:
        with suppress(Unreadable, OSError):
            sizes.append(open_image(item.load()).size)
    widths, heights = zip(*sizes or [(SCRATCH_SIDE, SCRATCH_SIDE)], strict=True)
    return statistics.median_low(heights), statistics.median_low(widths)


def _image_size(asked: int | tuple[int, int] | None, original: tuple[int, int], pretrained: bool) -> tuple[int, int]:
    if not asked and not pretrained and max(original) <= SCRATCH_SIDE:
        return original
    asked = asked or (PRETRAINED_SIDE if pretrained else SCRATCH_SIDE)
    return (asked, asked) if isinstance(asked, int) else asked


def _write_arrays(images: list[DecodedImage], classes: list[str], cache: DecodedCache, folder: Path) -> None:
    channels = max(image.channels for image in images)
    numbers = {label: number for number, label in enumerate(classes)}
    header = {"descr": "|u1", "fortran_order": False, "shape": (len(images), *cache.size, channels)}
    # Written as a stream: a full disk then raises, where a memory map would kill the process.
    with (folder / "images.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        file.writelines(with_channels(cache.pixels(image), channels).tobytes() for image in images)
    np.save(folder / "labels.npy", np.array([numbers[image.item.label] for image in images], np.int64))


def _moments(pixels: np.ndarray) -> tuple[list[float], list[float]]:
    """Estimate each channel's mean and deviation from two million values. Rows are in hash order, so any will do."""
    sample = pixels[: 2 * 10**6 // pixels[0].size + 100].reshape(-1, pixels.shape[3]).T / 255
    return sample.mean(1).round(4).tolist(), sample.std(1).clip(min=0.01).round(4).tolist()
