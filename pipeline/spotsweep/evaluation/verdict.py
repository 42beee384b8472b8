"""Whether the winner is over- or undertrained, and what usually helps."""

import math
from dataclasses import dataclass
from typing import Any

from spotsweep.spec.recipe import Recipe

OVERTRAINED_GAP = 0.05  # Between the training and validation scores. The gap must also exceed twice its standard error.
UNDERTRAINED_SCORE = 0.90  # On the training images.
REGULARIZERS = {"augment.shift": 0.1, "augment.erase": 0.25, "regularize.dropout": 0.3}


@dataclass(frozen=True)
class Verdict:
    """A verdict tells the user how well the model fits, what that means, and what to try next."""

    name: str
    meaning: str
    remedies: dict[str, Any]  # Values to try beside the winner's, by dotted key.


def verdict(train: float, val: float, val_images: float, recipe: Recipe) -> Verdict:
    """Diagnose the fit. `train` and `val` are scores of at most 1, both measured in evaluation mode."""
    if math.isnan(train - val):
        return Verdict("of unknown fit", "There are too few images to tell.", {})
    noise = 2 * math.sqrt(max(0, val * (1 - val)) / val_images)
    if train - val > max(OVERTRAINED_GAP, noise):
        meaning = "It does clearly better on images that it has seen. More images help most."
        return Verdict("overtrained", meaning, {} if recipe.model.is_probe_only else REGULARIZERS)
    if train < UNDERTRAINED_SCORE:
        meaning = "It does not fit its own training images well, or their labels are noisy."
        return Verdict("undertrained", meaning, _remedies_for_undertraining(recipe))
    return Verdict("well fitted", "It scores well on its training images, and about as well on validation.", {})


def _remedies_for_undertraining(recipe: Recipe) -> dict[str, Any]:
    if recipe.model.is_probe_only:
        return {}
    remedies: dict[str, Any] = {"train.epochs": 2 * recipe.train.epochs}
    if recipe.model.width:
        remedies["model.width"] = 2 * recipe.model.width
    if recipe.model.freeze != "none":
        remedies["model.freeze"] = "none"
    return remedies
