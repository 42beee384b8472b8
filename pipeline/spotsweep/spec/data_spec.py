"""What a network must know of the data."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class DataSpec:
    """A network is built for these images: their shape, their classes and the statistics that normalise them."""

    channels: int
    size: tuple[int, int]
    classes: int
    mean: Sequence[float]
    std: Sequence[float]

    @property
    def chunk(self) -> int:
        """This many images are processed at once where the batch size is ours to choose."""
        return chunk_size(self.size)


def chunk_size(image_size: tuple[int, int], scale: int = 1) -> int:
    """Return a number of images that together hold about `scale` million pixels."""
    images = 2**20 * scale // (image_size[0] * image_size[1])
    return min(256 * scale, max(8, images))
