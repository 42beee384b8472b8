"""Building what a recipe asks for, without training it."""

from pathlib import Path

from spotsweep.errors import BadInput
from spotsweep.formatting import describe
from spotsweep.spec.data_spec import DataSpec
from spotsweep.spec.recipe import Model
from spotsweep.spec.references import is_file_reference
from spotsweep.spec.resolve import ResolvedRecipe
from spotsweep.training.export import to_onnx
from spotsweep.training.network import Network
from spotsweep.training.optimizers import build_optimizers
from spotsweep.training.regularize import WeightRegularizer


def dry_run_recipe(recipe: ResolvedRecipe, shape: DataSpec, files: Path, *, export: bool) -> None:
    """Build a recipe's network and whatever else could refuse its settings, and export the network if asked to."""
    network = Network(recipe, shape, files)
    WeightRegularizer(recipe.regularize, network.weights())
    if recipe.optimizer.full_matrix or is_file_reference(recipe.optimizer.name):
        build_optimizers(network, files, fused=False)
    if export:
        try:
            to_onnx(network)
        except Exception as error:
            raise _cannot_export(recipe.model, shape, error) from None


def _cannot_export(model: Model, shape: DataSpec, error: Exception) -> BadInput:
    settings = describe(model.model_dump(include={"depth", "width"}, exclude_none=True) | model.args)
    name = f"{model.name} with {settings}" if settings else model.name
    cause = str(error).strip().partition("\n")[0].rstrip(".")
    if is_file_reference(model.name):
        remedy = "Replace that operation, and let no Python branch depend on a tensor's values or the batch size."
    else:
        remedy = "Choose another model, other settings for it, or another data.image_size."
    return BadInput(
        f"model.name: {name} cannot be exported to ONNX at {shape.size[0]}x{shape.size[1]} pixels, "
        f"so it could not be served: {cause}. {remedy}"
    )
