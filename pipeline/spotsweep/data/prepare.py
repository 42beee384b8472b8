"""From a source to arrays in the cache, named by their contents."""

import statistics
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from spotsweep.data.cache import get_or_create, pin, read_cached, write_cached
from spotsweep.data.checks import notes_on_size, refuse_empty_splits, refuse_too_many
from spotsweep.data.dataset import SPLITS, Dataset, DataSummary, Manifest
from spotsweep.data.decode import PixelRange, Unreadable, open_image, with_channels
from spotsweep.data.decoded import FORMAT, DecodedCache, DecodedImage, ProgressCallback
from spotsweep.data.duplicates import find_copies
from spotsweep.data.earlier import EarlierSplits
from spotsweep.data.earlier_images import notes_on_earlier_splits
from spotsweep.data.groups import assign_groups, notes_on_leaks
from spotsweep.data.listing import Item, Listing
from spotsweep.data.pixel_range import common_range, notes_on_range
from spotsweep.data.splits import Dropped, in_row_order, make_splits
from spotsweep.data.stored import read_in_eight_bits, restore_splits, with_deep_arrays
from spotsweep.filesystem import home
from spotsweep.hashing import digest
from spotsweep.spec.config import Data
from spotsweep.tasks.base import Task
from spotsweep.tasks.registry import TASKS, task_of
from spotsweep.tasks.targets import LabelsBySplit

SCRATCH_SIDE = 64
PRETRAINED_SIDE = 224
ARRAYS_KEPT = 4  # Making them again needs no decoding.
MANIFESTS_KEPT = 2 * ARRAYS_KEPT
STORED_SPLITS_NOTE = (
    "This sweep keeps its first splits, which may divide near-copies. To group them, use another --out."
)


class PreparedData(BaseModel):
    basis: str  # Changes with the source.
    summary: DataSummary
    manifest: Manifest

    @property
    def dataset(self) -> Dataset:
        return Dataset(self.summary, home("cache", "data") / self.summary.hash)


@dataclass
class Rows:
    """The images that go into the arrays, in order, and those that were left out."""

    images: list[DecodedImage]
    groups: list[str | None]
    pixel_range: PixelRange | None
    dropped: Dropped
    unreadable: Dropped
    notes: list[str]

    def manifest(self) -> Manifest:
        return Manifest(
            identities=[image.identity for image in self.images],
            names=[image.item.name for image in self.images],
            labels=[image.item.label for image in self.images],
            splits=[str(image.item.split) for image in self.images],
            groups=self.groups,
            pixel_range=self.pixel_range,
        )


def prepare(
    listing: Listing,
    data: Data,
    *,
    pretrained: bool,
    progress: ProgressCallback,
    placed: dict[str, str],
    stored: Manifest | None = None,
    earlier: EarlierSplits | None = None,
) -> PreparedData:
    """Decode and split a source.

    Images keep the splits that they were `placed` in or had in `earlier` sweeps, and a `stored` sweep keeps its rows.
    """
    data = data.model_copy(update={"task": listing.task})
    if stored and not stored.pixel_range:
        read_in_eight_bits(listing.items)
    items = [(item.fingerprint, item.name, item.label, item.split, item.group) for item in listing.items]
    basis = digest(FORMAT, items, listing.unreadable, listing.notes, placed)
    if earlier:
        basis = digest(basis, earlier.model_dump())
    settings = digest(data.model_dump(exclude={"balance", "positive"}), pretrained)
    # A stored sweep usually has the rows that a new one would get. If not, it has an entry of its own.
    names = [settings, digest(settings, stored.rows(), stored.pixel_range)] if stored else [settings]
    entries = [home("cache", "prepared") / name for name in names]
    if known := _already_prepared(entries, basis, stored):
        return known

    original = typical_size(listing.items)
    size = _image_size(data.image_size, original, pretrained)
    with DecodedCache.open(data.source, size, data.fit) as cache:
        images, undecoded = cache.decode(listing.items, progress)
        total = len(listing.items) + len(listing.unreadable)
        refuse_too_many(listing.unreadable + undecoded, total)
        rows = _choose_rows(images, cache, data, placed, stored, earlier, progress)
        refuse_too_many(listing.unreadable + undecoded + rows.unreadable, total)
        rows.unreadable += undecoded
        summary, manifest = _store_rows(rows, listing, cache, original)
    prepared = PreparedData(basis=basis, summary=summary, manifest=manifest)
    if not rows.unreadable:  # What kept a file from being read may pass without changing the file.
        write_cached(entries[-1], prepared.model_dump_json().encode(), room=MANIFESTS_KEPT)
    return prepared


def _already_prepared(entries: list[Path], basis: str, stored: Manifest | None) -> PreparedData | None:
    for known in filter(None, map(read_cached, entries)):
        last = PreparedData.model_validate_json(known)
        if stored and (last.manifest.rows(), last.manifest.pixel_range) != (stored.rows(), stored.pixel_range):
            continue
        if last.basis == basis and pin(last.dataset.folder):
            return last
    return None


