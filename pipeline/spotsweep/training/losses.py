"""The losses, by the names that a task and `train.loss` give them."""

from collections.abc import Callable
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Loss:
    """A loss compares a batch of outputs with its targets."""

    compute: Callable[[Tensor, Tensor, str, float], Tensor]
    curvature: float  # Typical of one image's loss in its outputs. It sets a linear probe's preconditioner.

    def __call__(self, outputs: Tensor, targets: Tensor, reduction: str = "mean", smoothing: float = 0.0) -> Tensor:
        """Return the `mean` or the `sum` over the images, or with `none`, each image's loss."""
        return self.compute(outputs, targets, reduction, smoothing)


def _cross_entropy(logits: Tensor, labels: Tensor, reduction: str, smoothing: float) -> Tensor:
    return F.cross_entropy(logits, labels, reduction=reduction, label_smoothing=smoothing)


def _binary_cross_entropy(logits: Tensor, tags: Tensor, reduction: str, smoothing: float) -> Tensor:
    targets = tags.to(logits.dtype) * (1 - smoothing) + smoothing / 2
    return _reduced(F.binary_cross_entropy_with_logits(logits, targets, reduction="none"), reduction)


def _squared(outputs: Tensor, targets: Tensor, reduction: str, smoothing: float) -> Tensor:
    return _reduced((outputs - targets).square() / 2, reduction)


def _huber(outputs: Tensor, targets: Tensor, reduction: str, smoothing: float) -> Tensor:
    return _reduced(F.huber_loss(outputs, targets, reduction="none"), reduction)


def _reduced(by_output: Tensor, reduction: str) -> Tensor:
    """An image's loss is the sum over its outputs."""
    by_image = by_output.sum(1)
    if reduction == "none":
        return by_image
    return by_image.sum() if reduction == "sum" else by_image.mean()


LOSSES = {
    "cross_entropy": Loss(_cross_entropy, curvature=0.02),
    "binary_cross_entropy": Loss(_binary_cross_entropy, curvature=0.05),
    "squared": Loss(_squared, curvature=1),
    "huber": Loss(_huber, curvature=1),
}
