"""The optimizers that torch lacks."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT


class Muon(Optimizer):
    """Orthogonalised Nesterov momentum (Jordan et al., 2024). torch's own takes no convolutions."""

    def __init__(self, params: ParamsT, lr: float, momentum: float | None, weight_decay: float | None) -> None:
        super().__init__(params, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay, "capturable": True})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group, weight, gradient in _with_gradients(self):
            if not (state := self.state[weight]):
                state["velocity"] = torch.zeros_like(weight)
            velocity = state["velocity"].lerp_(gradient, 1 - group["momentum"])
            update = orthogonalise(gradient.lerp(velocity, group["momentum"]).flatten(1))
            tallness = max(1, update.shape[0] / update.shape[1]) ** 0.5
            if group["weight_decay"]:
                weight.mul_(1 - group["lr"] * group["weight_decay"])
            step_size = torch.as_tensor(group["lr"] * tallness, device=weight.device)
            weight.addcmul_(update.reshape(weight.shape), step_size, value=-1)


def orthogonalise(matrix: Tensor) -> Tensor:
    """Five Newton-Schulz steps, which bring every singular value near 1. A GPU takes them in float16."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalise(matrix.T).T
    matrix = (matrix / matrix.norm().clamp(min=1e-7)).to(torch.float16 if matrix.is_cuda else matrix.dtype)
    for _ in range(5):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), matrix, beta=3.4445)
    return matrix


class FullMatrix(Optimizer):
    """Steps by (G + eps I)^(-1/2) g, where G sums (AdaGrad) or averages (RMSProp) the gradients' outer products."""

    MAX_PARAMETERS = 2_000  # Each step decomposes a square matrix of this side.
    EPSILON = 1e-8

    def __init__(self, params: ParamsT, lr: float, decay: float | None) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": 0.0})
        self._keep, self._add = (1.0, 1.0) if decay is None else (decay, 1 - decay)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        parts = list(_with_gradients(self))
        gradient = torch.cat([(grad + group["weight_decay"] * p).flatten() for group, p, grad in parts]).cpu().double()
        # Torch casts loaded state to its parameter's type, except under this key; G must stay in float64.
        outer = self.state[parts[0][1]].setdefault("step", gradient.new_zeros(len(gradient), len(gradient)))
        outer.addr_(gradient, gradient, beta=self._keep, alpha=self._add)
        values, vectors = torch.linalg.eigh(outer.nan_to_num(0, 0, 0))
        update = vectors @ (vectors.T @ gradient * (values.clamp(min=0) + self.EPSILON).rsqrt())
        for (group, parameter, _), piece in zip(parts, update.split([p.numel() for _, p, _ in parts]), strict=True):
            parameter.sub_(piece.view(parameter.shape).to(parameter), alpha=group["lr"])


def _with_gradients(optimizer: Optimizer) -> Iterator[tuple[dict[str, Any], Tensor, Tensor]]:
    for group in optimizer.param_groups:
        yield from ((group, parameter, parameter.grad) for parameter in group["params"] if parameter.grad is not None)
