"""Getting batches of uint8 images to the device."""

import warnings
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from spotsweep.spec.data_spec import chunk_size

RESIDENT_SHARE = 0.3  # Of the GPU's free memory.
PREFETCHED = 4


class Images:
    """One split. It lives on a GPU that has room, and is otherwise read from its memory map, ahead of need."""

    def __init__(self, pixels: np.ndarray, labels: np.ndarray, device: torch.device) -> None:
        self.labels, self.device = np.array(labels), device
        with warnings.catch_warnings(action="ignore"):  # The map is read-only, and we only read it.
            self._pixels = torch.from_numpy(pixels)
        if device.type == "meta" or (
            device.type == "cuda" and pixels.nbytes < RESIDENT_SHARE * torch.cuda.mem_get_info(device)[0]
        ):
            self._pixels = self._pixels.to(device)
        self.is_resident = self._pixels.device.type == device.type

    def __len__(self) -> int:
        return len(self.labels)

    def gather(self, rows: Tensor) -> Tensor:
        """These rows of a resident split."""
        return self._pixels.index_select(0, rows)

    def chunks(self, count: int) -> list[slice]:
        """The first `count` images, in slices for a pass that needs no gradients. A GPU needs more to keep it busy."""
        height, width = self._pixels.shape[1:3]
        return slice_batches(count, chunk_size((height, width), scale=4 if self.device.type == "cuda" else 1))

    def take(self, rows: np.ndarray) -> Tensor:
        """As a network takes them."""
        (pixels,) = self.batches(rows, [slice(None)])
        return to_float(pixels)

    def batches(self, rows: np.ndarray, batch_slices: Sequence[slice]) -> Iterator[Tensor]:
        """For each slice_batches of `rows`, its images as (image, height, width, channel)."""
        indices = torch.from_numpy(rows).to(self._pixels.device)
        if self.is_resident:
            yield from (self.gather(indices[slice_batches]) for slice_batches in batch_slices)
            return
        with ThreadPoolExecutor(PREFETCHED) as threads:
            ahead: deque[Future[Tensor]] = deque()
            for index in range(len(batch_slices)):
                for slice_batches in batch_slices[index + len(ahead) : index + PREFETCHED]:
                    ahead.append(threads.submit(self._read, indices[slice_batches]))
                yield ahead.popleft().result().to(self.device, non_blocking=self.device.type == "cuda")

    def _read(self, indices: Tensor) -> Tensor:
        pixels = self._pixels.index_select(0, indices)
        return pixels.pin_memory() if self.device.type == "cuda" else pixels


def slice_batches(count: int, size: int) -> list[slice]:
    """Slices of `size`. A last one of one image, on which batch norm would fail, joins the one before."""
    starts = list(range(0, count - 1 if size > 1 and count > 1 else count, size))
    return [slice(start, stop) for start, stop in zip(starts, [*starts[1:], count], strict=True)]


def to_float(pixels: Tensor) -> Tensor:
    """(image, channel, height, width) from 0 to 1, still channels-last in memory."""
    return pixels.permute(0, 3, 1, 2).float().mul_(1 / 255)
