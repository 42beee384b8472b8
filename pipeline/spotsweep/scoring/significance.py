"""Whether one model is better than another on the same images, or only luckier: paired permutation tests."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

CONFIDENCE = 0.95
POWER = 0.8  # The chance that the further images which a verdict asks for do settle it.
PERMUTATIONS = 4096  # With up to 12 groups on which the models differ, these are all that there are.
SWAPS = 399  # For a metric that must be computed again after each permutation.
FEWEST_WINS = math.ceil(-math.log2(1 - CONFIDENCE))  # Fewer than this many in a row could be luck.


@dataclass(frozen=True)
class Lead:
    """A lead says how far the second of two models is ahead of the first.

    Each p-value is the chance of such a lead between equally good models.
    """

    p_better: float
    p_worse: float
    more_images: int | None  # About how many would settle it if the gap holds. None if there is no gap.

    @property
    def is_better(self) -> bool:
        return self.leader(sides=1) == "second"

    def leader(self, sides: int) -> str | None:
        """Return `first` or `second`, if that model leads by more than chance in a test with so many sides."""
        p_values = {"first": self.p_worse, "second": self.p_better}
        return next((name for name, p_value in p_values.items() if sides * p_value <= 1 - CONFIDENCE), None)


def lead_of_gains(gains: np.ndarray, groups: np.ndarray, penalties: tuple[float, float] = (0, 0)) -> Lead:
    """Test a lead that is a sum of one gain for each image. Between equals, a group is as likely to favour either.

    `penalties` are counted against the first and the second model when it is the one that claims to be better.
    """
    _, group_indices = np.unique(groups, return_inverse=True)
    group_gains = np.bincount(group_indices, gains)
    first_penalty, second_penalty = penalties
    leader_penalty = second_penalty if group_gains.sum() > 0 else first_penalty
    return Lead(
        p_better=_p_value(np.append(group_gains, -second_penalty)),
        p_worse=_p_value(np.append(-group_gains, -first_penalty)),
        more_images=_more_images(group_gains.sum(), (group_gains**2).sum(), leader_penalty, len(gains)),
    )


def lead_of_swaps(
    score: Callable[[np.ndarray], float], first: np.ndarray, second: np.ndarray, groups: np.ndarray
) -> Lead:
    """Test a lead in any score, of which more is better, by swapping groups of rows between the two models."""
    names, members = np.unique(groups, return_inverse=True)
    random = np.random.default_rng(0)
    chance = np.empty(SWAPS)
    for index in range(SWAPS):
        swap = (random.random(len(names)) < 0.5)[members, None]
        chance[index] = score(np.where(swap, first, second)) - score(np.where(swap, second, first))
    lead = score(second) - score(first)
    if math.isnan(lead):
        return Lead(1, 1, None)
    return Lead(
        p_better=float(1 + np.sum(chance >= lead - 1e-12)) / (1 + SWAPS),
        p_worse=float(1 + np.sum(chance <= lead + 1e-12)) / (1 + SWAPS),
        more_images=_more_images(lead, float(np.mean(chance**2)), 0, len(groups)),
    )


def _p_value(gains: np.ndarray) -> float:
    from scipy.stats import permutation_test

    gains = gains[np.abs(gains) > 1e-12]
    if len(gains) < 2:
        return 0.5 if gains.sum() > 0 else 1.0
    test = permutation_test(
        [gains], np.sum, permutation_type="samples", n_resamples=PERMUTATIONS, batch=256, alternative="greater", rng=0
    )
    return float(test.pvalue)


def _more_images(lead: float, variance: float, penalty: float, images: int) -> int | None:
    """Estimate how many more images would settle the comparison, or return None if neither model leads.

    With more images a lead grows in proportion, its noise by the square root, and the penalty not at all.
    """
    if abs(lead) < 1e-9:
        return None
    z = NormalDist().inv_cdf(CONFIDENCE) + NormalDist().inv_cdf(POWER)
    factor = z**2 * variance / lead**2 + (1 + z) * penalty / abs(lead)
    return max(1, math.ceil(images * (factor - 1)))
