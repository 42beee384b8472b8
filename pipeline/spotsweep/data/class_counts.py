"""Counting the classes, and saying what makes data unfit to train on."""

import re
from collections import Counter

from spotsweep.data.dataset import SPLITS
from spotsweep.data.decoded import DecodedImage
from spotsweep.errors import BadInput, suggest

SHRUNK_A_LOT = 8
MAX_CLASSES = 10_000

ClassCounts = dict[str, list[int]]  # For each split, by class.


def refuse_too_many(unreadable: list[tuple[str, str]], total: int) -> None:
    if len(unreadable) == total > 0 or len(unreadable) > max(5, total / 100):
        lines = "".join(f"\n  {name}: {reason}" for name, reason in sorted(unreadable)[:10])
        raise BadInput(
            f"data.source: {len(unreadable):,} of {total:,} images cannot be read. Fix or remove them:{lines}"
        )


def count_classes(images: list[DecodedImage], order: list[str]) -> tuple[list[str], ClassCounts]:
    """Return the classes and their counts. Raise if they cannot be trained, validated and tested on."""
    counts = Counter((image.item.split, image.item.label) for image in images)
    trained = {label for split, label in counts if split == "train"}
    classes = [label for label in order if label in trained] or sorted(trained, key=_naturally)
    if len(classes) > MAX_CLASSES:
        raise BadInput(f"data.source: has {len(classes):,} classes, over {MAX_CLASSES:,}. Check data.label_column.")
    for split, label in counts:
        if label not in trained:
            advice = suggest(label, classes)
            raise BadInput(f"data.source: the class {label!r} is in {split} but not in train. {advice}")
    if len(classes) < 2:
        found = f"only the class {classes[0]!r}" if classes else "no labelled images"
        raise BadInput(f"data.source: has {found}, once copies are removed. It takes two classes or more.")
    by_split = {split: [counts[split, label] for label in classes] for split in SPLITS}
    for split in SPLITS:
        if not any(by_split[split]):
            raise BadInput(
                f"data.source: nothing is left for {split}. A class needs 3 different images, or groups. "
                "An image and its near-copies count as one."
            )
    return classes, by_split


def _naturally(label: str) -> list[tuple[int, str]]:
    """Return a sort key that puts 2 before 10."""
    return [(int(part), part) if part.isdecimal() else (-1, part) for part in re.split(r"(\d+)", label)]


def notes_on(original: tuple[int, int], size: tuple[int, int], classes: list[str], counts: ClassCounts) -> list[str]:
    notes = []
    if max(original) >= SHRUNK_A_LOT * max(size):
        notes.append(
            f"Images of about {original[0]}x{original[1]} are shrunk to {size[0]}x{size[1]}. "
            "If small details decide the class, raise data.image_size."
        )
    for split in ("val", "test"):
        if absent := [label for label, count in zip(classes, counts[split], strict=True) if not count]:
            others = " and others" if len(absent) > 5 else ""
            notes.append(f"{split} has no image of {', '.join(absent[:5])}{others}.")
    return notes
