"""The loss, and the regularizers that act on the weights. Those that act on activations are in `network`."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from spotsweep.errors import BadInput, suggest
from spotsweep.spec.recipe import Regularize
from spotsweep.spec.space import is_under
from spotsweep.training.losses import Loss


def summed_loss(loss: Loss, outputs: Tensor, params: dict[str, Tensor], smoothing: float) -> Tensor:
    """Sum the loss against each image's `label`, times its `weight`.

    An image that was mixed with the one before it takes the share `lam` from its own label, and the rest from that one.
    """
    outputs = outputs.float()
    labels = params["label"]
    weights = params.get("weight")
    if weights is None and "lam" not in params:
        return loss(outputs, labels, "sum", smoothing)

    def losses(shift: int) -> Tensor:
        per_image = loss(outputs, labels.roll(shift, 0), "none", smoothing)
        return per_image if weights is None else per_image * weights.roll(shift)

    if "lam" in params:
        return losses(1).lerp(losses(0), params["lam"]).sum()
    return losses(0).sum()


class WeightRegularizer:
    """Applies a recipe's L1 and L2 penalties and its weight noise."""

    def __init__(self, regularize: Regularize, weights: dict[str, nn.Parameter]) -> None:
        self._noise = regularize.weight_noise
        self._weights = list(weights.values())
        self._l1 = _factors("l1", regularize.l1, weights)
        self._l2 = _factors("l2", regularize.l2, weights)

    @torch.no_grad()
    def add_penalties(self) -> None:
        """Add the penalties' gradients to the weights', which costs far less than differentiating the penalties."""
        for weight, factor in self._l1:
            if weight.grad is not None:
                weight.grad.add_(weight.sign(), alpha=factor)
        for weight, factor in self._l2:
            if weight.grad is not None:
                weight.grad.add_(weight, alpha=2 * factor)

    @contextmanager
    def noise(self) -> Iterator[None]:
        """Add noise to the weights for the forward and backward passes, and then restore them exactly."""
        clean = [(weight.data, weight.data.clone()) for weight in self._weights] if self._noise else []
        for values, _ in clean:
            values.add_(torch.randn_like(values), alpha=self._noise)
        yield
        for values, original in clean:
            values.copy_(original)


def _factors(
    key: str, given: float | dict[str, float], weights: dict[str, nn.Parameter]
) -> list[tuple[nn.Parameter, float]]:
    """Pair each penalised weight with its factor. `given` is one factor for all, or a factor for each named layer."""
    if not isinstance(given, dict):
        return [(weight, given) for weight in weights.values() if given]
    factors: dict[str, float] = {}
    for layer in sorted(given, key=len):  # The most specific name wins.
        names = [name for name in weights if is_under(name, layer)]
        if not names:
            layers = dict.fromkeys(name.partition(".")[0] for name in weights)
            raise BadInput(f"regularize.{key}: the model trains no layer called {layer}. {suggest(layer, layers)}")
        factors |= dict.fromkeys(names, given[layer])
    return [(weights[name], factor) for name, factor in factors.items() if factor]
