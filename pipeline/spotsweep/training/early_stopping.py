"""Early stopping: when a run ends, and which epoch's weights it keeps."""

from collections.abc import Callable

import numpy as np

Curve = list[dict[str, float]]  # Each epoch's `merit`, of which more is better, and its `val_loss`.

NOISE_DEVIATIONS = 1.5  # docs/methods.md compares this with other values.
SWAPS = 24


def best_epoch(curve: Curve) -> int:
    """Its index. The loss decides between equal scores, which a small validation split often gives."""
    ranks = [(epoch["merit"], -epoch["val_loss"]) for epoch in curve]
    return ranks.index(max(ranks))


def has_stalled(curve: Curve, patience: int, warmup_epochs: int) -> bool:
    """Whether more than `patience` epochs have passed since the warm-up with no better score and no lower loss."""
    if not curve:
        return False
    highest_score = int(np.argmax([epoch["merit"] for epoch in curve]))
    lowest_loss = int(np.argmin([epoch["val_loss"] for epoch in curve]))
    return len(curve) - 1 - max(highest_score, lowest_loss, warmup_epochs - 1) > patience


def leads_beyond_noise(best: np.ndarray, last: np.ndarray, merit: Callable[[np.ndarray], float]) -> bool:
    """Whether one epoch's validation logits score better than another's by more than chance would give.

    The noise is that of a paired permutation test, which suits any metric: it is the lead that remains when each
    image's two predictions are swapped at random.
    """
    swaps = np.random.default_rng(0).random((SWAPS, len(best), 1)) < 0.5
    chance_leads = [merit(np.where(swap, last, best)) - merit(np.where(swap, best, last)) for swap in swaps]
    return bool(merit(best) - merit(last) > NOISE_DEVIATIONS * np.sqrt(np.mean(np.square(chance_leads))))
