"""How much work this computer has room for."""

import ctypes
import os
import platform
from contextlib import suppress
from pathlib import Path

import joblib

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4
CONTAINER_MEMORY = Path("/sys/fs/cgroup/memory.max")


def cores() -> int:
    """As far as a container's quota goes."""
    return joblib.cpu_count()


def cpu_workers(image_size: tuple[int, int]) -> int:
    """One for each core, as far as memory goes."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, ValueError):  # There is no container, or no limit.
        memory = min(memory, int(CONTAINER_MEMORY.read_text()))
    return max(1, min(cores(), memory // (2**30 * (4 if max(image_size) > 64 else 1))))


def keep_freed_memory() -> None:
    """glibc would hand each step's activations back to the kernel, and fault them in again for the next."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, 2**30)
