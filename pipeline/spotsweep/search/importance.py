"""Which hyperparameters mattered, by Optuna's PED-ANOVA."""

import warnings
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution

from spotsweep.state.records import Trial

MIN_TRIALS = 6
MIN_TOP_TRIALS = 3  # PED-ANOVA compares the best trials with the others, and one or two would be mere luck.


def importances(trials: list[Trial], keys: list[str], sign: int) -> list[tuple[str, float]]:
    """Return each key's share of the importance, largest first, or nothing if there is too little to compare."""
    if len(trials) < MIN_TRIALS or len(keys) < 2 or len({trial.score for trial in trials}) < 2:
        return []
    study = _study_of(trials, keys, sign)
    top_share = max(0.2, MIN_TOP_TRIALS / len(trials))
    with warnings.catch_warnings(action="ignore"):
        evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=top_share)
        return list(optuna.importance.get_param_importances(study, evaluator=evaluator).items())


def _study_of(trials: list[Trial], keys: list[str], sign: int) -> optuna.Study:
    """Build a study of the trials, in which each value is replaced by its index among its key's levels."""
    levels = {key: _levels([trial.params[key] for trial in trials if key in trial.params]) for key in keys}
    distributions = {key: _distribution(levels[key]) for key in keys}
    study = optuna.create_study(direction="maximize")
    for trial in trials:
        params = {key: levels[key].index(trial.params[key]) for key in keys if key in trial.params}
        study.add_trial(
            optuna.create_trial(
                params=params,
                distributions={key: distributions[key] for key in params},
                value=sign * (trial.score or 0),
            )
        )
    return study


def _levels(values: list[Any]) -> list[Any]:
    """Return the distinct values. Numbers are sorted, so that a value's index is its rank, on any scale."""
    if _are_numbers(values):
        return sorted(set(values))
    return list({repr(value): value for value in values}.values())


def _distribution(levels: list[Any]) -> BaseDistribution:
    if _are_numbers(levels):
        return IntDistribution(0, len(levels) - 1)
    return CategoricalDistribution(range(len(levels)))


def _are_numbers(values: list[Any]) -> bool:
    return all(type(value) in (int, float) for value in values)
