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
    """It never waits for the device. Where `is_capturable`, it reads nothing from the host either."""

    def __init__(self, network: Network, device: torch.device, files: Path, scales_loss: bool) -> None:
        self._device = device
        self._build_optimizers = partial(build_optimizers, network, files, fused=device.type in ("cpu", "cuda"))
        self.scaler = torch.amp.GradScaler("cuda" if device.type == "cuda" else "cpu", enabled=scales_loss)
        self._use(self._build_optimizers())

    def _use(self, optimizers: list[torch.optim.Optimizer]) -> None:
        self.optimizers = optimizers
        self.is_capturable = all(_takes_a_tensor_rate(group, self._device) for group in self._groups())
        self._peaks = [float(group["lr"]) for group in self._groups()]
        # Eager steps take the same tensors as a graph does. Only then are the two bit for bit the same.
        self._peak_rates = torch.tensor(self._peaks, dtype=rate_type(self._device), device=self._device)
        self._rates = torch.zeros_like(self._peak_rates)
        self._share_rates()

    def set_learning_rate(self, factor: float, factor_on_device: Tensor) -> None:
        """Set each parameter group's learning rate to its peak times a factor, which is given in both forms."""
        if self.is_capturable:
            torch.mul(self._peak_rates, factor_on_device, out=self._rates)
            return
        for group, peak in zip(self._groups(), self._peaks, strict=True):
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
        return {"optimizers": [each.state_dict() for each in self.optimizers], "scaler": self.scaler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if len(state["optimizers"]) < len(self.optimizers):  # Version 0.2 gave a user's optimizer one rate for all.
            self._use(self._build_optimizers(boost=False))
        for optimizer, saved in zip(self.optimizers, state["optimizers"], strict=True):
            for group, saved_group in zip(optimizer.param_groups, saved["param_groups"], strict=True):
                saved_group.update({key: group[key] for key in KERNEL_CHOICES if key in group})
            optimizer.load_state_dict(saved)
            _restore_layout(optimizer)
        self._share_rates()
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def _share_rates(self) -> None:
        if self.is_capturable:
            for group, rate in zip(self._groups(), self._rates, strict=True):
                group.update(lr=rate, capturable=True)


def rate_type(device: torch.device) -> torch.dtype:
    """The type in which the device's optimizer kernels take a learning rate."""
    return torch.float64 if device.type == "cpu" else torch.float32


def _takes_a_tensor_rate(group: dict[str, Any], device: torch.device) -> bool:
    if device.type == "cuda":
        return bool(group.get("fused") or "capturable" in group)
    return device.type == "cpu" and bool(group.get("fused") or group.get("capturable"))


def _drop_overflows(optimizer: torch.optim.Optimizer) -> None:
    """Only a fused optimizer can skip its step after a float16 overflow without the host waiting to find out."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if parameter.grad is not None:
                parameter.grad.nan_to_num_(0, 0, 0)


def _restore_layout(optimizer: torch.optim.Optimizer) -> None:
    """Fused kernels pair elements by their place in memory, and checkpoints keep no layout."""
    for parameter, moments in optimizer.state.items():
        for key, moment in moments.items():
            if isinstance(moment, Tensor) and moment.ndim == 4 and moment.shape == parameter.shape:
                moments[key] = torch.empty_like(parameter, dtype=moment.dtype).copy_(moment)
