"""Everything random about an epoch's data, from its seed alone."""

import numpy as np

from spotsweep.spec.recipe import Recipe
from spotsweep.spec.shape import Shape
from spotsweep.training import augment


def plan_epoch(
    recipe: Recipe, shape: Shape, labels: np.ndarray, rows: np.ndarray, seed: int
) -> tuple[np.ndarray, augment.Draws]:
    """The order in which `rows` are visited, and each visit's label, weight and augmentation."""
    random = np.random.default_rng(seed)
    sizes = np.bincount(labels[rows], minlength=shape.classes)
    evening = len(rows) / (np.count_nonzero(sizes) * sizes.clip(min=1))  # Its mean over the images is 1.
    if recipe.balance == "oversample":
        order = random.choice(rows, len(rows), p=evening[labels[rows]] / len(rows))
    else:
        order = random.permutation(rows)
    draws = augment.draw(recipe.augment, len(order), shape.size, seed) | {"label": labels[order]}
    if recipe.balance == "weights":
        draws["weight"] = evening[labels[order]].astype(np.float32)
    if recipe.regularize.label_noise:
        replaced = random.random(len(order)) < recipe.regularize.label_noise
        draws["label"] = np.where(replaced, random.integers(shape.classes, size=len(order)), draws["label"])
    return order, draws
