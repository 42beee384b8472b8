"""What to try next, and what to give up on. Optuna decides both."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState

from spotsweep.hashing import stable_seed
from spotsweep.records import Trial
from spotsweep.spec import space
from spotsweep.spec.recipe import Recipe
from spotsweep.spec.spec import Spec
from spotsweep.spec.validate import validate

optuna.logging.set_verbosity(optuna.logging.ERROR)
warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)

RANDOM_TRIALS = 5  # Before a model of the scores takes over.
DRAWS = 50  # To find a point that has not been tried.
STATES = {
    "complete": TrialState.COMPLETE,
    "pruned": TrialState.PRUNED,
    "diverged": TrialState.PRUNED,  # That steers samplers away from it, whereas they ignore a failure.
    "failed": TrialState.FAIL,
}


class Strategy:
    """Each compared group has its own study, so that neither sampling nor pruning crosses between them.

    Only the holder of a trial's claim calls `propose` and `should_prune` for it.
    """

    def __init__(
        self, spec: Spec, storage: optuna.storages.BaseStorage, name: str, catch_up: Callable[[], None] = lambda: None
    ) -> None:
        self._spec, self._catch_up = spec, catch_up
        pruner = _pruner(spec.config.search.pruner, max(recipe.train.epochs for recipe in spec.corners))
        known = optuna.get_all_study_names(storage)
        self._studies = [
            optuna.load_study(study_name=study, storage=storage, pruner=pruner)
            if (study := f"{name}-{group}") in known
            else optuna.create_study(
                study_name=study, storage=storage, pruner=pruner, direction="maximize", load_if_exists=True
            )
            for group in range(len(spec.groups))
        ]

    def propose(self, number: int) -> tuple[Recipe, dict[str, Any]]:
        """A trial's recipe and swept values. Asking again gives the same ones."""
        self._catch_up()
        study, trial = self._study(number), self._find(number)
        for _ in range(3):
            if trial and not any(
                other.user_attrs["params"] == trial.user_attrs["params"]
                for other in study.get_trials(deepcopy=False)[: trial.number]
            ):
                break
            if trial:  # Another worker drew the same point at the same moment.
                study.tell(trial.number, state=TrialState.FAIL, skip_if_finished=True)
            study.add_trial(self._sample(number))  # One write, so that a kill cannot leave half a point.
            trial = self._find(number)
        assert trial
        return Recipe.model_validate(trial.user_attrs["recipe"]), trial.user_attrs["params"]

    def should_prune(self, number: int, epoch: int, merit: float) -> bool:
        if self._spec.config.search.pruner == "none" or (found := self._find(number)) is None:
            return False
        if epoch in found.intermediate_values:
            return False  # It passed before it was resumed, and Optuna's verdicts are not repeatable.
        trial = optuna.Trial(self._study(number), found._trial_id)
        trial.report(merit, epoch)
        return trial.should_prune()

    def tell(self, records: dict[int, Trial], sign: int) -> None:
        """Pass on the results that the studies lack, those of workers that died before telling included."""
        for study in self._studies:
            for trial in study.get_trials(deepcopy=False, states=[TrialState.RUNNING]):
                record = records.get(trial.user_attrs["number"])
                if record and record.state != "running":
                    state = STATES[record.state]
                    value = sign * (record.score or 0) if state == TrialState.COMPLETE else None
                    with suppress(optuna.exceptions.UpdateFinishedTrialError):
                        study.tell(trial.number, value, state, skip_if_finished=True)

    def _study(self, number: int) -> optuna.Study:
        return self._studies[self._spec.plan[number].group]

    def _find(self, number: int) -> FrozenTrial | None:
        trials = self._study(number).get_trials(deepcopy=False)
        return next((trial for trial in reversed(trials) if trial.user_attrs["number"] == number), None)

    def _sample(self, number: int) -> FrozenTrial:
        spec, planned = self._spec, self._spec.plan[number]
        subspace, history = spec.groups[planned.group][1], self._study(number).get_trials(deepcopy=False)
        tried = [trial.user_attrs["params"] for trial in history]
        for draw in range(DRAWS):
            strategy = spec.config.search.strategy if draw < 3 else "random"
            scratch = optuna.create_study(
                direction="maximize", sampler=_sampler(strategy, stable_seed(spec.config.seed, number, draw))
            )
            if planned.grid_index is not None and draw == 0:
                asked, point = scratch.ask(), space.nth(subspace, planned.grid_index)
            else:
                scratch.add_trials(history if strategy in ("tpe", "gp") else [])
                point = space.draw(subspace, _chooser(asked := scratch.ask()))
            if spec.params(point) not in tried:
                break
        attributes = {
            "number": number,
            "params": spec.params(point),
            "recipe": validate(point).recipe.model_dump(mode="json", exclude_defaults=True),
        }
        return optuna.trial.create_trial(
            state=TrialState.RUNNING, params=asked.params, distributions=asked.distributions, user_attrs=attributes
        )


def _chooser(trial: optuna.Trial) -> Callable[[str, space.Choice | space.Range], float]:
    def choose(name: str, axis: space.Choice | space.Range) -> float:
        if isinstance(axis, space.Choice):
            count = len(axis.options)
            return (
                trial.suggest_int(name, 0, count - 1) if axis.ordered else trial.suggest_categorical(name, range(count))
            )
        if axis.kind == "int":
            return trial.suggest_int(name, int(axis.low), int(axis.high))
        return trial.suggest_float(name, axis.low, axis.high, log=axis.kind == "log")

    return choose


def _sampler(strategy: str, seed: int) -> optuna.samplers.BaseSampler:
    if strategy == "tpe":
        return optuna.samplers.TPESampler(seed=seed, n_startup_trials=RANDOM_TRIALS, multivariate=True, group=True)
    if strategy == "gp":
        return optuna.samplers.GPSampler(seed=seed, n_startup_trials=RANDOM_TRIALS)
    return optuna.samplers.RandomSampler(seed)


def _pruner(name: str, epochs: int) -> optuna.pruners.BasePruner:
    grace = max(1, epochs // 4)  # Strongly regularized trials start slowly.
    match name:
        case "median":
            return optuna.pruners.MedianPruner(n_startup_trials=3, n_warmup_steps=grace)
        case "halving":
            return optuna.pruners.SuccessiveHalvingPruner(min_resource=grace, reduction_factor=3)
        case "hyperband":
            return optuna.pruners.HyperbandPruner(max(1, epochs // 9), epochs, reduction_factor=3)
    return optuna.pruners.NopPruner()
