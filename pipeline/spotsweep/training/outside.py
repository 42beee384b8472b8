"""Code and weights from outside spotsweep, which travel in the sweep folder's `files/`."""

import importlib.util
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from torch import nn

from spotsweep.errors import BadInput, SweepError, suggest
from spotsweep.spec.recipe import Model
from spotsweep.spec.references import travelling_name
from spotsweep.training.checkpoint import as_safetensors


@cache
def user_function(reference: str, files: Path) -> Callable[..., Any]:
    """The function that `my_file.py:function` names."""
    path, name = files / travelling_name(reference), reference.rpartition(":")[2]
    sys.path.insert(0, str(path.parent))  # For the modules beside it that it imports.
    package = [str(path.parent)]  # For those that it imports relatively.
    spec = importlib.util.spec_from_file_location(f"user_{path.parent.name}", path, submodule_search_locations=package)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    if not callable(getattr(module, name, None)):
        functions = [key for key, value in vars(module).items() if getattr(value, "__module__", "") == spec.name]
        raise BadInput(f"{reference}: the file has no function {name}. {suggest(name, functions)}")
    return getattr(module, name)


def timm_model(model: Model, size: tuple[int, int], classes: int, files: Path) -> nn.Module:
    import timm

    _check_timm_name(name := str(model.timm_name))
    weights = {"file": str(files / travelling_name(model.name)), "custom_load": False}
    options: dict[str, Any] = {
        "pretrained": model.is_pretrained,
        "pretrained_cfg_overlay": weights,
        "num_classes": classes,
    }
    if getattr(timm.get_pretrained_cfg(name), "fixed_input_size", False):
        options["img_size"] = size
    return timm.create_model(name, **(options | model.args))


def _check_timm_name(name: str) -> None:
    import timm

    architecture, _, tag = name.partition(".")
    if not timm.is_model(architecture):
        raise BadInput(f"model.name: timm has no {architecture}. {suggest(architecture, timm.list_models())}")
    if tag and name not in (known := timm.list_pretrained(f"{architecture}.*")):
        raise BadInput(f"model.name: timm has no {name}. {suggest(name, known)}")


def download_timm_weights(name: str) -> bytes:
    import timm

    _check_timm_name(name)
    try:
        return as_safetensors(timm.create_model(name, pretrained=True).state_dict())
    except Exception as error:
        raise SweepError(f"Could not get the pretrained weights of timm/{name}: {error}") from None
