"""The groups that a split must not divide: those of the source, such as patients, and those of near-copies."""

from collections import defaultdict

import numpy as np

from spotsweep.data.copy_names import find_named_copies
from spotsweep.data.dataset import Manifest
from spotsweep.data.decoded import DecodedImage
from spotsweep.data.near_copies import HasThumbnails, find_near_copies
from spotsweep.formatting import counted
from spotsweep.tasks.base import Strata

# Near-copies may join a tenth of the units into one group, within these bounds. More are a chain of similar images.
LARGEST_SHARE = 0.1
LARGEST_GROUP = (6, 50)
MUCH_CLOSER = 0.25  # As a share of the median distance.

Unit = tuple[bool, str]  # Whether it is not a group of the source, and its name. The least unit names a group.


def assign_groups(images: list[DecodedImage], cache: HasThumbnails, strata: Strata = list) -> list[str]:
    """Set each image's `group`, and return notes on the near-copies.

    An image's unit is its group in the source, or else the copies that are named after it, or else itself. Pairs of
    near-copies then join units into groups.
    """
    by_key = {image.key: image for image in sorted(images, key=lambda image: image.item.group or "")}
    distinct = [by_key[key] for key in sorted(by_key)]  # In an order that depends on no name.
    if not distinct:
        return []
    originals = _named_originals(images, strata)

    def unit_of(image: DecodedImage) -> Unit:
        return (False, image.item.group) if image.item.group else (True, originals.get(image.key, image.key))

    pairs, distances = find_near_copies(distinct, cache)
    paired = [(distinct[first], distinct[second]) for first, second in pairs.tolist()]
    largest = int(np.clip(LARGEST_SHARE * len({image.item.group or image.key for image in distinct}), *LARGEST_GROUP))
    joined = _join([(unit_of(first), unit_of(second)) for first, second in paired], distances, largest)
    for image in images:
        unit = unit_of(image)
        is_copies, name = joined.get(unit, unit)
        if not is_copies:
            image.group = name
        elif unit in joined or image.key in originals:
            image.group = f"near-copies {name}"
    across_units = [image for pair in paired if unit_of(pair[0]) != unit_of(pair[1]) for image in pair]
    grouped = {image.key for image in across_units if unit_of(image) in joined} | originals.keys()
    ungrouped = {image.key for image in across_units} - grouped
    return _notes([by_key[key] for key in grouped], [by_key[key] for key in ungrouped])


def _named_originals(images: list[DecodedImage], strata: Strata) -> dict[str, str]:
    """Map the key of each named copy to the least key among its fellow copies."""
    originals: dict[str, str] = {}
    for copies in find_named_copies([image for image in images if not image.item.group], strata):
        keys = {image.key for image in copies}
        if len(keys) > 1:
            least = min(keys)
            originals |= {key: min(least, originals.get(key, least)) for key in keys}
    return originals


def _join(links: list[tuple[Unit, Unit]], distances: np.ndarray, largest: int) -> dict[Unit, Unit]:
    """Map each unit that is linked to another to the least unit of its connected component.

    A component of more than `largest` units is a chain of similar images. It keeps only the links that are much closer
    than is usual in it, until it has fallen apart.
    """
    units = sorted({unit for link in links for unit in link})
    numbers = {unit: number for number, unit in enumerate(units)}
    edges = np.array([(numbers[first], numbers[second]) for first, second in links], int).reshape(-1, 2)
    while True:
        components = _connected_components(len(units), edges)
        sizes = np.bincount(components)[components]
        in_chain = sizes[edges[:, 0]] > largest
        if not in_chain.any():
            return {units[number]: units[components[number]] for number in np.flatnonzero(sizes > 1)}
        keep = ~in_chain | (distances < MUCH_CLOSER * np.median(distances[in_chain]))
        edges = edges[keep]
        distances = distances[keep]


def _connected_components(count: int, edges: np.ndarray) -> np.ndarray:
    """Return the least node that each node is connected to. It runs in less time than SciPy takes to import."""
    least = np.arange(count)
    while True:
        ends = least[edges]
        updated = least[least]
        np.minimum.at(updated, ends.max(1), ends.min(1))
        if (updated == least).all():
            return least
        least = updated


def _notes(grouped: list[DecodedImage], ungrouped: list[DecodedImage]) -> list[str]:
    notes = []
    names = defaultdict(list)
    for image in sorted(grouped, key=lambda image: image.item.name):
        names[image.group].append(image.item.name)
    if names:
        example = " and ".join(max(names.values(), key=len)[:2])
        notes.append(
            f"{len(grouped):,} images are near-copies, in {counted(len(names), 'group')}, such as {example}. "
            "The splits that spotsweep makes keep each group together."
        )
    if ungrouped:
        example = min(image.item.name for image in ungrouped)
        notes.append(
            f"{len(ungrouped):,} images, such as {example}, resemble too many others to be grouped as near-copies. "
            "If they are related, as the frames of a video are, set data.group_by."
        )
    return notes


def notes_on_leaks(leaks: dict[str, list[int]], manifest: Manifest) -> list[str]:
    """Describe the rows that `Manifest.leaks` has found in each split."""
    earlier = {"val": "train", "test": "train or val"}
    outcome = {
        "val": "so the validation score may be too high",
        "test": "and the test score is also given without them",
    }
    notes = []
    for split, rows in leaks.items():
        example = min(manifest.names[row] for row in rows)
        notes.append(
            f"Leaks in {split}: {len(rows):,} of {manifest.splits.count(split):,} images, such as {example}, have a "
            f"near-copy or an image of their group in {earlier[split]}. They stay where they are, {outcome[split]}."
        )
    return notes
