"""Building the model that a recipe names, and checking that it runs."""

import copy
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import torch
from torch import Tensor, nn

from spotsweep.errors import BadInput
from spotsweep.spec.recipe import SHAPES, Model
from spotsweep.spec.shape import Shape
from spotsweep.training.kernels import fastest_layout, strided_widths
from spotsweep.training.models import built_in
from spotsweep.training.outside import timm_model, user_function

TIMM_CHANNELS = 3


@dataclass(frozen=True)
class Body:
    """A model with its initial weights, and the fastest way in which it can run."""

    module: nn.Module
    layout: torch.memory_format
    suits_cpu_bfloat16: bool


def build_body(model: Model, shape: Shape, files: Path, seed: int) -> Body:
    if model.timm_name:
        return copy.deepcopy(_timm_body(model.model_dump_json(), shape.size, shape.classes, files, seed))
    torch.default_generator.manual_seed(seed)
    module = built_in(model, shape) if model.name in SHAPES else _user_model(model, shape, files)
    return _checked(module, torch.zeros(2, shape.channels, *shape.size), shape.classes)


@lru_cache(maxsize=2)
def _timm_body(model_json: str, size: tuple[int, int], classes: int, files: Path, seed: int) -> Body:
    """Trials share their seed, so a process builds this, and reads its pretrained weights, once for all of them."""
    torch.default_generator.manual_seed(seed)
    module = timm_model(Model.model_validate_json(model_json), size, classes, files)
    return _checked(module, torch.zeros(2, TIMM_CHANNELS, *size), classes)


def _user_model(model: Model, shape: Shape, files: Path) -> nn.Module:
    size = shape.size[0] if shape.size[0] == shape.size[1] else shape.size
    module = user_function(model.name, files)(shape.channels, size, shape.classes, **model.args)
    if not isinstance(module, nn.Module):
        raise BadInput(f"model.name: {model.name} must return a torch.nn.Module, not {type(module).__name__}.")
    return module


@torch.no_grad()
def _checked(module: nn.Module, images: Tensor, classes: int) -> Body:
    with strided_widths(module) as widths:
        logits = module.eval()(images)
    wanted = (len(images), classes)
    if (gave := tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__) != wanted:
        raise BadInput(f"model.name: for {len(images)} images it must give logits of shape {wanted}, not {gave}.")
    # oneDNN gives a strided convolution garbage gradients on an input that is one pixel wide.
    return Body(module, fastest_layout(module, images), suits_cpu_bfloat16=1 not in widths)
