"""What a network must know of the data."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class DataSpec:
    channels: int
    size: tuple[int, int]
    classes: int
    mean: Sequence[float]
    std: Sequence[float]

    @property
    def chunk(self) -> int:
        """How many images to take at once where the batch size is ours to choose."""
        return chunk_size(self.size)


def chunk_size(image_size: tuple[int, int], scale: int = 1) -> int:
    """A number of images that hold about `scale` million pixels."""
    return min(256 * scale, max(8, 2**20 * scale // (image_size[0] * image_size[1])))
