"""A sweep's Optuna studies: what has been tried, how it did, and what to give up on."""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState

from spotsweep.search.database import open_database, retry_during_outage
from spotsweep.search.journal import Journal
from spotsweep.search.prior import Prior
from spotsweep.search.sampling import RANDOM_TRIALS, params_of, sample
from spotsweep.spec.recipe import Recipe
from spotsweep.spec.spec import Spec
from spotsweep.state.records import Trial
from spotsweep.state.sweep import Sweep
from spotsweep.state.warm_start import EarlierTrial

MAX_RESAMPLES = 2  # A trial is sampled again when another worker got the same point at the same moment.
STATES = {
    "complete": TrialState.COMPLETE,
    "pruned": TrialState.PRUNED,
    "diverged": TrialState.PRUNED,  # That steers samplers away from it, whereas they ignore a failure.
    "failed": TrialState.FAIL,
}


class Searcher:
    """A searcher proposes a sweep's trials and decides which to prune.

    Each compared group has its own study, so that neither sampling nor pruning crosses between groups. Only the holder
    of a trial's claim calls `propose` and `should_prune` for it.
    """

    def __init__(
        self,
        spec: Spec,
        storage: optuna.storages.BaseStorage,
        name: str,
        catch_up: Callable[[], None] = lambda: None,
        earlier: Sequence[EarlierTrial] = (),
    ) -> None:
        self._spec = spec
        self._catch_up = catch_up
        self._priors = [Prior(spec, group, earlier) for group in range(len(spec.groups))]
        self._lock = threading.Lock()  # The lanes of a process share one searcher.
        pruner = _pruner(spec.config.search.pruner, max(recipe.train.epochs for recipe in spec.corners))
        known = optuna.get_all_study_names(storage)  # Failing to create a study would still write to the journal.
        study_names = [f"{name}-{group}" for group in range(len(spec.groups))]
        for study_name in study_names:
            if study_name not in known:
                optuna.create_study(study_name=study_name, storage=storage, direction="maximize", load_if_exists=True)
        self._studies = [
            optuna.load_study(study_name=study_name, storage=storage, pruner=pruner) for study_name in study_names
        ]

    @retry_during_outage
    def propose(self, number: int) -> tuple[Recipe, dict[str, Any]]:
        """Return a trial's recipe and swept values. Asking again gives the same ones."""
        with self._lock:
            self._catch_up()
            study = self._study(number)
            trial = self._find(number) or self._add(number)
            for _ in range(MAX_RESAMPLES):
                earlier = study.get_trials(deepcopy=False)[: trial.number]
                if params_of(trial) not in map(params_of, earlier):
                    break
                study.tell(trial.number, state=TrialState.FAIL, skip_if_finished=True)
                trial = self._add(number)
        return Recipe.model_validate(trial.user_attrs["recipe"]), params_of(trial)

    def has_enough_results(self, number: int, unfinished: list[int]) -> bool:
        """Return whether a trial is worth proposing now, or had better wait for the results of running ones.

        TPE and GP need the results of their random trials, and of at least half of all the earlier trials.
        """
        plan = self._spec.plan
        earlier = (number - len(self._spec.backbones)) // len(self._spec.groups)
        is_modelled = self._spec.config.search.strategy in ("tpe", "gp") and plan[number].grid_index is None
        if not is_modelled or earlier < RANDOM_TRIALS:
            return True
        awaited = sum(other < number and plan[other].group == plan[number].group for other in unfinished)
        return earlier - awaited >= max(RANDOM_TRIALS, earlier / 2)

    @retry_during_outage
    def should_prune(self, number: int, epoch: int, objective_value: float) -> bool:
        """Report an epoch's objective value, and return whether the trial should stop there."""
        if self._spec.config.search.pruner == "none":
            return False
        with self._lock:
            found = self._find(number)
            if found is None or epoch in found.intermediate_values:
                return False  # The trial passed this epoch before it resumed, and Optuna's verdicts are not repeatable.
            trial = optuna.Trial(self._study(number), found._trial_id)
            trial.report(objective_value, epoch)
            return trial.should_prune()

    @retry_during_outage
    def tell(self, records: dict[int, Trial], sign: int) -> None:
        """Pass on the results that the studies lack, those of workers that died before telling included."""
        with self._lock:
            for study in self._studies:
                for trial in study.get_trials(deepcopy=False, states=[TrialState.RUNNING]):
                    record = records.get(trial.user_attrs["number"])
                    if record and record.state != "running":
                        _finish(study, trial, STATES[record.state], sign * (record.score or 0))

    def _add(self, number: int) -> FrozenTrial:
        """Sample a trial and add it to its study in one write, so that a kill cannot leave half a point."""
        study = self._study(number)
        prior = self._priors[self._spec.plan[number].group]
        study.add_trial(sample(self._spec, number, study.get_trials(deepcopy=False), prior))
        added = self._find(number)
        assert added
        return added

    def _study(self, number: int) -> optuna.Study:
        return self._studies[self._spec.plan[number].group]

    def _find(self, number: int) -> FrozenTrial | None:
        """Return the latest Optuna trial for a trial number, which has several if it was sampled again."""
        trials = self._study(number).get_trials(deepcopy=False)
        return next((trial for trial in reversed(trials) if trial.user_attrs["number"] == number), None)


def _finish(study: optuna.Study, trial: FrozenTrial, state: TrialState, objective_value: float) -> None:
    value = objective_value if state == TrialState.COMPLETE else None
    with suppress(optuna.exceptions.UpdateFinishedTrialError):
        study.tell(trial.number, value, state, skip_if_finished=True)


def open_searcher(sweep: Sweep, database_url: str | None) -> Searcher:
    """Open a sweep's studies in the user's database, or without one, in the sweep folder's journal."""
    earlier = sweep.warm_start.trials
    if database_url:
        return Searcher(sweep.spec, open_database(database_url), f"spotsweep-{sweep.metadata.id}", earlier=earlier)
    journal = Journal(sweep.store)
    # Hyperband hashes the study's name, so every sweep uses the same name.
    return Searcher(sweep.spec, optuna.storages.JournalStorage(journal), "sweep", journal.catch_up, earlier)


def _pruner(name: str, epochs: int) -> optuna.pruners.BasePruner:
    grace_epochs = max(1, epochs // 4)  # Strongly regularized trials start slowly.
    match name:
        case "median":
            return optuna.pruners.MedianPruner(n_startup_trials=3, n_warmup_steps=grace_epochs)
        case "halving":
            return optuna.pruners.SuccessiveHalvingPruner(min_resource=grace_epochs, reduction_factor=3)
        case "hyperband":
            return optuna.pruners.HyperbandPruner(max(1, epochs // 9), epochs, reduction_factor=3)
    return optuna.pruners.NopPruner()
