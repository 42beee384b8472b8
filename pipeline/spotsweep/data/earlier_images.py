"""Recognising the images that earlier sweeps had, whatever their names and labels are now."""

from collections import defaultdict
from pathlib import PurePath

from spotsweep.data.decoded import DecodedImage
from spotsweep.data.earlier import EarlierSplits, file_stem, least_held_out
from spotsweep.data.listing import is_image
from spotsweep.formatting import counted
from spotsweep.spec.config import Data


def earlier_split_by_key(images: list[DecodedImage], earlier: EarlierSplits) -> dict[str, str]:
    """Return the split of each image that an earlier sweep had, or had a copy of, by the image's key.

    A file that has taken the name of one that is gone counts as that image, saved again.
    """
    present = {image.identity for image in images}
    by_key = defaultdict(list)
    for image in images:
        by_key[image.key].append(image)
    splits = {}
    for key, copies in by_key.items():
        identities = [image.identity for image in copies if image.identity in earlier.images]
        if not identities:
            stems = [file_stem(image.item.name) for image in copies if is_image(PurePath(image.item.name))]
            identities = list({earlier.identities.get(stem, "") for stem in stems} - present)
        if split := least_held_out(map(earlier.images.get, identities)):
            splits[key] = split
    return splits


def notes_on_earlier_splits(images: list[DecodedImage], earlier: EarlierSplits, data: Data) -> list[str]:
    """Say how many images are new, and where the earlier splits are contradicted. Call this before splitting."""
    known = earlier_split_by_key(images, earlier)
    new = len({image.key for image in images} - known.keys())
    notes = [f"{counted(len(known), 'image')} keep their earlier splits, and {new:,} are new."]
    held_out = [image for image in images if image.key in known and image.item.split in ("val", "test")]
    if overruled := [image.item.name for image in held_out if image.item.split != known[image.key]]:
        notes.append(
            f"The source holds out {counted(len(overruled), 'image')} that the earlier sweep had in another split, "
            f"such as {min(overruled)}. The earlier split counts, so that nothing it learnt from is tested on."
        )
    placements = {(image.item.group, known[image.key]) for image in images if image.item.group and image.key in known}
    if data.group_by and len(placements) > len(dict(placements)):
        notes.append(
            "The earlier splits divide some groups of data.group_by. Each of those now goes whole to train, or to val "
            "if none of it was trained on. To split all the groups afresh, name no earlier sweep."
        )
    return notes
