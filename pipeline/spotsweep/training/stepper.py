"""One step of gradient descent."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from spotsweep.training import augment
from spotsweep.training.device import half_precision
from spotsweep.training.graph import Graphed
from spotsweep.training.images import to_float
from spotsweep.training.network import Network
from spotsweep.training.optimizers import build_optimizers
from spotsweep.training.regularize import WeightRegularizer, summed_loss

# uint8 images, or a frozen backbone's features, with what was drawn for each.
Chunk = tuple[Tensor, dict[str, Tensor]]


class Stepper:
    """Never waits for the device, except to check a float16 step for overflow."""

    def __init__(self, network: Network, device: torch.device, files: Path) -> None:
        self._network, self._device = network, device
        self._regularizer = WeightRegularizer(network.recipe.regularize, network.weights())
        self._optimizers = build_optimizers(network, files, fused=device.type in ("cpu", "cuda"))
        self._peaks = [group["lr"] for group in self._groups()]
        self._parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
        train = network.recipe.train
        mixed = train.precision == "mixed"
        self._half = half_precision(device, network.suits_cpu_bfloat16) if mixed else None
        self._scaler = torch.amp.GradScaler(enabled=self._half == torch.float16)
        self._graphed: Graphed | None = None
        # A graph needs its learning rate as a tensor, and must not wait to check for overflow.
        is_fused = all(group.get("fused") for group in self._groups())
        if train.cuda_graph and device.type == "cuda" and is_fused and not self._scaler.is_enabled():
            self._rates = torch.zeros(len(self._peaks), device=device)
            self._graphed = Graphed(lambda inputs, draws: self._descend([(inputs, draws)], len(inputs)))

    def step(self, chunks: Iterable[Chunk], count: int, lr_factor: float) -> Tensor:
        """Descend the mean loss of the `count` images in the chunks, and return their summed loss."""
        if self._graphed and self._network.recipe.train.batch_size != "full":
            for group, peak, rate in zip(self._groups(), self._peaks, self._rates, strict=True):
                group.update(lr=rate.fill_(peak * lr_factor), capturable=True)
            return self._graphed(*next(iter(chunks)))
        for group, peak in zip(self._groups(), self._peaks, strict=True):
            group["lr"] = peak * lr_factor
        return self._descend(chunks, count)

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._optimizers for group in optimizer.param_groups]

    def _descend(self, chunks: Iterable[Chunk], count: int) -> Tensor:
        for parameter in self._parameters:
            parameter.grad = None
        with self._regularizer.noise():
            first, *others = (self._backward(inputs, draws, count) for inputs, draws in chunks)
        for optimizer in self._optimizers:
            self._scaler.unscale_(optimizer)
        self._regularizer.add_penalties()
        for optimizer in self._optimizers:
            self._scaler.step(optimizer)
        self._scaler.update()
        return sum(others, first)

    def _backward(self, inputs: Tensor, draws: dict[str, Tensor], count: int) -> Tensor:
        if inputs.dtype == torch.uint8:
            images = augment.apply(to_float(inputs), draws)
            with torch.autocast("cuda" if self._device.type == "cuda" else "cpu", self._half, enabled=bool(self._half)):
                logits = self._network(images)
        else:
            logits = self._network.classifier()(inputs)
        loss = summed_loss(logits, draws, self._network.recipe.regularize.label_smoothing)
        self._scaler.scale(loss / count).backward()
        return loss.detach()

    def state_dict(self) -> dict[str, Any]:
        return {"optimizers": [each.state_dict() for each in self._optimizers], "scaler": self._scaler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for optimizer, saved in zip(self._optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(saved)
            # Fused kernels pair elements by their place in memory, and checkpoints keep no layout.
            for parameter, moments in optimizer.state.items():
                for key, moment in moments.items():
                    if isinstance(moment, Tensor) and moment.ndim == 4 and moment.shape == parameter.shape:
                        moments[key] = torch.empty_like(parameter, dtype=moment.dtype).copy_(moment)
        if state["scaler"]:
            self._scaler.load_state_dict(state["scaler"])
