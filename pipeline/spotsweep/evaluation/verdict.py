"""Whether the winner is over- or undertrained, and what usually helps."""

import math
from dataclasses import dataclass

from spotsweep.spec.recipe import Recipe

GAP = 0.05  # Between training and validation. It must also be twice its own standard error.
POOR = 0.90


@dataclass(frozen=True)
class Verdict:
    name: str
    meaning: str
    remedies: list[str]  # Lines for a sweep file.


def verdict(train: float, val: float, val_images: int, recipe: Recipe) -> Verdict:
    """The scores are accuracies, plain or balanced, both measured in evaluation mode."""
    noise = 2 * math.sqrt(val * (1 - val) / val_images)
    if train - val > max(GAP, noise):
        remedies = [
            "augment: {shift: {uniform: [0, 0.15]}, erase: {uniform: [0, 0.5]}}",
            "regularize: {dropout: {uniform: [0, 0.5]}, l2: {log: [1e-6, 1e-3]}}",
        ]
        meaning = "It does clearly better on images that it has seen. More images help most."
        return Verdict("overtrained", meaning, remedies)
    if train < POOR:
        model, remedies = recipe.model, [f"train: {{epochs: {2 * recipe.train.epochs}}}"]
        if model.width:
            remedies.append(f"model: {{name: {model.name}, width: {2 * model.width}}}")
        if model.freeze != "none":
            remedies.append(f"model: {{name: {model.name}, freeze: none}}")
        meaning = "It gets many of its own training images wrong, or their labels are noisy."
        return Verdict("undertrained", meaning, remedies)
    return Verdict("well fitted", "It scores well on its training images, and about as well on validation.", [])
