"""Filling in the defaults that depend on the model, the optimizer or the data."""

from collections.abc import Mapping
from typing import Any, Literal

from spotsweep.spec.backbones import Family, family_of
from spotsweep.spec.recipe import BUILT_IN_MODELS, OPTIMIZERS, Model, Optimizer, Recipe, Train
from spotsweep.spec.section import Count, Positive, Section

# A sweep keeps the defaults that it began with, so that its trials stay comparable. Version 1 fine-tuned every
# pretrained model alike and from a random classifier, and ranked uneven classes by balanced accuracy.
DEFAULTS_VERSION = 2

USER_OPTIMIZER_LR = 1e-3
ANY_FAMILY = Family("", lr_factor=1 / 4)  # For a frozen backbone, and for version 1.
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

    def settings(self) -> dict[str, Any]:
        """Return the recipe's sections as plain values. A probe has none of those that concern gradient descent."""
        of_a_probe: Any = {"model": True, "train": {"device", "precision", "loss"}, "balance": True}
        return self.model_dump(mode="json", include=of_a_probe if self.model.is_probe_only else None)


def resolve(
    recipe: Recipe,
    train_images: int,
    version: int = DEFAULTS_VERSION,
    learning_rates: Mapping[str, float] | None = None,
) -> ResolvedRecipe:
    """Give every setting that the recipe leaves open its default. Resolving twice changes nothing.

    `learning_rates` are the task's own defaults for some optimizers.
    """
    model = recipe.model
    is_fine_tuned = model.is_pretrained and model.freeze == "none"
    by_family = is_fine_tuned and version > 1
    family = family_of(str(model.timm_name)) if by_family else ANY_FAMILY
    batch_size = 32 if model.is_pretrained or train_images < SMALL_DATASET_IMAGES else 128
    sections = {
        "model": _with_defaults(model, _model_defaults(model, probe=by_family and not model.weights)),
        "optimizer": _with_defaults(recipe.optimizer, _optimizer_defaults(recipe, family, learning_rates or {})),
        "train": _with_defaults(recipe.train, {"batch_size": batch_size}),
    }
    return ResolvedRecipe.model_validate(dict(recipe) | sections)


def _with_defaults(section: Section, defaults: dict[str, Any]) -> dict[str, Any]:
    given = dict(section)
    return given | {key: default for key, default in defaults.items() if given[key] is None}


def _model_defaults(model: Model, probe: bool) -> dict[str, Any]:
    if model.is_pretrained:
        return {"pretrained": True, "probe": probe}
    return BUILT_IN_MODELS.get(model.name, {})


def _optimizer_defaults(recipe: Recipe, family: Family, learning_rates: Mapping[str, float]) -> dict[str, Any]:
    defaults = OPTIMIZERS.get(recipe.optimizer.name, {"lr": USER_OPTIMIZER_LR})
    defaults = defaults | {"lr": learning_rates.get(recipe.optimizer.name, defaults["lr"])}
    if not recipe.model.is_pretrained:
        return defaults
    return defaults | {"lr": defaults["lr"] * family.lr_factor, "layer_decay": family.layer_decay}
