"""Giving a stored sweep the rows of its manifest again, by whatever rules they were split."""

from collections import defaultdict
from copy import copy
from dataclasses import replace

from spotsweep.data.dataset import Manifest
from spotsweep.data.decoded import DecodedImage
from spotsweep.data.earlier import EarlierSplits
from spotsweep.data.listing import Item
from spotsweep.data.splits import Dropped, make_splits
from spotsweep.hashing import image_hash
from spotsweep.spec.config import Data


def read_in_eight_bits(items: list[Item]) -> None:
    """Read deep arrays as a sweep with no pixel range did. Its manifest knows them by those 8-bit pixels."""
    for item in items:
        if item.load_8bit:
            item.load = item.load_8bit
            item.load_8bit = None
            item.fingerprint += " in 8 bits"


def with_deep_arrays(placed: dict[str, str], images: list[DecodedImage]) -> dict[str, str]:
    """Add the placements of the deep arrays that earlier versions knew by their 8-bit pixels."""
    if not placed:
        return placed
    former = {image.identity: image_hash(image.item.load_8bit()) for image in images if image.item.load_8bit}
    return {identity: placed[was] for identity, was in former.items() if was in placed} | placed


def restore_splits(
    images: list[DecodedImage], data: Data, placed: dict[str, str], manifest: Manifest, earlier: EarlierSplits | None
) -> tuple[list[DecodedImage], Dropped] | None:
    """Return the manifest's rows in its order, and the other images with reasons. None if the data has changed."""
    rows = _find_rows(images, manifest)
    if rows is None or (data.group_by and _is_regrouped(rows, manifest)):
        return None
    copies = [replace(image, item=copy(image.item)) for image in images]  # Splitting changes the items.
    kept, dropped = make_splits(copies, data, placed | manifest.placements(), earlier)
    if _has_new_images(kept, rows, images):
        return None
    for image, split in zip(rows, manifest.splits, strict=True):
        image.item.split = split
    reasons = dict(dropped)
    used = set(map(id, rows))
    others = [image.item.name for image in images if id(image) not in used]
    return rows, [(name, reasons.get(name, "was left out as a copy when the sweep began")) for name in others]


def _find_rows(images: list[DecodedImage], manifest: Manifest) -> list[DecodedImage] | None:
    """Return the image of each row, or None if one is gone, altered, relabelled or moved to another split."""
    named = {image.item.split for image in images}
    unused: dict[tuple[str | None, ...], list[DecodedImage]] = defaultdict(list)
    for image in sorted(images, key=lambda image: image.item.name):
        unused[image.identity, image.item.label, image.item.split].append(image)
    rows = []
    for identity, label, group, split in manifest.rows():
        matches = unused[identity, label, split if split in named else "train"] or unused[identity, label, None]
        if not matches:
            return None
        in_the_group = (index for index, image in enumerate(matches) if image.item.group == group)
        rows.append(matches.pop(next(in_the_group, 0)))
    return rows


def _is_regrouped(rows: list[DecodedImage], manifest: Manifest) -> bool:
    """Whether one of the source's groups now spans several of the manifest's, which near-copies may have merged."""
    pairs = {(image.item.group, group) for image, group in zip(rows, manifest.groups, strict=True) if image.item.group}
    return len(pairs) > len(dict(pairs))


def _has_new_images(kept: list[DecodedImage], rows: list[DecodedImage], images: list[DecodedImage]) -> bool:
    """Whether an image is `kept` now that a sweep with these `rows` cannot have left out.

    Version 0.2.0 took images for copies if they matched once resized, and left them all out if their labels differed.
    Deep images that matched in 8 bits were taken for copies too.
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
