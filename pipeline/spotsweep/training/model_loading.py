"""Building the model that a recipe names, and checking that it runs."""

import copy
import importlib.util
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from spotsweep.errors import BadInput, SweepError, suggest
from spotsweep.spec.data_spec import DataSpec
from spotsweep.spec.recipe import BUILT_IN_MODELS, Model
from spotsweep.spec.references import bundle_path
from spotsweep.training.checkpoint import as_safetensors
from spotsweep.training.kernels import fastest_layout, strided_widths
from spotsweep.training.models import built_in

TIMM_CHANNELS = 3


@dataclass(frozen=True)
class LoadedModel:
    """A model with its initial weights, and the fastest way in which it can run."""

    module: nn.Module
    layout: torch.memory_format
    suits_cpu_bfloat16: bool


def load_model(model: Model, shape: DataSpec, files: Path, seed: int) -> LoadedModel:
    """Build a built-in, timm or user's model with initial weights from `seed`, and check that it gives logits."""
    if model.timm_name:
        shared = _load_timm_model(model.model_dump_json(), shape.size, shape.classes, files, seed)
        return copy.deepcopy(shared)
    torch.default_generator.manual_seed(seed)
    module = built_in(model, shape) if model.name in BUILT_IN_MODELS else _user_model(model, shape, files)
    return _checked(module, torch.zeros(2, shape.channels, *shape.size), shape.classes)


@cache
def user_function(reference: str, files: Path) -> Callable[..., Any]:
    """Import and return the function that `my_file.py:function` names."""
    path = files / bundle_path(reference)
    name = reference.rpartition(":")[2]
    sys.path.insert(0, str(path.parent))  # For the modules beside it that it imports.
    package = [str(path.parent)]  # For those that it imports relatively.
    spec = importlib.util.spec_from_file_location(f"user_{path.parent.name}", path, submodule_search_locations=package)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    spec.loader.exec_module(module)
    if not callable(getattr(module, name, None)):
        functions = [key for key, value in vars(module).items() if getattr(value, "__module__", "") == spec.name]
        raise BadInput(f"{reference}: the file has no function {name}. {suggest(name, functions)}")
    return getattr(module, name)


def download_timm_weights(name: str) -> bytes:
    """Return a timm model's pretrained weights as safetensors."""
    import timm

    _check_timm_name(name)
    try:
        return as_safetensors(timm.create_model(name, pretrained=True).state_dict())
    except Exception as error:
        raise SweepError(f"Could not get the pretrained weights of timm/{name}: {error}") from None


@lru_cache(maxsize=2)
def _load_timm_model(model_json: str, size: tuple[int, int], classes: int, files: Path, seed: int) -> LoadedModel:
    """Trials share their seed, so a process builds the model, and reads its pretrained weights, only once."""
    torch.default_generator.manual_seed(seed)
    module = _create_timm_model(Model.model_validate_json(model_json), size, classes, files)
    return _checked(module, torch.zeros(2, TIMM_CHANNELS, *size), classes)


def _user_model(model: Model, shape: DataSpec, files: Path) -> nn.Module:
    size = shape.size[0] if shape.size[0] == shape.size[1] else shape.size
    build = user_function(model.name, files)
    module = build(shape.channels, size, shape.classes, **model.args)
    if not isinstance(module, nn.Module):
        raise BadInput(f"model.name: {model.name} must return a torch.nn.Module, not {type(module).__name__}.")
    return module


@torch.no_grad()
def _checked(module: nn.Module, images: Tensor, classes: int) -> LoadedModel:
    with strided_widths(module) as widths:
        logits = module.eval()(images)
    wanted = (len(images), classes)
    found = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
    if found != wanted:
        raise BadInput(f"model.name: for {len(images)} images it must give logits of shape {wanted}, not {found}.")
    # oneDNN gives a strided convolution garbage gradients on an input that is one pixel wide.
    return LoadedModel(module, fastest_layout(module, images), suits_cpu_bfloat16=1 not in widths)


def _create_timm_model(model: Model, size: tuple[int, int], classes: int, files: Path) -> nn.Module:
    """Build a timm model. Its pretrained weights are read from the sweep's files, and never downloaded."""
    import timm

    name = str(model.timm_name)
    _check_timm_name(name)
    file = files / bundle_path(model.name)
    reads_file = model.is_pretrained and not model.weights
    if reads_file and not file.exists():
        raise SweepError(f"the pretrained weights of {model.name} could not be downloaded when the sweep began.")
    weights = {"file": str(file), "custom_load": False}
    options: dict[str, Any] = {
        "pretrained": reads_file,
        "pretrained_cfg_overlay": weights,
        "num_classes": classes,
    }
    if getattr(timm.get_pretrained_cfg(name), "fixed_input_size", False):
        options["img_size"] = size
    try:
        return timm.create_model(name, **(options | model.args))
    except TypeError as error:
        if "drop_path_rate" in str(error):
            raise BadInput(f"regularize.drop_path: {model.name} has no stochastic depth. Remove it.") from None
        raise


def _check_timm_name(name: str) -> None:
    import timm

    architecture, _, tag = name.partition(".")
    if not timm.is_model(architecture):
        raise BadInput(f"model.name: timm has no {architecture}. {suggest(architecture, timm.list_models())}")
    if not tag:
        return
    known = timm.list_pretrained(f"{architecture}.*")
    if name not in known:
        raise BadInput(f"model.name: timm has no {name}. {suggest(name, known)}")
