"""Keeping a model's convolutions on kernels that are fast and right."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn


@contextmanager
def strided_widths(model: nn.Module) -> Iterator[list[int]]:
    """The width of each input that a strided convolution gets within the block."""
    widths: list[int] = []

    def note(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        widths.append(inputs[0].shape[3])

    with ExitStack() as hooks:
        for layer in model.modules():
            if isinstance(layer, nn.Conv2d) and layer.stride != (1, 1):
                hooks.enter_context(layer.register_forward_pre_hook(note))
        yield widths


def fastest_layout(model: nn.Module, inputs: Tensor) -> torch.memory_format:
    """Puts the model in that layout: channels-last, if it has convolutions and can run so."""
    if not any(isinstance(layer, nn.Conv2d) for layer in model.modules()):
        return torch.contiguous_format
    try:
        model.to(memory_format=torch.channels_last)(inputs.contiguous(memory_format=torch.channels_last))
    except RuntimeError:  # It calls `view`.
        model.to(memory_format=torch.contiguous_format)
        return torch.contiguous_format
    for layer in model.modules():
        if isinstance(layer, nn.Flatten):
            layer.register_forward_pre_hook(_keep_gradient_channels_last)
    return torch.channels_last


def keep_stem_in_float32(model: nn.Module) -> None:
    """Pretrained first filters often cancel almost to nothing, above all on grey images.

    In 16 bits what is left is rounding error, which batch norm then magnifies.
    """
    if (stem := next((layer for layer in model.modules() if isinstance(layer, nn.Conv2d)), None)) is None:
        return
    forward = stem.forward

    def precisely(images: Tensor) -> Tensor:
        if not torch.is_autocast_enabled(kind := "cuda" if images.is_cuda else "cpu"):
            return forward(images)
        with torch.autocast(kind, enabled=False):
            return forward(images.float()).to(torch.get_autocast_dtype(kind))

    stem.forward = precisely  # type: ignore[method-assign, assignment]


def _keep_gradient_channels_last(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    """Flattening sends it back in the other layout, which puts the layers before on their slowest kernels."""
    if inputs[0].requires_grad and inputs[0].ndim == 4 and not torch.compiler.is_compiling():
        inputs[0].register_hook(lambda gradient: gradient.contiguous(memory_format=torch.channels_last))
