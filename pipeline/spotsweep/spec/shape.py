"""What a network must know of the data."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Shape:
    channels: int
    size: tuple[int, int]
    classes: int
    mean: Sequence[float]
    std: Sequence[float]

    @property
    def chunk(self) -> int:
        """How many images to take at once where the batch size is ours to choose."""
        return min(256, max(8, 2**20 // (self.size[0] * self.size[1])))
