"""Disjoint, stratified, seeded splits in which an image, once placed, stays."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable

from spotsweep.data.dataset import SPLITS
from spotsweep.data.decoded import DecodedImage
from spotsweep.spec.config import Data

Dropped = list[tuple[str, str]]  # Names, with reasons.
RANK = {None: 0, "train": 1, "val": 2, "test": 3}


def make_splits(images: list[DecodedImage], data: Data, placed: dict[str, str]) -> tuple[list[DecodedImage], Dropped]:
    """Return the images to keep, each with its split set, and the others with reasons.

    Names, the size and the fit change neither what is kept nor where it goes.
    """
    carved = {"test": data.test_fraction, "val": data.val_fraction}
    named = {image.item.split for image in images} & carved.keys()
    carved = {split: fraction for split, fraction in carved.items() if split not in named}
    for image in images:
        earlier = placed.get(image.identity) or placed.get(f"group {image.item.group}")
        if image.item.split is None:
            image.item.split = earlier
        elif image.item.split == "train":  # It cannot join a split that the source names, as a copy of it may have.
            image.item.split = None if earlier in named else earlier
    dropped: Dropped = []
    images = _keep_most_held_out(images, lambda image: image.key, "is the same image as", dropped)
    images = _without_copies(images, named, dropped)
    if data.group_by:  # Only groups that the user asked for may cost images. Others are counted as leaks.
        images = _keep_most_held_out(images, _source_unit, "shares its group with", dropped)
    _carve(images, carved, data.split_seed)
    return images, dropped


def in_row_order(images: list[DecodedImage]) -> list[DecodedImage]:
    """Sort images by split, and within a split in an order that depends on neither names nor labels."""
    return sorted(images, key=lambda image: (SPLITS.index(str(image.item.split)), image.resized_hash, image.key))


def _unit(image: DecodedImage) -> str:
    """Name what must stay on one side of a split: the image's group, or else its copies."""
    return f"group {image.group}" if image.group else image.key


def _source_unit(image: DecodedImage) -> str:
    return f"group {image.item.group}" if image.item.group else image.key


def _sets(images: list[DecodedImage], key: Callable[[DecodedImage], str]) -> Iterable[list[DecodedImage]]:
    sets = defaultdict(list)
    for image in images:
        sets[key(image)].append(image)
    return sets.values()


def _alone_and_sets(
    images: list[DecodedImage], key: Callable[[DecodedImage], str]
) -> tuple[list[DecodedImage], Iterable[list[DecodedImage]]]:
    """Return the images whose key is their own, which are usually most, and the sets of those that share one."""
    counts = Counter(map(key, images))
    alone = [image for image in images if counts[key(image)] == 1]
    return alone, _sets([image for image in images if counts[key(image)] > 1], key)


def _keep_most_held_out(
    images: list[DecodedImage], key: Callable[[DecodedImage], str], relation: str, dropped: Dropped
) -> list[DecodedImage]:
    kept, sets = _alone_and_sets(images, key)
    for members in sets:
        top = max(members, key=lambda image: RANK[image.item.split])
        for image in members:
            if top.item.split in (None, "train", image.item.split):
                image.item.split = top.item.split
                kept.append(image)
            else:
                dropped.append((image.item.name, f"{relation} {top.item.name}, which is in {top.item.split}"))
    return kept


def _without_copies(images: list[DecodedImage], named: set[str | None], dropped: Dropped) -> list[DecodedImage]:
    """Held-out splits that the source names are left whole, so that scores on them can be compared."""
    kept, sets = _alone_and_sets(images, lambda image: image.key)
    for copies in sets:
        if copies[0].item.split in named:
            kept += copies
        elif len(labels := sorted({image.item.label for image in copies})) > 1:
            dropped += [(image.item.name, f"its copies have the labels {' and '.join(labels)}") for image in copies]
        else:
            first, *others = sorted(copies, key=lambda image: image.item.name)
            kept.append(first)
            dropped += [(image.item.name, f"is a copy of {first.item.name}") for image in others]
    return kept


def _carve(images: list[DecodedImage], fractions: dict[str, float], seed: int) -> None:
    """Place what is unplaced: each class fills its share of test, then of val, and the rest trains."""
    pool = [image for image in images if image.item.split in (None, "train", *fractions)]
    _follow_placed(pool)
    sizes = Counter(image.item.label for image in pool)
    have = Counter((image.item.split, image.item.label) for image in pool)
    new = sorted(
        _sets([image for image in pool if image.item.split is None], _unit),
        key=lambda unit: hashlib.sha256(f"{seed} {_unit(unit[0])}".encode()).digest(),
    )
    for unit in new:
        labels = [image.item.label for image in unit]
        rarest = _rarest_class(unit, sizes) if len(unit) > 1 else labels[0]
        split = "train"
        if all(have["train", label] for label in labels):  # Each class trains before any of it is held out.
            for name, fraction in fractions.items():
                held = have[name, rarest]
                if not held or held + labels.count(rarest) / 2 <= fraction * sizes[rarest]:
                    split = name
                    break
        for image in unit:
            image.item.split = split
            have[split, image.item.label] += 1


def _follow_placed(images: list[DecodedImage]) -> None:
    """Put a new image where its group already is. If that is in several splits, it joins the least held-out one."""
    for members in _sets([image for image in images if image.group], _unit):
        split = min(filter(None, (image.item.split for image in members)), key=SPLITS.index, default=None)
        for image in members:
            image.item.split = image.item.split or split


def _rarest_class(unit: list[DecodedImage], sizes: Counter[str]) -> str:
    """Among near-copies the pixels break a tie, so that the spelling of their labels does not matter."""

    def rarity(image: DecodedImage) -> tuple[int, str]:
        return sizes[image.item.label], image.item.label if image.item.group else image.key

    return min(unit, key=rarity).item.label
