"""Turning gradients into new weights: the optimizers, their learning rates, and float16's loss scaling."""

import warnings
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from spotsweep.training.network import Network
from spotsweep.training.optimizers import build_optimizers

KERNEL_CHOICES = ("fused", "foreach", "capturable")  # These suit a device, so they are not taken from a checkpoint.

warnings.filterwarnings("ignore", "This instance was constructed with capturable=True")


class WeightUpdate:
    """Steps a network's optimizers without waiting for the device.

    Where `is_capturable`, a step reads nothing from the host either, so a CUDA graph can replay it.
    """

    def __init__(self, network: Network, device: torch.device, files: Path, scales_loss: bool) -> None:
        self._device = device
        self._build_optimizers = partial(build_optimizers, network, files, fused=device.type in ("cpu", "cuda"))
        self.scaler = torch.amp.GradScaler("cuda" if device.type == "cuda" else "cpu", enabled=scales_loss)
        self._use(self._build_optimizers())

    def set_learning_rate(self, factor: float, factor_on_device: Tensor) -> None:
        """Set each parameter group's learning rate to its peak times a factor, which is given in both forms."""
        if self.is_capturable:
            torch.mul(self._peak_lrs_on_device, factor_on_device, out=self._lrs_on_device)
            return
        for group, peak in zip(self._groups(), self._peak_lrs, strict=True):
            group["lr"] = peak * factor

    def unscale_gradients(self) -> None:
        for optimizer in self.optimizers:
            self.scaler.unscale_(optimizer)

    def apply(self) -> None:
        for optimizer in self.optimizers:
            if self.scaler.is_enabled() and not optimizer.defaults.get("fused"):
                _drop_overflows(optimizer)
                optimizer.step()
            else:
                self.scaler.step(optimizer)
        self.scaler.update()

    def state_dict(self) -> dict[str, Any]:
        optimizers = [optimizer.state_dict() for optimizer in self.optimizers]
        return {"optimizers": optimizers, "scaler": self.scaler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if len(state["optimizers"]) < len(self.optimizers):
            # Version 0.2 gave a user's optimizer one learning rate for all the parameters.
            self._use(self._build_optimizers(boost=False))
        for optimizer, saved in zip(self.optimizers, state["optimizers"], strict=True):
            for group, saved_group in zip(optimizer.param_groups, saved["param_groups"], strict=True):
                saved_group.update({key: group[key] for key in KERNEL_CHOICES if key in group})
            optimizer.load_state_dict(saved)
            _restore_layout(optimizer)
        self._share_lrs()
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])

    def _use(self, optimizers: list[torch.optim.Optimizer]) -> None:
        self.optimizers = optimizers
        self.is_capturable = all(_takes_a_tensor_lr(group, self._device) for group in self._groups())
        self._peak_lrs = [float(group["lr"]) for group in self._groups()]
        # Eager steps take the same tensors as a graph does. Only then are the two bit for bit the same.
        self._peak_lrs_on_device = torch.tensor(self._peak_lrs, dtype=lr_dtype(self._device), device=self._device)
        self._lrs_on_device = torch.zeros_like(self._peak_lrs_on_device)
        self._share_lrs()

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def _share_lrs(self) -> None:
        """Make each parameter group read its learning rate from the tensor on the device."""
        if self.is_capturable:
            for group, lr in zip(self._groups(), self._lrs_on_device, strict=True):
                group.update(lr=lr, capturable=True)


def lr_dtype(device: torch.device) -> torch.dtype:
    """Return the type in which the device's optimizer kernels take a learning rate."""
    return torch.float64 if device.type == "cpu" else torch.float32


def _takes_a_tensor_lr(group: dict[str, Any], device: torch.device) -> bool:
    if device.type == "cuda":
        return bool(group.get("fused") or "capturable" in group)
    return device.type == "cpu" and bool(group.get("fused") or group.get("capturable"))


def _drop_overflows(optimizer: torch.optim.Optimizer) -> None:
    """Zero the gradient values that are not finite.

    Only a fused optimizer can skip its step after a float16 overflow without the host waiting to find out.
    """
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if parameter.grad is not None:
                parameter.grad.nan_to_num_(0, 0, 0)


def _restore_layout(optimizer: torch.optim.Optimizer) -> None:
    """Give each loaded moment the memory layout of its parameter.

    Fused kernels pair elements by their position in memory, and checkpoints keep no layout.
    """
    for parameter, moments in optimizer.state.items():
        for key, moment in moments.items():
            if isinstance(moment, Tensor) and moment.ndim == 4 and moment.shape == parameter.shape:
                moments[key] = torch.empty_like(parameter, dtype=moment.dtype).copy_(moment)
