"""Building what a recipe asks for, without training it."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch

from spotsweep.errors import BadInput
from spotsweep.formatting import describe
from spotsweep.spec.data_spec import DataSpec
from spotsweep.spec.recipe import Model
from spotsweep.spec.references import is_file_reference
from spotsweep.spec.resolve import ResolvedRecipe
from spotsweep.training.export import to_onnx
from spotsweep.training.network import Network
from spotsweep.training.optimizers import build_optimizers
from spotsweep.training.probe import linear_classifier
from spotsweep.training.regularize import WeightRegularizer

USUAL_SIDES = (32, 64, 96, 128, 224, 256, 299)


def dry_run_recipe(recipe: ResolvedRecipe, shape: DataSpec, files: Path, *, export: bool) -> None:
    """Build a recipe's network and whatever else could refuse its settings, and export the network if asked to."""
    try:
        network = Network(recipe, shape, files)
    except (RuntimeError, AssertionError, ValueError) as error:
        raise _wrong_size(recipe, shape, files, error) or error from None
    if recipe.train.batch_size == 1:
        _check_batch_of_one(network)
    WeightRegularizer(recipe.regularize, network.weights())
    if recipe.optimizer.full_matrix or is_file_reference(recipe.optimizer.name):
        build_optimizers(network, files, fused=False)
    if recipe.model.is_probe_only:
        linear_classifier(network)
    if export:
        try:
            to_onnx(network)
        except Exception as error:
            raise _cannot_export(recipe.model, shape, error) from None


def _wrong_size(recipe: ResolvedRecipe, shape: DataSpec, files: Path, error: Exception) -> BadInput | None:
    """Blame the image size for a model's error, if the model runs at a larger one."""
    for side in (side for side in USUAL_SIDES if side > min(shape.size)):
        with suppress(Exception):
            Network(recipe, replace(shape, size=(side, side)), files)
            return BadInput(
                f"data.image_size: {recipe.model.name} cannot take images of {shape.size[0]}x{shape.size[1]} pixels "
                f"({_first_line(error)}). It runs with data.image_size: {side}."
            )
    return None


@torch.no_grad()
def _check_batch_of_one(network: Network) -> None:
    try:
        network.train()(torch.zeros(1, network.shape.channels, *network.shape.size))
    except ValueError as error:
        raise BadInput(
            f"train.batch_size: the batch norm of {network.recipe.model.name} cannot train on one image at a time "
            f"({_first_line(error)}). Use 2 or more."
        ) from None
    network.eval()


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")


def _cannot_export(model: Model, shape: DataSpec, error: Exception) -> BadInput:
    settings = describe(model.model_dump(include={"depth", "width"}, exclude_none=True) | model.args)
    name = f"{model.name} with {settings}" if settings else model.name
    if is_file_reference(model.name):
        remedy = "Replace that operation, and let no Python branch depend on a tensor's values or the batch size."
    else:
        remedy = "Choose another model, other settings for it, or another data.image_size."
    return BadInput(
        f"model.name: {name} cannot be exported to ONNX at {shape.size[0]}x{shape.size[1]} pixels, "
        f"so it could not be served: {_first_line(error)}. {remedy}"
    )
