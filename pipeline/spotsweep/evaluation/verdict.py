"""Whether the winner is over- or undertrained, and what usually helps."""

import math
from dataclasses import dataclass

from spotsweep.spec.recipe import Recipe

OVERTRAINED_GAP = 0.05  # Between training and validation accuracy. The gap must also exceed twice its standard error.
UNDERTRAINED_ACCURACY = 0.90  # On the training images.


@dataclass(frozen=True)
class Verdict:
    """A verdict tells the user how well the model fits, what that means, and what to try next."""

    name: str
    meaning: str
    remedies: list[str]  # Lines for a sweep file.


def verdict(train: float, val: float, val_images: float, recipe: Recipe) -> Verdict:
    """Diagnose the fit. `train` and `val` are accuracies, plain or balanced, both measured in evaluation mode."""
    noise = 2 * math.sqrt(val * (1 - val) / val_images)
    if train - val > max(OVERTRAINED_GAP, noise):
        remedies = [
            "augment: {shift: {uniform: [0, 0.15]}, erase: {uniform: [0, 0.5]}}",
            "regularize: {dropout: {uniform: [0, 0.5]}, l2: {log: [1e-6, 1e-3]}}",
        ]
        meaning = "It does clearly better on images that it has seen. More images help most."
        return Verdict("overtrained", meaning, [] if recipe.model.is_probe_only else remedies)
    if train < UNDERTRAINED_ACCURACY:
        meaning = "It gets many of its own training images wrong, or their labels are noisy."
        return Verdict("undertrained", meaning, _remedies_for_undertraining(recipe))
    return Verdict("well fitted", "It scores well on its training images, and about as well on validation.", [])


def _remedies_for_undertraining(recipe: Recipe) -> list[str]:
    model = recipe.model
    remedies = [] if model.is_probe_only else [f"train: {{epochs: {2 * recipe.train.epochs}}}"]
    if model.width:
        remedies.append(f"model: {{name: {model.name}, width: {2 * model.width}}}")
    if model.freeze != "none":
        remedies.append(f"model: {{name: {model.name}, freeze: none}}")
    return remedies
