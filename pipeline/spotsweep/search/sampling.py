"""Choosing a trial's point, from the trials so far."""

import heapq
import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import optuna
from optuna.samplers import BaseSampler, GPSampler, RandomSampler, TPESampler
from optuna.trial import FrozenTrial, TrialState, create_trial

from spotsweep.hashing import stable_seed
from spotsweep.spec import space
from spotsweep.spec.spec import Spec, Tree, validate

RANDOM_TRIALS = 5  # Before a model of the scores takes over.
MODELLED_DRAWS = 3
DRAWS = 50
BEST_MODELLED, LATEST_MODELLED = 25, 175  # With more, each trial of a long sweep would take longer to propose.


def sample(spec: Spec, number: int, history: list[FrozenTrial]) -> FrozenTrial:
    """A running trial at a point that has not been tried, if there is one."""
    tried = list(map(params_of, history))
    untried = (each for each in _candidates(spec, number, history) if spec.params(each[0]) not in tried)
    point, drawn = next(untried, None) or next(_candidates(spec, number, history))
    recipe = validate(point).recipe.model_dump(mode="json", exclude_defaults=True)
    attributes = {"number": number, "params": spec.params(point), "recipe": recipe}
    return create_trial(state=TrialState.RUNNING, user_attrs=attributes, **drawn)


def params_of(trial: FrozenTrial) -> dict[str, Any]:
    return trial.user_attrs["params"]


def _candidates(spec: Spec, number: int, history: list[FrozenTrial]) -> Iterator[tuple[Tree, dict[str, Any]]]:
    """Points, the most wanted first, each with what Optuna knows it by."""
    planned, strategy = spec.plan[number], spec.config.search.strategy
    subspace = spec.groups[planned.group][1]
    if planned.grid_index is not None:
        yield space.nth(subspace, planned.grid_index), {}
    for draw in range(DRAWS):
        seed = stable_seed(spec.config.seed, number, draw)
        sampler, known = _sampler(strategy if draw < MODELLED_DRAWS else "random", seed, history)
        scratch = optuna.create_study(direction="maximize", sampler=sampler)
        scratch.add_trials(known)
        point = space.draw(subspace, partial(_choose, asked := scratch.ask()))
        yield point, {"params": asked.params, "distributions": asked.distributions}
    if (points := space.size(subspace)) < math.inf:
        yield from ((space.nth(subspace, index), {}) for index in range(int(points)))


def _sampler(strategy: str, seed: int, history: list[FrozenTrial]) -> tuple[BaseSampler, list[FrozenTrial]]:
    """With the trials that it learns from."""
    if strategy == "tpe":
        return TPESampler(seed=seed, n_startup_trials=RANDOM_TRIALS, multivariate=True, group=True), _best_and_latest(
            history
        )
    if strategy == "gp":
        # It models only the keys that every point has. TPE takes those inside a choice of blocks.
        others = TPESampler(seed=seed, n_startup_trials=RANDOM_TRIALS, multivariate=False)
        return GPSampler(seed=seed, n_startup_trials=RANDOM_TRIALS, independent_sampler=others), _all_scored(
            _best_and_latest(history)
        )
    return RandomSampler(seed), []


def _best_and_latest(history: list[FrozenTrial]) -> list[FrozenTrial]:
    earlier, latest = history[:-LATEST_MODELLED], history[-LATEST_MODELLED:]
    if len(earlier) > BEST_MODELLED:
        complete = (trial for trial in earlier if trial.state == TrialState.COMPLETE)
        earlier = heapq.nlargest(BEST_MODELLED, complete, key=lambda trial: trial.values[0])
    return earlier + latest


def _all_scored(history: list[FrozenTrial]) -> list[FrozenTrial]:
    """GP ignores a trial that is not complete. A pruned one counts by its last score, a diverged one as the worst."""
    worst = min((trial.value for trial in history if trial.value is not None), default=0)

    def completed(trial: FrozenTrial) -> FrozenTrial:
        value = worst if trial.value is None else trial.value
        return create_trial(params=trial.params, distributions=trial.distributions, value=value)

    return [completed(trial) if trial.state == TrialState.PRUNED else trial for trial in history]


def _choose(trial: optuna.Trial, name: str, axis: space.Choice | space.Range) -> float:
    match axis:
        case space.Choice(ordered=True):
            return trial.suggest_int(name, 0, len(axis.options) - 1)
        case space.Choice():
            return trial.suggest_categorical(name, range(len(axis.options)))
        case space.Range(kind="int"):
            return trial.suggest_int(name, int(axis.low), int(axis.high))
    return trial.suggest_float(name, axis.low, axis.high, log=axis.kind == "log")
