"""The settings that are logged as MLflow parameters, by their dotted keys."""

import re
from collections.abc import Container
from typing import Any

from mlflow.entities import Param

from spotsweep.spec.resolve import ResolvedRecipe
from spotsweep.spec.space import flatten
from spotsweep.state.sweep import Sweep


def recipe_settings(recipe: ResolvedRecipe) -> dict[str, Any]:
    settings = flatten(recipe.settings())
    settings["data.balance"] = settings.pop("balance")
    return settings


def sweep_settings(sweep: Sweep) -> dict[str, Any]:
    """Return the settings that cannot change during a sweep, with each default that is the same for all its trials."""
    metadata = sweep.metadata
    first, *others = (recipe_settings(sweep.resolve(recipe)) for recipe in sweep.spec.corners)
    defaults = {key: value for key, value in first.items() if all(other.get(key) == value for other in others)}
    defaults["search.metric"] = metadata.objective.metric
    defaults["data.image_size"] = list(metadata.data.size)
    return {key: defaults.get(key) if value is None else value for key, value in sweep.spec.identity.items()}


def evaluate_settings(sweep: Sweep) -> dict[str, Any]:
    """Return every key of `evaluate`. One that is off is `null`, so that runs with and without it can be compared."""
    config = sweep.spec.config
    settings = config.evaluate.model_dump(mode="json") | {"refit": config.refits}
    return {f"evaluate.{key}": "null" if value is None else value for key, value in settings.items()}


def as_params(settings: dict[str, Any], logged: Container[str] = ()) -> list[Param]:
    """Convert the settings that are not None to parameters. MLflow refuses to change one that is already `logged`."""
    texts = {re.sub(r"[^\w .-]", "_", key)[:250]: str(value) for key, value in settings.items() if value is not None}
    return [Param(key, text) for key, text in texts.items() if key not in logged]
