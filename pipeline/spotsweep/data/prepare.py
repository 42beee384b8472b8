"""From a source to arrays in the cache, named by their contents."""

import re
import statistics
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from spotsweep.data.cache import FORMAT, Cache, Decoded, Progress
from spotsweep.data.dataset import SPLITS, Dataset, Manifest, Summary
from spotsweep.data.decode import Unreadable, open_image, with_channels
from spotsweep.data.listing import Item, Listing
from spotsweep.data.splits import make_splits
from spotsweep.errors import BadInput, suggest
from spotsweep.hashing import digest
from spotsweep.home import home
from spotsweep.spec.config import Data
from spotsweep.store import FolderStore

SCRATCH_SIDE = 64
PRETRAINED_SIDE = 224
SHRUNK_A_LOT = 8
MAX_CLASSES = 10_000


class Prepared(BaseModel):
    summary: Summary
    manifest: Manifest

    @property
    def dataset(self) -> Dataset:
        return Dataset(self.summary, home("cache", "data") / self.summary.hash)


def prepare(listing: Listing, data: Data, *, pretrained: bool, progress: Progress, placed: dict[str, str]) -> Prepared:
    """`placed` holds the placements of sweeps on earlier states of the same data, which are kept."""
    items = [(item.stamp, item.name, item.label, item.split, item.group) for item in listing.items]
    settings = data.model_dump(exclude={"balance", "positive"})
    key = digest(FORMAT, items, listing.unreadable, listing.notes, settings, pretrained, placed)
    index = FolderStore(home("cache", "prepared"))
    if (known := index.get(key)) and (prepared := Prepared.model_validate_json(known)).dataset.folder.exists():
        return prepared

    original = typical_size(listing.items)
    size = _image_size(data.image_size, original, pretrained)
    with Cache.open(size, data.fit) as cache:
        images, undecoded = cache.decode(listing.items, progress)
        unreadable = listing.unreadable + undecoded
        _refuse_too_many(unreadable, len(images) + len(unreadable))
        images, dropped = make_splits(images, data, placed)
        classes, counts = _count(images, listing.class_order)
        groups = [image.item.group or None for image in images]
        contents = digest(size, data.fit, classes, counts, groups, [(i.look, i.item.label) for i in images])
        folder = _write_arrays(contents, images, classes, size, cache)
    pixels = np.load(folder / "images.npy", mmap_mode="r")
    mean, std = _moments(pixels[: sum(counts["train"])])
    prepared = Prepared(
        summary=Summary(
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
            notes=listing.notes + _notes(original, size, classes, counts),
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
        index.put(key, prepared.model_dump_json().encode())
    return prepared


def typical_size(items: list[Item]) -> tuple[int, int]:
    """The median height and width of a sample."""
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


def _refuse_too_many(unreadable: list[tuple[str, str]], total: int) -> None:
    if len(unreadable) == total > 0 or len(unreadable) > max(5, total / 100):
        lines = "".join(f"\n  {name}: {reason}" for name, reason in unreadable[:10])
        raise BadInput(
            f"data.source: {len(unreadable):,} of {total:,} images cannot be read. Fix or remove them:{lines}"
        )


def _count(images: list[Decoded], order: list[str]) -> tuple[list[str], dict[str, list[int]]]:
    counts = Counter((image.item.split, image.item.label) for image in images)
    trained = {label for split, label in counts if split == "train"}
    classes = [label for label in order if label in trained] or sorted(trained, key=_naturally)
    if len(classes) > MAX_CLASSES:
        raise BadInput(f"data.source: has {len(classes):,} classes, over {MAX_CLASSES:,}. Check data.label_column.")
    for split, label in counts:
        if label not in trained:
            raise BadInput(
                f"data.source: the class {label!r} is in {split} but not in train. {suggest(label, classes)}"
            )
    if len(classes) < 2:
        found = f"only the class {classes[0]!r}" if classes else "no labelled images"
        raise BadInput(f"data.source: has {found}, once copies are removed. It takes two classes or more.")
    by_split = {split: [counts[split, label] for label in classes] for split in SPLITS}
    for split in SPLITS:
        if not any(by_split[split]):
            raise BadInput(f"data.source: nothing is left for {split}. A class needs 3 different images, or groups.")
    return classes, by_split


def _naturally(label: str) -> list[tuple[int, str]]:
    """Puts 2 before 10."""
    return [(int(part), part) if part.isdecimal() else (-1, part) for part in re.split(r"(\d+)", label)]


def _write_arrays(name: str, images: list[Decoded], classes: list[str], size: tuple[int, int], cache: Cache) -> Path:
    folder = home("cache", "data") / name
    if folder.exists():
        return folder
    channels, numbers = max(image.channels for image in images), {label: n for n, label in enumerate(classes)}
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        staging = Path(scratch, name)
        staging.mkdir()
        # Written as a stream: a full disk then raises, where a memory map would kill the process.
        with (staging / "images.npy").open("wb") as file:
            header = {"descr": "|u1", "fortran_order": False, "shape": (len(images), *size, channels)}
            np.lib.format.write_array_header_1_0(file, header)
            file.writelines(with_channels(cache.pixels(image), channels).tobytes() for image in images)
        np.save(staging / "labels.npy", np.array([numbers[image.item.label] for image in images], np.int64))
        groups: dict[str | int, int] = {}
        units = [groups.setdefault(image.item.group or row, len(groups)) for row, image in enumerate(images)]
        np.save(staging / "groups.npy", np.array(units, np.int64))
        with suppress(OSError):  # Another run got there first.
            staging.rename(folder)
    return folder


def _moments(pixels: np.ndarray) -> tuple[list[float], list[float]]:
    """From a sample of some two million values. The rows are in the order of their hashes, so any will do."""
    sample = pixels[: 2 * 10**6 // pixels[0].size + 100].reshape(-1, pixels.shape[3]).T / 255
    return sample.mean(1).round(4).tolist(), sample.std(1).clip(min=0.01).round(4).tolist()


def _notes(
    original: tuple[int, int], size: tuple[int, int], classes: list[str], counts: dict[str, list[int]]
) -> list[str]:
    notes = []
    if max(original) >= SHRUNK_A_LOT * max(size):
        notes.append(
            f"Images of about {original[0]}x{original[1]} are shrunk to {size[0]}x{size[1]}. "
            "If small details decide the class, raise data.image_size."
        )
    for split in ("val", "test"):
        if absent := [label for label, count in zip(classes, counts[split], strict=True) if not count]:
            notes.append(f"{split} has no image of {', '.join(absent[:5])}{' and others' * (len(absent) > 5)}.")
    return notes
