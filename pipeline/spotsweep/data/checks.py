"""Saying what makes decoded data unfit to train on."""

from spotsweep.errors import BadInput

SHRUNK_A_LOT = 8


def refuse_too_many(unreadable: list[tuple[str, str]], total: int) -> None:
    if len(unreadable) == total > 0 or len(unreadable) > max(5, total / 100):
        lines = "".join(f"\n  {name}: {reason}" for name, reason in sorted(unreadable)[:10])
        raise BadInput(
            f"data.source: {len(unreadable):,} of {total:,} images cannot be read. Fix or remove them:{lines}"
        )


def refuse_empty_splits(sizes: dict[str, int]) -> None:
    for split, size in sizes.items():
        if not size:
            raise BadInput(
                f"data.source: nothing is left for {split}. A class needs 3 different images, or groups. "
                "An image and its near-copies count as one."
            )


def notes_on_size(original: tuple[int, int], size: tuple[int, int]) -> list[str]:
    if max(original) < SHRUNK_A_LOT * max(size):
        return []
    return [
        f"Images of about {original[0]}x{original[1]} are shrunk to {size[0]}x{size[1]}. "
        "If small details decide the label, raise data.image_size."
    ]
