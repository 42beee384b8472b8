"""The shape of the loss around a set of weights, by Hessian-vector products."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd import grad

from spotsweep.watchdog import heartbeat

MAX_ITERATIONS = 20
TOLERANCE = 1e-4  # With a looser one, Lanczos often stops at the second eigenvalue.


def curvature(loss: Tensor, parameters: Sequence[Tensor]) -> dict[str, float | None]:
    """The gradient's norm, the Hessian's top eigenvalue, and the best step g'g / g'Hg, which is None if unbounded."""

    def flat(output: Tensor, create_graph: bool = False) -> Tensor:
        parts = grad(output, parameters, retain_graph=True, materialize_grads=True, create_graph=create_graph)
        return torch.cat([part.flatten() for part in parts])

    gradient = flat(loss, create_graph=True)
    norm = gradient.detach().norm().item()
    if not norm:
        return {"gradient_norm": 0.0, "top_eigenvalue": None, "optimal_step": None}
    # Lanczos from the gradient. Unlike power iteration, it is not drawn to a large negative eigenvalue.
    vector, previous = gradient.detach() / norm, torch.zeros_like(gradient)
    tridiagonal, top, beta = torch.zeros(MAX_ITERATIONS + 1, MAX_ITERATIONS + 1, dtype=torch.float64), 0.0, 0.0
    for index in range(MAX_ITERATIONS):
        heartbeat()
        product = flat(gradient @ vector)
        alpha = tridiagonal[index, index] = (product @ vector).item()
        residual = product - alpha * vector - beta * previous
        beta = residual.norm().item()
        values, vectors = torch.linalg.eigh(tridiagonal[: index + 1, : index + 1])
        top = values[-1].item()
        if beta * abs(vectors[-1, -1].item()) <= TOLERANCE * abs(top):
            break
        tridiagonal[index + 1, index] = beta
        vector, previous = residual / beta, vector
    along_gradient = tridiagonal[0, 0].item()
    return {
        "gradient_norm": norm,
        "top_eigenvalue": top,
        "optimal_step": 1 / along_gradient if along_gradient > 0 else None,
    }
