"""Whose fault an error in a trial is: the recipe's, the device's or the machine's."""

import errno
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from spotsweep.errors import DISK_FULL, DeviceFault, MachineFault, OutOfMemory, explain, first_line
from spotsweep.training import lanes

MACHINE_ERRNOS = (*DISK_FULL, errno.EIO, errno.EROFS, errno.ESTALE, errno.ENOTCONN, errno.ENFILE)
BROKEN_GPU = re.compile(r"uncorrectable (ECC|NVLink) error|devices? is/are busy or unavailable")
CUDA_ERROR = re.compile(r"CUDA (driver )?error|cuDNN (\w+ )?error|CUDNN_STATUS|CUBLAS_STATUS|unable to find an engine")
NO_MEMORY = re.compile(r"out of memory|can't allocate memory")


class Failed(Exception):
    """The recipe or the user's code is at fault, rather than the machine or the store."""


@contextmanager
def blaming_the_recipe() -> Iterator[None]:
    """Turn an error into Failed, unless it is a DeviceFault or a MachineFault."""
    try:
        yield
    except (DeviceFault, MachineFault):
        raise
    except BaseException as error:  # The user's code can raise SystemExit too.
        traceback.print_exc()
        raise _fault_behind(error) or _earlier_fault() or Failed(explain(error)) from None


def _fault_behind(error: BaseException) -> DeviceFault | MachineFault | None:
    text = str(error) if isinstance(error, RuntimeError) else ""
    if (isinstance(error, OSError) and error.errno in MACHINE_ERRNOS) or BROKEN_GPU.search(text):
        return MachineFault(first_line(error))
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or NO_MEMORY.search(text):
        return OutOfMemory()
    if isinstance(error, torch.AcceleratorError) or CUDA_ERROR.search(text):
        return DeviceFault(first_line(error))
    return None


def _earlier_fault() -> DeviceFault | None:
    """Ask the GPU whether it has failed. A CUDA error comes late, and in any disguise, to the next trial to use it."""
    try:
        lanes.wait_for_device()
    except RuntimeError as error:
        return DeviceFault(first_line(error))
    return None
