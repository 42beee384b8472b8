"""Comparing the winner with the next best trials, on validation."""

from dataclasses import dataclass

import numpy as np
from safetensors.numpy import load

from spotsweep.scoring.intervals import bootstrap
from spotsweep.state import keys
from spotsweep.state.records import Trial
from spotsweep.state.sweep import Sweep
from spotsweep.store import read
from spotsweep.tasks.scores import ALL, Rows, Scores, resamples_for


@dataclass(frozen=True)
class RunnerUp:
    trial: Trial
    gap: float  # How far its score is behind the winner's.
    interval: np.ndarray  # The confidence interval of that gap.

    @property
    def within_noise(self) -> bool:
        return not self.interval[0] > 0


def compare_leaders(sweep: Sweep, ranked: list[Trial], targets: np.ndarray, groups: np.ndarray) -> list[RunnerUp]:
    """Compare each of the trials with the first, on the same resamples of the validation images."""
    objective = sweep.metadata.objective
    repeats = [_repeats(sweep, trial, targets) for trial in ranked]

    def gaps(rows: Rows) -> np.ndarray:
        means = np.array([np.mean([scores.score(objective.metric, rows) for scores in own]) for own in repeats])
        return objective.sign * (means[0] - means)

    scores = np.array([trial.score for trial in ranked], float)
    observed = objective.sign * (scores[0] - scores)
    # Earlier versions stored only the first repeat's logits, which then give the interval's width but not its centre.
    shift = np.round(observed - gaps(ALL), 6)
    intervals = (bootstrap(gaps, groups, resamples_for(objective.metric)) + shift).T
    return list(map(RunnerUp, ranked[1:], observed[1:], intervals[1:]))


def _repeats(sweep: Sweep, trial: Trial, targets: np.ndarray) -> list[Scores]:
    by_repeat = load(read(sweep.store, keys.logits(trial.number)))
    objective = sweep.metadata.objective
    return [
        sweep.task.selection_scores(objective, outputs, targets, trial.recipe.balance) for outputs in by_repeat.values()
    ]