def _choose_rows(
    images: list[DecodedImage],
    cache: DecodedCache,
    data: Data,
    placed: dict[str, str],
    stored: Manifest | None,
    earlier: EarlierSplits | None,
    progress: ProgressCallback,
) -> Rows:
    """Return a stored sweep's rows if its data is unchanged. Otherwise group, split and scale the images."""
    find_copies(images, cache)
    notes = assign_groups(images, cache, TASKS[str(data.task)].strata)
    placed = with_deep_arrays(placed, images)
    if earlier:
        earlier = earlier.model_copy(update={"images": with_deep_arrays(earlier.images, images)})
        notes += notes_on_earlier_splits(images, earlier, data)
    if stored:
        readable, unreadable = cache.scale(images, stored.pixel_range, progress)
        if restored := restore_splits(readable, data, placed, stored, earlier):
            kept, dropped = restored
            if notes and not earlier and [image.group for image in kept] != stored.groups:
                notes = [STORED_SPLITS_NOTE]
            return Rows(kept, stored.groups, stored.pixel_range, dropped, unreadable, notes)
        placed = placed | stored.placements()
    kept, dropped = make_splits(images, data, placed, earlier)
    extents = [image.extent for image in kept if image.extent and image.item.split == "train"]
    pixel_range = common_range(extents) if extents else None
    kept, unreadable = cache.scale(kept, pixel_range, progress)
    kept = in_row_order(kept)
    return Rows(kept, [image.group for image in kept], pixel_range, dropped, unreadable, notes)


def _store_rows(
    rows: Rows, listing: Listing, cache: DecodedCache, original: tuple[int, int]
) -> tuple[DataSummary, Manifest]:
    """Write the rows' arrays to the cache, and describe them."""
    manifest = rows.manifest()
    task = _task_of(manifest, listing)
    targets = task.summary
    labelled = [(image.resized_hash, image.item.label) for image in rows.images]
    contents = digest(cache.size, cache.fit, targets.classes, targets.counts, rows.groups, labelled)
    if rows.pixel_range:
        contents = digest(contents, rows.pixel_range)
    if later_fields := targets.model_dump(
        include={"task", "scale"}, exclude_defaults=True
    ):  # Earlier hashes lack them.
        contents = digest(contents, later_fields, targets.sizes)
    write = partial(_write_arrays, rows.images, task, cache)
    folder = get_or_create(home("cache", "data") / contents, write, room=ARRAYS_KEPT)
    pixels = np.load(folder / "images.npy", mmap_mode="r")
    mean, std = _moments(pixels[: targets.sizes["train"]])
    leaks = {split: found for split in ("val", "test") if (found := manifest.leaks(split))}
    notes = listing.notes + rows.notes + notes_on_leaks(leaks, manifest) + notes_on_range(rows.pixel_range)
    summary = DataSummary(
        **dict(targets),
        hash=contents,
        size=cache.size,
        channels=pixels.shape[3],
        fit=cache.fit,
        mean=mean,
        std=std,
        grouped=any(rows.groups),
        skipped=sorted(listing.unreadable + rows.unreadable + rows.dropped),
        notes=notes + notes_on_size(original, cache.size) + task.notes(),
        leaks={split: len(found) for split, found in leaks.items()},
        pixel_range=rows.pixel_range,
        detected=({"label_column": listing.label_column} if listing.label_column else {}) | listing.settings,
    )
    return summary, manifest


def _task_of(manifest: Manifest, listing: Listing) -> Task:
    labels: LabelsBySplit = {split: [] for split in SPLITS}
    for label, split in zip(manifest.labels, manifest.splits, strict=True):
        labels[split].append(label)
    targets = TASKS[listing.task].summarise(labels, listing.class_order)
    refuse_empty_splits(targets.sizes)
    return task_of(targets)


def typical_size(items: list[Item]) -> tuple[int, int]:
    """Return the median height and width of a sample."""
    sizes = []
    for item in items[:: len(items) // 32 + 1]:
        with suppress(Unreadable, OSError):
            source = item.load()
            sizes.append(source.shape[:2] if isinstance(source, np.ndarray) else open_image(source).size[::-1])
    heights, widths = zip(*sizes or [(SCRATCH_SIDE, SCRATCH_SIDE)], strict=True)
    return statistics.median_low(heights), statistics.median_low(widths)


def _image_size(asked: int | tuple[int, int] | None, original: tuple[int, int], pretrained: bool) -> tuple[int, int]:
    if not asked and not pretrained and max(original) <= SCRATCH_SIDE:
        return original
    asked = asked or (PRETRAINED_SIDE if pretrained else SCRATCH_SIDE)
    return (asked, asked) if isinstance(asked, int) else asked


def _write_arrays(images: list[DecodedImage], task: Task, cache: DecodedCache, folder: Path) -> None:
    channels = max(image.channels for image in images)
    header = {"descr": "|u1", "fortran_order": False, "shape": (len(images), *cache.size, channels)}
    # Written as a stream: a full disk then raises, where a memory map would kill the process.
    with (folder / "images.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        file.writelines(with_channels(cache.pixels(image), channels).tobytes() for image in images)
    np.save(folder / "labels.npy", task.encode([image.item.label for image in images]))


def _moments(pixels: np.ndarray) -> tuple[list[float], list[float]]:
    """Estimate each channel's mean and deviation from two million values. Rows are in hash order, so any will do."""
    sample = pixels[: 2 * 10**6 // pixels[0].size + 100].reshape(-1, pixels.shape[3]).T / 255
    return sample.mean(1).round(4).tolist(), sample.std(1).clip(min=0.01).round(4).tolist()
