"""The built-in models. Their layers are named, so that a penalty can pick them out."""

import math
from collections import OrderedDict
from collections.abc import Callable

from torch import Tensor, nn

from spotsweep.spec.data_spec import DataSpec
from spotsweep.spec.recipe import Model

Activation = Callable[[], nn.Module]
Layers = dict[str, nn.Module]

ACTIVATIONS: dict[str, Activation] = {
    "relu": lambda: nn.ReLU(inplace=True),
    "leaky_relu": nn.LeakyReLU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "elu": nn.ELU,
    "tanh": nn.Tanh,
    "sigmoid": nn.Sigmoid,
}
DENSE_UNITS = 128


def built_in(model: Model, shape: DataSpec) -> nn.Module:
    """Build the model of a resolved recipe."""
    assert model.depth and model.width and model.activation
    build_layers = {"mlp": _mlp, "cnn": _cnn, "resnet9": _resnet9}[model.name]
    layers = build_layers(shape, model.depth, model.width, ACTIVATIONS[model.activation])
    return nn.Sequential(OrderedDict(layers))


def _mlp(shape: DataSpec, depth: int, width: int, activation: Activation) -> Layers:
    layers: Layers = {"flatten": nn.Flatten()}
    inputs = shape.channels * shape.size[0] * shape.size[1]
    for index in range(depth):
        units = max(width >> index, min(width, 64))
        layers[f"dense{index + 1}"] = nn.Sequential(nn.Linear(inputs, units), activation())
        inputs = units
    return layers | {"head": nn.Linear(inputs, shape.classes)}


def _cnn(shape: DataSpec, depth: int, width: int, activation: Activation) -> Layers:
    layers: Layers = {}
    inputs = shape.channels
    size = shape.size
    for index in range(depth):
        channels = width * 2 ** min(index, 3)
        pool, size = _halve(size)
        layers[f"stage{index + 1}"] = nn.Sequential(
            *_convolution(inputs, channels, activation, pool), *_convolution(channels, channels, activation)
        )
        inputs = channels
    window = (math.ceil(size[0] / 8), math.ceil(size[1] / 8))  # At most 8 x 8 cells reach the dense layer.
    if window != (1, 1):
        layers["pool"] = nn.AvgPool2d(window)
    cells = (size[0] // window[0]) * (size[1] // window[1])
    return layers | {
        "flatten": nn.Flatten(),
        "dense": nn.Sequential(
            nn.Linear(inputs * cells, DENSE_UNITS, bias=False), nn.LayerNorm(DENSE_UNITS), activation()
        ),
        "head": nn.Linear(DENSE_UNITS, shape.classes),
    }


def _resnet9(shape: DataSpec, depth: int, width: int, activation: Activation) -> Layers:
    layers: Layers = {"stem": nn.Sequential(*_convolution(shape.channels, width, activation))}
    size = shape.size
    for index, blocks in enumerate([depth, 0, depth]):
        channels = width * 2 ** (index + 1)
        pool, size = _halve(size)
        layers[f"stage{index + 1}"] = nn.Sequential(
            *_convolution(channels // 2, channels, activation, pool),
            *(Residual(channels, activation) for _ in range(blocks)),
        )
    return layers | {
        "pool": nn.AdaptiveAvgPool2d(1),
        "flatten": nn.Flatten(),
        "head": nn.Linear(8 * width, shape.classes),
    }


class Residual(nn.Module):
    """Adds the output of two convolutions to their input."""

    def __init__(self, channels: int, activation: Activation) -> None:
        super().__init__()
        first = _convolution(channels, channels, activation)
        second = _convolution(channels, channels, activation)
        self.branch = nn.Sequential(*first, *second)

    def forward(self, features: Tensor) -> Tensor:
        return features + self.branch(features)


def _halve(size: tuple[int, int]) -> tuple[bool, tuple[int, int]]:
    """Return whether feature maps of this size are large enough to pool, and their size afterwards."""
    if min(size) < 4:
        return False, size
    return True, (size[0] // 2, size[1] // 2)


def _convolution(inputs: int, outputs: int, activation: Activation, pool: bool = False) -> list[nn.Module]:
    """Pooling comes first, so that batch norm and the activation see a quarter of the values."""
    convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    if inputs > 3:
        nn.init.dirac_(convolution.weight.data[:inputs])  # Starting as the identity trains faster.
    pooling = [nn.MaxPool2d(2)] if pool else []
    return [convolution, *pooling, nn.BatchNorm2d(outputs), activation()]
