"""The optimizers that torch lacks."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT


class Muon(Optimizer):
    """Steps by orthogonalised Nesterov momentum (Jordan et al., 2024). Torch's own Muon takes no convolutions."""

    def __init__(self, params: ParamsT, lr: float, momentum: float | None, weight_decay: float | None) -> None:
        super().__init__(params, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay, "capturable": True})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group, weight, gradient in _with_gradients(self):
            state = self.state[weight]
            if not state:
                state["velocity"] = torch.zeros_like(weight)
            velocity = state["velocity"].lerp_(gradient, 1 - group["momentum"])
            nesterov = gradient.lerp(velocity, group["momentum"])
            update = orthogonalise(nesterov.flatten(1))
            aspect_scale = max(1, update.shape[0] / update.shape[1]) ** 0.5
            if group["weight_decay"]:
                weight.mul_(1 - group["lr"] * group["weight_decay"])
            step_size = torch.as_tensor(group["lr"] * aspect_scale, device=weight.device)
            weight.addcmul_(update.reshape(weight.shape), step_size, value=-1)


def orthogonalise(matrix: Tensor) -> Tensor:
    """Bring every singular value near 1 by five Newton-Schulz steps, which a GPU takes in float16."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalise(matrix.T).T
    dtype = torch.float16 if matrix.is_cuda else matrix.dtype
    matrix = (matrix / matrix.norm().clamp(min=1e-7)).to(dtype)
    for _ in range(5):
        gram = matrix @ matrix.T
        polynomial = torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        matrix = torch.addmm(matrix, polynomial, matrix, beta=3.4445)
    return matrix


class FullMatrix(Optimizer):
    """Steps by (G + eps I)^(-1/2) g, where G sums (AdaGrad) or averages (RMSProp) the gradients' outer products."""

    MAX_PARAMETERS = 2_000  # Each step decomposes a square matrix of this side.
    EPSILON = 1e-8

    def __init__(self, params: ParamsT, lr: float, decay: float | None) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": 0.0})
        self._old_share = 1.0 if decay is None else decay
        self._new_share = 1.0 if decay is None else 1 - decay

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        groups, parameters, gradients = [], [], []
        for group, parameter, gradient in _with_gradients(self):
            groups.append(group)
            parameters.append(parameter)
            gradients.append((gradient + group["weight_decay"] * parameter).flatten())
        gradient = torch.cat(gradients).cpu().double()
        update = self._precondition(gradient, self.state[parameters[0]])
        pieces = update.split([parameter.numel() for parameter in parameters])
        for group, parameter, piece in zip(groups, parameters, pieces, strict=True):
            parameter.sub_(piece.view(parameter.shape).to(parameter), alpha=group["lr"])

    def _precondition(self, gradient: Tensor, state: dict[str, Tensor]) -> Tensor:
        """Add the gradient's outer product to G, and return (G + eps I)^(-1/2) g."""
        # Torch casts loaded state to its parameter's type, except under this key; G must stay in float64.
        outer = state.setdefault("step", gradient.new_zeros(len(gradient), len(gradient)))
        outer.addr_(gradient, gradient, beta=self._old_share, alpha=self._new_share)
        values, vectors = torch.linalg.eigh(outer.nan_to_num(0, 0, 0))
        return vectors @ (vectors.T @ gradient * (values.clamp(min=0) + self.EPSILON).rsqrt())


def _with_gradients(optimizer: Optimizer) -> Iterator[tuple[dict[str, Any], Tensor, Tensor]]:
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if parameter.grad is not None:
                yield group, parameter, parameter.grad
