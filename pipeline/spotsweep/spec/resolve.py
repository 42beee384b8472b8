"""Filling in the defaults that depend on the model, the optimizer or the data."""

from typing import Any, Literal

from spotsweep.spec.recipe import BUILT_IN_MODELS, OPTIMIZERS, Model, Optimizer, Recipe, Train
from spotsweep.spec.section import Count, Positive, Section

USER_OPTIMIZER_LR = 1e-3
FINE_TUNING_LR_DIVISOR = 4
SMALL_DATASET_IMAGES = 5_000  # In the training split.


class ResolvedOptimizer(Optimizer):
    """These optimizer settings have their defaults filled in, so the learning rate is known."""

    lr: Positive


class ResolvedTrain(Train):
    """These training settings have their defaults filled in, so the batch size is known."""

    batch_size: Count | Literal["full"]


class ResolvedRecipe(Recipe):
    """This is a recipe as it is trained and logged. A setting that is still None does not apply to it."""

    optimizer: ResolvedOptimizer
    train: ResolvedTrain


def resolve(recipe: Recipe, train_images: int) -> ResolvedRecipe:
    """Give every setting that the recipe leaves open its default. Resolving twice changes nothing."""
    batch_size = 32 if recipe.model.is_pretrained or train_images < SMALL_DATASET_IMAGES else 128
    sections = {
        "model": _with_defaults(recipe.model, _model_defaults(recipe.model)),
        "optimizer": _with_defaults(recipe.optimizer, _optimizer_defaults(recipe)),
        "train": _with_defaults(recipe.train, {"batch_size": batch_size}),
    }
    return ResolvedRecipe.model_validate(dict(recipe) | sections)


def _with_defaults(section: Section, defaults: dict[str, Any]) -> dict[str, Any]:
    given = dict(section)
    return given | {key: default for key, default in defaults.items() if given[key] is None}


def _model_defaults(model: Model) -> dict[str, Any]:
    return {"pretrained": True} if model.timm_name else BUILT_IN_MODELS.get(model.name, {})


def _optimizer_defaults(recipe: Recipe) -> dict[str, Any]:
    defaults = OPTIMIZERS.get(recipe.optimizer.name, {"lr": USER_OPTIMIZER_LR})
    if recipe.model.is_pretrained:
        return defaults | {"lr": defaults["lr"] / FINE_TUNING_LR_DIVISOR}
    return defaults
