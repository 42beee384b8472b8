"""Disjoint, stratified, seeded splits in which an image, once placed, stays."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable

from spotsweep.data.dataset import SPLITS
from spotsweep.data.decoded import DecodedImage
from spotsweep.data.earlier import EarlierSplits, least_held_out
from spotsweep.data.earlier_images import earlier_split_by_key
from spotsweep.spec.config import Data
from spotsweep.tasks.base import Strata
from spotsweep.tasks.registry import TASKS

Dropped = list[tuple[str, str]]  # Names, with reasons.
RANK = {None: 0, "train": 1, "val": 2, "test": 3}


def make_splits(
    images: list[DecodedImage], data: Data, placed: dict[str, str], earlier: EarlierSplits | None = None
) -> tuple[list[DecodedImage], Dropped]:
    """Return the images to keep, each with its split set, and the others with reasons.

    Names, the size and the fit change neither what is kept nor where it goes. The splits of `earlier` sweeps
    overrule those of the source, and those that were `placed` do not.
    """
    carved = {"test": data.test_fraction, "val": data.val_fraction}
    named = {image.item.split for image in images} & carved.keys()
    carved = {split: fraction for split, fraction in carved.items() if split not in named}
    for image in images:
        split = placed.get(image.identity) or placed.get(f"group {image.item.group}")
        if image.item.split is None:
            image.item.split = split
        elif image.item.split == "train":  # It cannot join a split that the source names, as a copy of it may have.
            image.item.split = None if split in named else split
    dropped: Dropped = []
    if earlier:
        images = _keep_earlier_splits(images, earlier, named, bool(data.group_by), dropped)
    if earlier and earlier.test_is_halved:  # Otherwise the new images would all go to fill the halves up.
        carved = {split: fraction / 2 for split, fraction in carved.items()}
    images = _keep_most_held_out(images, lambda image: image.key, "is the same image as", dropped)
    images = _without_copies(images, named, dropped)
    if data.group_by:  # Only groups that the user asked for may cost images. Others are counted as leaks.
        images = _keep_most_held_out(images, _source_unit, "shares its group with", dropped)
    _carve(images, carved, data.split_seed, TASKS[str(data.task)].strata)
    return images, dropped


def _keep_earlier_splits(
    images: list[DecodedImage], earlier: EarlierSplits, named: set[str | None], by_groups: bool, dropped: Dropped
) -> list[DecodedImage]:
    """Give the known images their earlier splits, and the new ones those of their groups.

    With `by_groups`, a group that the earlier splits divide goes whole to the least held-out of them.
    """
    known = earlier_split_by_key(images, earlier)
    for members in _sets([image for image in images if image.group], _unit):
        splits = [known.get(image.key) for image in members]
        splits += [earlier.groups.get(image.item.group) for image in members if image.item.group]
        if split := least_held_out(splits):
            _join_group(members, split, known, split in named, by_groups)
    kept = [image for image in images if image.key not in known]
    for copies in _sets([image for image in images if image.key in known], lambda image: image.key):
        kept += _moved_to(known[copies[0].key], copies, named, dropped)
    return kept


def _join_group(
    members: list[DecodedImage], split: str, known: dict[str, str], is_named: bool, by_groups: bool
) -> None:
    """Put a group's new images in its earlier split. With `by_groups`, its `known` images are bound there too."""
    for image in members:
        is_bound = by_groups and image.item.group
        # As in any sweep, such an image is left out later, so that a split which the source names stays as it is.
        will_be_dropped = is_bound and is_named and RANK[image.item.split] < RANK[split]
        if image.key in known and is_bound:
            known[image.key] = split
        elif image.key not in known and not will_be_dropped:
            image.item.split = split


def _moved_to(split: str, copies: list[DecodedImage], named: set[str | None], dropped: Dropped) -> list[DecodedImage]:
    """Put an image's copies in a split. If the source names that split and has some of them there, keep only those."""
    there = [image for image in copies if image.item.split == split]
    if split in named and there:
        reason = f"is the same image as {there[0].item.name}, which is in {split}"
        dropped += [(image.item.name, reason) for image in copies if image.item.split != split]
        return there
    for image in copies:
        image.item.split = split
    return copies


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


def _carve(images: list[DecodedImage], fractions: dict[str, float], seed: int, strata: Strata) -> None:
    """Place what is unplaced: each stratum fills its share of test, then of val, and the rest trains."""
    pool = [image for image in images if image.item.split in (None, "train", *fractions)]
    _follow_placed(pool)
    labels = [image.item.label for image in pool]
    stratum_of = dict(zip(labels, strata(labels), strict=True))
    sizes = Counter(stratum_of[label] for label in labels)
    have = Counter((image.item.split, stratum_of[image.item.label]) for image in pool)
    new = sorted(
        _sets([image for image in pool if image.item.split is None], _unit),
        key=lambda unit: hashlib.sha256(f"{seed} {_unit(unit[0])}".encode()).digest(),
    )
    for unit in new:
        own = [stratum_of[image.item.label] for image in unit]
        rarest = _rarest_stratum(unit, own, sizes) if len(unit) > 1 else own[0]
        split = "train"
        if all(have["train", stratum] for stratum in own):  # Each stratum trains before any of it is held out.
            for name, fraction in fractions.items():
                held = have[name, rarest]
                if not held or held + own.count(rarest) / 2 <= fraction * sizes[rarest]:
                    split = name
                    break
        for image in unit:
            image.item.split = split
            have[split, stratum_of[image.item.label]] += 1


def _follow_placed(images: list[DecodedImage]) -> None:
    """Put a new image where its group already is. If that is in several splits, it joins the least held-out one."""
    for members in _sets([image for image in images if image.group], _unit):
        split = least_held_out(image.item.split for image in members)
        for image in members:
            image.item.split = image.item.split or split


def _rarest_stratum(unit: list[DecodedImage], strata: list[str], sizes: Counter[str]) -> str:
    """Among near-copies the pixels break a tie, so that the spelling of their labels does not matter."""

    def rarity(index: int) -> tuple[int, str]:
        return sizes[strata[index]], strata[index] if unit[index].item.group else unit[index].key

    return strata[min(range(len(unit)), key=rarity)]
