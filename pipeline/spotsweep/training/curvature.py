"""The shape of the loss around a set of weights, by Hessian-vector products."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.autograd import grad

from spotsweep.watchdog import heartbeat

MAX_ITERATIONS = 20
TOLERANCE = 1e-4  # With a looser one, Lanczos often stops at the second eigenvalue.


def curvature(loss: Tensor, parameters: Sequence[Tensor]) -> dict[str, float | None]:
    """Return the gradient's norm, the Hessian's top eigenvalue, and the best step g'g / g'Hg (None if unbounded)."""

    def flat_gradient(output: Tensor, create_graph: bool = False) -> Tensor:
        parts = grad(output, parameters, retain_graph=True, materialize_grads=True, create_graph=create_graph)
        return torch.cat([part.flatten() for part in parts])

    gradient = flat_gradient(loss, create_graph=True)
    norm = gradient.detach().norm().item()
    if not norm:
        return {"gradient_norm": 0.0, "top_eigenvalue": None, "optimal_step": None}
    top, along_gradient = _lanczos(lambda vector: flat_gradient(gradient @ vector), gradient.detach() / norm)
    return {
        "gradient_norm": norm,
        "top_eigenvalue": top,
        "optimal_step": 1 / along_gradient if along_gradient > 0 else None,
    }


def _lanczos(hessian_times: Callable[[Tensor], Tensor], start: Tensor) -> tuple[float, float]:
    """Return the Hessian's top eigenvalue, and the curvature along the unit vector `start`.

    Unlike power iteration, the Lanczos method is not drawn to a large negative eigenvalue.
    """
    vector = start
    previous = torch.zeros_like(start)
    tridiagonal = torch.zeros(MAX_ITERATIONS + 1, MAX_ITERATIONS + 1, dtype=torch.float64)
    top = beta = 0.0
    for index in range(MAX_ITERATIONS):
        heartbeat()
        product = hessian_times(vector)
        alpha = (product @ vector).item()
        tridiagonal[index, index] = alpha
        residual = product - alpha * vector - beta * previous
        beta = residual.norm().item()
        eigenvalues, eigenvectors = torch.linalg.eigh(tridiagonal[: index + 1, : index + 1])
        top = eigenvalues[-1].item()
        error_bound = beta * abs(eigenvectors[-1, -1].item())
        if error_bound <= TOLERANCE * abs(top):
            break
        tridiagonal[index + 1, index] = beta
        previous = vector
        vector = residual / beta
    return top, tridiagonal[0, 0].item()
