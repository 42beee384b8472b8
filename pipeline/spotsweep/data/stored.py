"""Giving a stored sweep the rows of its manifest again, by whatever rules they were split."""

from collections import defaultdict, deque

from spotsweep.data.dataset import Manifest
from spotsweep.data.decoded import DecodedImage
from spotsweep.data.splits import Dropped, make_splits
from spotsweep.spec.config import Data


def restore_splits(
    images: list[DecodedImage], data: Data, placed: dict[str, str], manifest: Manifest
) -> tuple[list[DecodedImage], Dropped]:
    """Return the manifest's rows, in its order. If the data has changed, the remaining images keep their splits."""
    rows = _find_rows(images, manifest)
    kept, dropped = make_splits(images, data, placed | manifest.placements())
    if rows is None or _has_new_images(kept, rows, images):
        return kept, dropped
    for image, split in zip(rows, manifest.splits, strict=True):
        image.item.split = split
    reasons = dict(dropped)
    used = set(map(id, rows))
    others = [image.item.name for image in images if id(image) not in used]
    return rows, [(name, reasons.get(name, "was left out as a copy when the sweep began")) for name in others]


def _find_rows(images: list[DecodedImage], manifest: Manifest) -> list[DecodedImage] | None:
    """Return the image of each row, or None if one is gone, altered, relabelled or moved to another split."""
    named = {image.item.split for image in images}
    unused: dict[tuple[str | None, ...], deque[DecodedImage]] = defaultdict(deque)
    for image in sorted(images, key=lambda image: image.item.name):
        unused[image.identity, image.item.label, image.item.group or None, image.item.split].append(image)
    rows = []
    for *facts, split in manifest.rows():
        if not (matches := unused[*facts, split if split in named else "train"] or unused[*facts, None]):
            return None
        rows.append(matches.popleft())
    return rows


def _has_new_images(kept: list[DecodedImage], rows: list[DecodedImage], images: list[DecodedImage]) -> bool:
    """Whether an image is `kept` now that a sweep with these `rows` cannot have left out.

    Version 0.2.0 took images for copies if they matched once resized, and left them all out if their labels differed.
    """
    labels = defaultdict(set)
    for image in images:
        labels[image.resized_hash].add(image.item.label)
    keys = {image.key for image in rows}
    resized_hashes = {image.resized_hash for image in rows}
    return any(
        image.key not in keys and image.resized_hash not in resized_hashes and len(labels[image.resized_hash]) == 1
        for image in kept
    )
