"""Starting a model from the weights of an earlier sweep's winner, whose classes may have been others."""

import json
from dataclasses import replace
from pathlib import Path

from safetensors.torch import load_file
from torch import Tensor

from spotsweep.errors import BadInput, blaming_the_machine
from spotsweep.spec.data_spec import DataSpec
from spotsweep.spec.recipe import Model
from spotsweep.spec.references import INITIAL_CLASSES, INITIAL_WEIGHTS
from spotsweep.training.model_loading import LoadedModel, load_model

Weights = dict[str, Tensor]


def load_with_initial_weights(model: Model, shape: DataSpec, files: Path, seed: int) -> LoadedModel:
    """Build a model with the weights of `model.weights`. A new class's rows are initialised from `seed`."""
    with blaming_the_machine():
        weights = load_file(files / INITIAL_WEIGHTS)
        classes = json.loads((files / INITIAL_CLASSES).read_bytes())
    earlier, now = classes["earlier"], classes["now"]
    loaded = load_model(model, shape, files, seed)
    fresh = loaded.module.state_dict()
    # Building the model for one more class shows which tensors have a row for each, in anyone's code.
    wider = fresh
    if earlier != now:
        wider = load_model(model, replace(shape, classes=len(now) + 1), files, seed).module.state_dict()
    if odd := sorted(fresh.keys() ^ weights.keys()):
        raise _does_not_fit(model, f"only one of them has {odd[0]}")
    for name, tensor in fresh.items():
        axis = _class_axis(tensor, wider.get(name, tensor), len(now))
        expected = tuple(len(earlier) if index == axis else side for index, side in enumerate(tensor.shape))
        if weights[name].shape != expected:
            raise _does_not_fit(model, f"their {name} has the shape {tuple(weights[name].shape)}, not {expected}")
        if axis is not None:
            weights[name] = _with_kept_rows(tensor, weights[name], axis, earlier, now)
    loaded.module.load_state_dict(weights)
    return loaded


def _class_axis(tensor: Tensor, wider: Tensor, classes: int) -> int | None:
    """Return the axis that has an entry for each class, if the tensor has one."""
    sides = zip(tensor.shape, wider.shape, strict=True)
    return next((axis for axis, pair in enumerate(sides) if pair == (classes, classes + 1)), None)


def _with_kept_rows(fresh: Tensor, trained: Tensor, axis: int, earlier: list[str], now: list[str]) -> Tensor:
    """Return a fresh tensor in which each class that remains has its trained row."""
    earlier_rows = {name: row for row, name in enumerate(earlier)}
    merged = fresh.clone()
    for row, name in enumerate(now):
        if name in earlier_rows:
            merged.select(axis, row).copy_(trained.select(axis, earlier_rows[name]))
    return merged


def _does_not_fit(model: Model, reason: str) -> BadInput:
    return BadInput(
        f"model.weights: the weights do not fit {model.name}: {reason}. They need the model, the image size and the "
        "colour channels that they were trained with. Leave only weights under model, and remove data.image_size."
    )
