"""How much work this computer has room for."""

import ctypes
import math
import os
import platform
from contextlib import suppress
from pathlib import Path

import joblib

M_TRIM_THRESHOLD = -1  # These two are glibc's numbers for the options of `mallopt`.
M_MMAP_MAX = -4
CONTAINER_MEMORY = Path("/sys/fs/cgroup/memory.max")
MAX_LANES = 32  # Torch has only this many streams on a GPU, and lanes must not share one.
# For images up to a side: the lanes past which a GPU gains little, and the GiB that each may need.
GPU_LANES = [(32, 8, 1.5), (64, 8, 3), (128, 4, 4), (320, 2, 7), (math.inf, 1, 1)]


def cores() -> int:
    """Count the CPU cores that this process may use, within any container's quota."""
    return joblib.cpu_count()


def cpu_workers(image_size: tuple[int, int]) -> int:
    """Return how many trials the CPU should run at once: one for each core, limited by memory."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, ValueError):  # There is no container, or no limit.
        memory = min(memory, int(CONTAINER_MEMORY.read_text()))
    gibibytes_per_worker = 4 if max(image_size) > 64 else 1
    return max(1, min(cores(), memory // (2**30 * gibibytes_per_worker)))


def gpu_lanes(image_size: tuple[int, int], free_bytes: int) -> int:
    """Return how many trials one GPU should run at once."""
    side = math.sqrt(image_size[0] * image_size[1])
    useful, gibibytes = next((lanes, room) for largest, lanes, room in GPU_LANES if side <= largest)
    return max(1, min(useful, int(free_bytes / 2**30 / gibibytes)))


def keep_freed_memory() -> None:
    """Stop glibc from handing each step's activations back to the kernel, only to fault them in again for the next."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, 2**30)
