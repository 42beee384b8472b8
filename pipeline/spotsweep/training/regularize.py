"""The loss, and the regularizers that act on the weights. Those that act on activations are in `network`."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from spotsweep.errors import BadInput, suggest
from spotsweep.spec.recipe import Regularize
from spotsweep.spec.space import is_under


def summed_loss(logits: Tensor, params: dict[str, Tensor], smoothing: float) -> Tensor:
    """Cross entropy against each image's `label`, by its `weight`, shared with its partner's when images are mixed."""
    logits, labels, weights = logits.float(), params["label"], params.get("weight")
    if weights is None and "lam" not in params:
        return F.cross_entropy(logits, labels, reduction="sum", label_smoothing=smoothing)

    def losses(shift: int) -> Tensor:
        each = F.cross_entropy(logits, labels.roll(shift), reduction="none", label_smoothing=smoothing)
        return each if weights is None else each * weights.roll(shift)

    return (losses(1).lerp(losses(0), params["lam"]) if "lam" in params else losses(0)).sum()


class WeightRegularizer:
    def __init__(self, regularize: Regularize, weights: dict[str, nn.Parameter]) -> None:
        self._noise, self._weights = regularize.weight_noise, list(weights.values())
        self._l1, self._l2 = _factors("l1", regularize.l1, weights), _factors("l2", regularize.l2, weights)

    @torch.no_grad()
    def add_penalties(self) -> None:
        """Adds their gradients, which costs far less than differentiating them."""
        for weight, factor in self._l1:
            if weight.grad is not None:
                weight.grad.add_(weight.sign(), alpha=factor)
        for weight, factor in self._l2:
            if weight.grad is not None:
                weight.grad.add_(weight, alpha=2 * factor)

    @contextmanager
    def noise(self) -> Iterator[None]:
        """Noisy weights for the forward and backward passes; afterwards exactly the clean ones."""
        clean = [(weight.data, weight.data.clone()) for weight in self._weights] if self._noise else []
        for values, _ in clean:
            values.add_(torch.randn_like(values), alpha=self._noise)
        yield
        for values, original in clean:
            values.copy_(original)


def _factors(
    key: str, given: float | dict[str, float], weights: dict[str, nn.Parameter]
) -> list[tuple[nn.Parameter, float]]:
    if not isinstance(given, dict):
        return [(weight, given) for weight in weights.values() if given]
    factors: dict[str, float] = {}
    for layer in sorted(given, key=len):  # The most specific name wins.
        if not (names := [name for name in weights if is_under(name, layer)]):
            layers = dict.fromkeys(name.partition(".")[0] for name in weights)
            raise BadInput(f"regularize.{key}: the model trains no layer called {layer}. {suggest(layer, layers)}")
        factors |= dict.fromkeys(names, given[layer])
    return [(weights[name], factor) for name, factor in factors.items() if factor]
