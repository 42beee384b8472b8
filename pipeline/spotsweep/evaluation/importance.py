"""Which hyperparameters made a difference that noise cannot explain.

The trials' ranks are regressed on the hyperparameters, each with a smooth effect of its own. A hyperparameter counts if
an F-test shows that it adds to the others, and its effect on the score is larger than the validation split's noise.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import stats

from spotsweep.spec.space import is_number
from spotsweep.state.records import Trial

FALSE_ALARMS = 0.05  # The chance that any hyperparameter passes the F-test although none has an effect.
MAX_LEVELS = 3  # A number with more distinct values gets a polynomial, in place of an effect for each value.
TRIALS_FOR_A_CUBIC = 30
# Among many equal trials, the best and the worst lie about this many times the noise apart.
NOISE_RANGE = 3


@dataclass(frozen=True)
class Importances:
    shares: dict[str, float]  # Of the variance of the trials' ranks, largest first. Only those that count have one.
    scores_differ: bool  # Whether the trials lie further apart than noise explains.


def varied_keys(trials: list[Trial], swept: list[str]) -> list[str]:
    """Return the keys that were searched. A fixed value inside a block is left out: it only follows from its block."""
    keys = dict.fromkeys(key for trial in trials for key in trial.params)
    varied: list[str] = []
    for key in sorted(keys, key=lambda key: (key in swept, not key.endswith(".name"))):
        having = [trial for trial in trials if key in trial.params]
        if key in swept:
            is_varied = not _follows_from([], key, having)
        else:  # It may still be what tells two blocks apart, by its value or by being there.
            section = [other for other in varied if other.partition(".")[0] == key.partition(".")[0]]
            is_varied = not _follows_from(section, key, having if section else trials)
        if is_varied:
            varied.append(key)
    return [key for key in keys if key in varied]


def _follows_from(others: list[str], key: str, trials: list[Trial]) -> bool:
    def combinations(keys: list[str]) -> int:
        return len({tuple(repr(trial.params.get(key)) for key in keys) for trial in trials})

    return combinations([*others, key]) == combinations(others)


def importances(trials: list[Trial], keys: list[str], sign: int, noise: float) -> Importances:
    """Weigh the keys. `noise` is the least difference in score that the validation images can show."""
    values = _objective_values(trials, sign, noise)
    scores_differ = bool(len(values) > 1 and np.ptp(values) > NOISE_RANGE * noise)
    if len(keys) == 1 and scores_differ:
        return Importances({keys[0]: 1.0}, scores_differ)
    ranks = stats.rankdata(values)
    if not keys or not np.ptp(ranks):
        return Importances({}, scores_differ)
    effects = _significant({key: _basis([trial.params.get(key) for trial in trials]) for key in keys}, ranks)
    shares = {}
    for count, key in enumerate(effects):
        before = _residual(list(effects.values())[:count], ranks)[0]
        after = _residual(list(effects.values())[: count + 1], ranks)[0]
        if _effect_size(effects, key, values) > noise:
            shares[key] = (before - after) / _residual([], ranks)[0]
    return Importances(dict(sorted(shares.items(), key=lambda item: -item[1])), scores_differ)


def _objective_values(trials: list[Trial], sign: int, noise: float) -> np.ndarray:
    """A diverged trial counts as clearly worse than the worst."""
    scored = [sign * trial.score for trial in trials if trial.score is not None]
    floor = min(scored, default=0) - 2 * NOISE_RANGE * noise
    return np.array([floor if trial.score is None else sign * trial.score for trial in trials])


def _basis(values: list[Any]) -> np.ndarray:
    """Return the columns in which one hyperparameter's effect is expressed. They are 0 for a trial that lacks it."""
    numbers = np.array([value if is_number(value) else np.nan for value in values], float)
    has_number = ~np.isnan(numbers)
    if len(set(numbers[has_number])) <= MAX_LEVELS:
        _, levels = np.unique(list(map(repr, values)), return_inverse=True)
        return np.eye(levels.max() + 1)[levels]
    positions = stats.zscore(stats.rankdata(numbers[has_number]))  # Ranks suit any scale.
    powers = positions[:, None] ** np.arange(1, 4 if len(positions) >= TRIALS_FOR_A_CUBIC else 3)
    columns = np.zeros((len(values), powers.shape[1]))
    columns[has_number] = powers - powers.mean(0)
    return columns


def _significant(bases: dict[str, np.ndarray], ranks: np.ndarray) -> dict[str, np.ndarray]:
    """Choose keys by stepwise regression: add the most telling, and at the end drop those that others now explain."""
    level = FALSE_ALARMS / len(bases)
    chosen: dict[str, np.ndarray] = {}
    while p_values := {key: _p_value(chosen | {key: bases[key]}, key, ranks) for key in bases if key not in chosen}:
        best = min(p_values, key=p_values.__getitem__)
        if p_values[best] > level:
            break
        chosen[best] = bases[best]
    for key in list(chosen):
        if _p_value(chosen, key, ranks) > level:
            del chosen[key]
    return chosen


def _p_value(bases: dict[str, np.ndarray], key: str, ranks: np.ndarray) -> float:
    """Return the F-test's p-value for what one key adds to the others."""
    without, freedom_without = _residual([basis for other, basis in bases.items() if other != key], ranks)
    remaining, freedom = _residual(list(bases.values()), ranks)
    if not freedom or freedom == freedom_without or without - remaining < 1e-6:
        return 1.0
    added = freedom_without - freedom
    return float(stats.f.sf((without - remaining) / added / (max(remaining, 1e-9) / freedom), added, freedom))


def _residual(bases: list[np.ndarray], values: np.ndarray) -> tuple[float, int]:
    """Return the sum of squares that a least-squares fit leaves, and its degrees of freedom."""
    design = np.column_stack([*bases, np.ones(len(values))])
    coefficients, _, rank, _ = np.linalg.lstsq(design, values)
    return float(((design @ coefficients - values) ** 2).sum()), len(values) - int(rank)


def _effect_size(bases: dict[str, np.ndarray], key: str, values: np.ndarray) -> float:
    """Return the difference in score between a key's best and worst value, with the other keys accounted for."""
    others = [basis for other, basis in bases.items() if other != key]
    design = np.column_stack([bases[key], *others, np.ones(len(values))])
    coefficients = np.linalg.lstsq(design, values)[0]
    return float(np.ptp(bases[key] @ coefficients[: bases[key].shape[1]]))
