"""Keeping a model's convolutions on kernels that are fast and right."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn


@contextmanager
def strided_widths(model: nn.Module) -> Iterator[list[int]]:
    """Collect the width of each input that a strided convolution gets within the block."""
    widths: list[int] = []

    def record_width(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        widths.append(inputs[0].shape[3])

    with ExitStack() as hooks:
        for layer in model.modules():
            if isinstance(layer, nn.Conv2d) and layer.stride != (1, 1):
                hooks.enter_context(layer.register_forward_pre_hook(record_width))
        yield widths


def fastest_layout(model: nn.Module, inputs: Tensor) -> torch.memory_format:
    """Put the model in its fastest layout and return that: channels-last, if it has convolutions and can run so."""
    if not any(isinstance(layer, nn.Conv2d) for layer in model.modules()):
        return torch.contiguous_format
    try:
        model.to(memory_format=torch.channels_last)
        model(inputs.contiguous(memory_format=torch.channels_last))
    except RuntimeError:  # The model calls `view`.
        model.to(memory_format=torch.contiguous_format)
        return torch.contiguous_format
    for layer in model.modules():
        if isinstance(layer, nn.Flatten):
            layer.register_forward_pre_hook(_keep_gradient_channels_last)
    return torch.channels_last


def keep_stem_in_float32(model: nn.Module) -> None:
    """Exempt the model's first convolution from autocast.

    Pretrained first filters often cancel almost to nothing, above all on grey images. In 16 bits what is left is
    rounding error, which batch norm then magnifies.
    """
    stem = next((layer for layer in model.modules() if isinstance(layer, nn.Conv2d)), None)
    if stem is None:
        return
    forward = stem.forward

    def forward_in_float32(images: Tensor) -> Tensor:
        device_type = "cuda" if images.is_cuda else "cpu"
        if not torch.is_autocast_enabled(device_type):
            return forward(images)
        with torch.autocast(device_type, enabled=False):
            return forward(images.float()).to(torch.get_autocast_dtype(device_type))

    stem.forward = forward_in_float32  # type: ignore[method-assign, assignment]


def _keep_gradient_channels_last(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    """Flattening sends the gradient back in the other layout, which puts earlier layers on their slowest kernels."""
    if inputs[0].requires_grad and inputs[0].ndim == 4 and not torch.compiler.is_compiling():
        inputs[0].register_hook(lambda gradient: gradient.contiguous(memory_format=torch.channels_last))
