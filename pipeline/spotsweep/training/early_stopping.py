"""Early stopping: when training ends, and which epoch's weights are the best."""

from collections.abc import Callable

import numpy as np

# Each epoch has a "val_loss" and, under the stored key "merit", its objective value, of which more is better.
Curve = list[dict[str, float]]

NOISE_DEVIATIONS = 1.5  # docs/methods.md compares this with other values.
PERMUTATIONS = 24


def best_epoch(curve: Curve) -> int:
    """Return the best epoch's index. The loss breaks ties in the score, which a small validation split often gives."""
    ranks = [(epoch["merit"], -epoch["val_loss"]) for epoch in curve]
    return ranks.index(max(ranks))


def has_stalled(curve: Curve, patience: int, warmup_epochs: int) -> bool:
    """Whether more than `patience` epochs have passed since the warm-up with no better score and no lower loss."""
    if not curve:
        return False
    highest_score = int(np.argmax([epoch["merit"] for epoch in curve]))
    lowest_loss = int(np.argmin([epoch["val_loss"] for epoch in curve]))
    last_improvement = max(highest_score, lowest_loss, warmup_epochs - 1)
    return len(curve) - 1 - last_improvement > patience


def leads_beyond_noise(best: np.ndarray, last: np.ndarray, objective: Callable[[np.ndarray], float]) -> bool:
    """Whether one epoch's validation logits score better than another's by more than chance would give.

    The noise is that of a paired permutation test, which suits any metric: it is the lead that remains when each
    image's two predictions are swapped at random.
    """
    swaps = np.random.default_rng(0).random((PERMUTATIONS, len(best), 1)) < 0.5
    chance_leads = [objective(np.where(swap, last, best)) - objective(np.where(swap, best, last)) for swap in swaps]
    lead = objective(best) - objective(last)
    noise = np.sqrt(np.mean(np.square(chance_leads)))
    return bool(lead > NOISE_DEVIATIONS * noise)
