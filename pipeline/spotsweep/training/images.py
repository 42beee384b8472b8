"""Getting batches of uint8 images to the device."""

import warnings
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from spotsweep.spec.data_spec import chunk_size

RESIDENT_SHARE = 0.3  # A split lives on the GPU if it takes less than this share of the free memory.
PREFETCHED_BATCHES = 4


class Images:
    """Holds one split. It lives on a GPU that has room, and is otherwise prefetched from its memory map."""

    def __init__(self, pixels: np.ndarray, labels: np.ndarray, device: torch.device) -> None:
        self.labels = np.array(labels)
        self.device = device
        with warnings.catch_warnings(action="ignore"):  # The map is read-only, and we only read it.
            self._pixels = torch.from_numpy(pixels)
        fits_on_gpu = device.type == "cuda" and pixels.nbytes < RESIDENT_SHARE * torch.cuda.mem_get_info(device)[0]
        if fits_on_gpu or device.type == "meta":
            self._pixels = self._pixels.to(device)
        self.is_resident = self._pixels.device.type == device.type

    def __len__(self) -> int:
        return len(self.labels)

    def gather(self, rows: Tensor) -> Tensor:
        """Return these rows of a split that is resident on the device."""
        return self._pixels.index_select(0, rows)

    def chunks(self, count: int) -> list[slice]:
        """Slice the first `count` images for a pass without gradients."""
        height, width = self._pixels.shape[1:3]
        return slice_batches(count, inference_batch_size((height, width), self.device))

    def take(self, rows: np.ndarray) -> Tensor:
        """Return these rows as the float images that a network takes."""
        (pixels,) = self.batches(rows, [slice(None)])
        return to_float(pixels)

    def batches(self, rows: np.ndarray, batch_slices: Sequence[slice]) -> Iterator[Tensor]:
        """Yield the images of each slice of `rows`, as (image, height, width, channel)."""
        indices = torch.from_numpy(rows).to(self._pixels.device)
        if self.is_resident:
            yield from (self.gather(indices[batch]) for batch in batch_slices)
            return
        with ThreadPoolExecutor(PREFETCHED_BATCHES) as threads:
            ahead: deque[Future[Tensor]] = deque()
            for index in range(len(batch_slices)):
                for batch in batch_slices[index + len(ahead) : index + PREFETCHED_BATCHES]:
                    ahead.append(threads.submit(self._read, indices[batch]))
                yield ahead.popleft().result().to(self.device, non_blocking=self.device.type == "cuda")

    def _read(self, indices: Tensor) -> Tensor:
        pixels = self._pixels.index_select(0, indices)
        return pixels.pin_memory() if self.device.type == "cuda" else pixels


def inference_batch_size(image_size: tuple[int, int], device: torch.device) -> int:
    """Return how many images a pass without gradients takes at once. A GPU needs more to keep it busy."""
    return chunk_size(image_size, scale=4 if device.type == "cuda" else 1)


def slice_batches(count: int, size: int) -> list[slice]:
    """Return slices of `size`. A last slice of one image, on which batch norm would fail, joins the one before."""
    start_limit = count - 1 if size > 1 and count > 1 else count
    starts = list(range(0, start_limit, size))
    return [slice(start, stop) for start, stop in zip(starts, [*starts[1:], count], strict=True)]


def to_float(pixels: Tensor) -> Tensor:
    """Convert pixels to (image, channel, height, width) values from 0 to 1, still channels-last in memory."""
    return pixels.permute(0, 3, 1, 2).float().mul_(1 / 255)
