"""Which device trains, and in what precision."""

import gc
import os
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from spotsweep.errors import BadInput


def devices(wanted: str) -> list[str]:
    """List every device of the wanted kind. `auto` means the first kind that this machine has."""
    found = {
        "cuda": [f"cuda:{index}" for index in range(torch.cuda.device_count())],
        "mps": ["mps"] if torch.backends.mps.is_available() else [],
        "cpu": ["cpu"],
    }
    if wanted == "auto":
        return found["cuda"] or found["mps"] or found["cpu"]
    if not found[wanted]:
        raise BadInput(f"train.device: this machine has no usable {wanted} device. Check its driver, or use cpu.")
    return found[wanted]


def claim_device(name: str, threads: int) -> torch.device:
    """Set this process up to train on a device, and raise if the device cannot compute."""
    device = torch.device(name)
    torch.set_num_threads(threads)
    torch.set_flush_denormal(True)  # A decayed moment would otherwise slow each step severalfold.
    if device.type == "cuda":
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"  # Deterministic matrix products need it.
        torch.cuda.set_device(device)
        torch.backends.cudnn.deterministic = True  # Autotuning stays off: it can take longer than a trial.
        torch.backends.cudnn.allow_tf32 = False  # Scores are measured in the float32 that the served model uses.
    torch.ones(1, device=device).add(1).item()
    return device


def free_gpu_memory() -> None:
    """Let the next trainer reuse the memory of earlier ones, which reference cycles hold on to."""
    if torch.cuda.is_initialized():
        gc.collect()


@contextmanager
def deterministic_kernels() -> Iterator[None]:
    """Within the block, torch picks kernels that give the same bits each time, and raises where it has none."""
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.set_deterministic_debug_mode("error")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode("default")


def half_precision(device: torch.device, suits_cpu: bool) -> torch.dtype | None:
    """Return the 16-bit type that speeds this kind of network up on this device, if there is one."""
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    if device.type == "cpu" and suits_cpu and torch.cpu.get_capabilities().get("avx512_bf16"):
        return torch.bfloat16
    return None


def seed_device(device: torch.device, seed: int) -> None:
    """Seed the generators of dropout and noise. Unlike `torch.manual_seed`, this is cheap enough for every step."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)
    elif device.type == "mps":
        torch.mps.manual_seed(seed)


def seed_python(seed: int) -> None:
    """Seed the generators outside torch that a user's code may draw from."""
    random.seed(seed)
    np.random.seed(seed)
