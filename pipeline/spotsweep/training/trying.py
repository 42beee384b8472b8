"""Building what a recipe asks for, without training it."""

from pathlib import Path

import torch

from spotsweep.errors import BadInput
from spotsweep.spec.recipe import Recipe
from spotsweep.spec.references import is_file_reference
from spotsweep.spec.shape import Shape
from spotsweep.training.export import to_onnx
from spotsweep.training.network import Network
from spotsweep.training.optimizers import build_optimizers
from spotsweep.training.regularize import WeightRegularizer


def try_recipe(recipe: Recipe, shape: Shape, files: Path, *, export: bool) -> None:
    with torch.random.fork_rng(devices=[]):
        network = Network(recipe, shape, files)
    WeightRegularizer(recipe.regularize, network.weights())
    if recipe.optimizer.full_matrix or is_file_reference(recipe.optimizer.name):
        build_optimizers(network, files, fused=False)
    if export and is_file_reference(recipe.model.name):
        try:
            to_onnx(network)
        except Exception as error:
            cause = str(error).strip().partition("\n")[0]
            raise BadInput(
                f"model.name: {recipe.model.name} cannot be exported to ONNX, so it could not be served: {cause}. "
                "Replace that operation, and let no Python branch depend on a tensor's values or the batch size."
            ) from None
