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
from spotsweep.search.prior import Prior, distribution
from spotsweep.spec import space
from spotsweep.spec.spec import Spec, Tree, validate

RANDOM_TRIALS = 5  # So many trials are random before a model of the scores takes over.
DRAWS = 50  # So many points are sampled in search of an untried one.
MODELLED_DRAWS = 3  # The first few come from the sweep's strategy, and the rest are random.
WARM_MODELLED_DRAWS = 10  # A sampler that knows earlier trials is surer, and so proposes tried points more often.
# The sampler learns from the best and the latest trials. With more, a long sweep would get slower to propose each one.
BEST_MODELLED = 25
LATEST_MODELLED = 175

Candidate = tuple[Tree, dict[str, Any]]  # A point, with the fields that describe it in an Optuna trial.


def sample(spec: Spec, number: int, history: list[FrozenTrial], prior: Prior) -> FrozenTrial:
    """Return a running trial at a point that has not been tried, or at a tried one if no other is left."""
    tried = list(map(params_of, history))
    candidates = _candidates(spec, number, history, prior)
    untried = ((point, fields) for point, fields in candidates if spec.params(point) not in tried)
    point, optuna_fields = next(untried, None) or next(_candidates(spec, number, history, prior))
    recipe = validate(point).recipe.model_dump(mode="json", exclude_defaults=True)
    attributes = {"number": number, "params": spec.params(point), "recipe": recipe}
    return create_trial(state=TrialState.RUNNING, user_attrs=attributes, **optuna_fields)


def params_of(trial: FrozenTrial) -> dict[str, Any]:
    """Return the values that a trial gives to the swept keys."""
    return trial.user_attrs["params"]


def _candidates(spec: Spec, number: int, history: list[FrozenTrial], prior: Prior) -> Iterator[Candidate]:
    """Yield points in order of preference."""
    planned = spec.plan[number]
    strategy = spec.config.search.strategy
    _, subspace = spec.groups[planned.group]
    if repeated := _earlier_point(spec, number, history, prior):
        yield _ask(subspace, RandomSampler(stable_seed(spec.config.seed, number)), [], fixed=repeated)
    if planned.grid_index is not None:
        yield space.nth(subspace, planned.grid_index), {}
    if prior.winner and (displaced := spec.plan[prior.first_number].grid_index) is not None:
        yield space.nth(subspace, displaced), {}  # In a grid, the earlier winner has changed places with this point.
    evidence = prior.trials(history) + history
    modelled_draws = WARM_MODELLED_DRAWS if prior.winner else MODELLED_DRAWS
    for draw in range(DRAWS):
        seed = stable_seed(spec.config.seed, number, draw)
        sampler, known = _sampler(strategy if draw < modelled_draws else "random", seed, evidence)
        yield _ask(subspace, sampler, known, fixed={})
    if (points := space.size(subspace)) < math.inf:
        for index in range(int(points)):
            yield space.nth(subspace, index), {}


def _earlier_point(spec: Spec, number: int, history: list[FrozenTrial], prior: Prior) -> dict[str, float]:
    """Return the parameters of the earlier sweep's trial that this one should repeat, if there is one."""
    if number == prior.first_number:
        return prior.winner
    is_modelled = spec.config.search.strategy in ("tpe", "gp") and spec.plan[number].grid_index is None
    return prior.runner_up(history) if is_modelled else {}


def _ask(subspace: Tree, sampler: BaseSampler, known: list[FrozenTrial], fixed: dict[str, float]) -> Candidate:
    """Have a sampler that knows these trials choose all of a point's parameters but the `fixed` ones."""
    scratch = optuna.create_study(direction="maximize", sampler=sampler)
    scratch.add_trials(known)
    if fixed:
        scratch.enqueue_trial(fixed)
    asked = scratch.ask()
    point = space.draw(subspace, partial(_choose, asked))
    return point, {"params": asked.params, "distributions": asked.distributions}


def _sampler(strategy: str, seed: int, history: list[FrozenTrial]) -> tuple[BaseSampler, list[FrozenTrial]]:
    """Return a strategy's sampler, and the trials that it learns from."""
    if strategy == "tpe":
        tpe = TPESampler(seed=seed, n_startup_trials=RANDOM_TRIALS, multivariate=True, group=True)
        return tpe, _best_and_latest(history)
    if strategy == "gp":
        # GP models only the keys that every point has. TPE takes those inside a choice of blocks.
        tpe = TPESampler(seed=seed, n_startup_trials=RANDOM_TRIALS, multivariate=False)
        gp = GPSampler(seed=seed, n_startup_trials=RANDOM_TRIALS, independent_sampler=tpe)
        return gp, _all_scored(_best_and_latest(history))
    return RandomSampler(seed), []


def _best_and_latest(history: list[FrozenTrial]) -> list[FrozenTrial]:
    earlier = history[:-LATEST_MODELLED]
    latest = history[-LATEST_MODELLED:]
    if len(earlier) > BEST_MODELLED:
        complete = (trial for trial in earlier if trial.state == TrialState.COMPLETE)
        earlier = heapq.nlargest(BEST_MODELLED, complete, key=lambda trial: trial.values[0])
    return earlier + latest


def _all_scored(history: list[FrozenTrial]) -> list[FrozenTrial]:
    """Mark the pruned trials complete, because GP ignores a trial that is not.

    A pruned trial counts by its last score, and a diverged one as the worst.
    """
    worst = min((trial.value for trial in history if trial.value is not None), default=0)

    def completed(trial: FrozenTrial) -> FrozenTrial:
        value = worst if trial.value is None else trial.value
        return create_trial(params=trial.params, distributions=trial.distributions, value=value)

    return [completed(trial) if trial.state == TrialState.PRUNED else trial for trial in history]


def _choose(trial: optuna.Trial, name: str, axis: space.Choice | space.Range) -> float:
    """Have Optuna pick an index for a choice, or a value for a range."""
    return trial._suggest(name, distribution(axis))
