"""How good the winner is, from the outputs that the finals saved. Every choice is made on validation."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from safetensors.numpy import load

from spotsweep.data.dataset import SPLITS
from spotsweep.evaluation.json_values import subset_scores
from spotsweep.evaluation.predictions import full_paths
from spotsweep.evaluation.runners_up import RunnerUp, compare_leaders
from spotsweep.evaluation.selection import Outcomes
from spotsweep.evaluation.verdict import Verdict, verdict
from spotsweep.scoring import metrics
from spotsweep.scoring.rules import Rule
from spotsweep.state import keys
from spotsweep.state.records import Final, FinalKind, FinalOutcome, Profile, Trial
from spotsweep.state.result import Architecture
from spotsweep.state.sweep import RUNNERS_UP, Sweep
from spotsweep.store import read
from spotsweep.tasks.scores import Scores


@dataclass(frozen=True)
class TestedFinal:
    """A final that has ended, with the arrays that it saved. `outputs` is empty unless it completed."""

    final: Final
    outcome: FinalOutcome
    outputs: dict[str, np.ndarray]


class Evaluation:
    """An evaluation calibrates the served model (the winner, or its ensemble) and scores it on each split."""

    def __init__(self, sweep: Sweep, trials: dict[int, Trial], outcomes: Outcomes) -> None:
        self.sweep = sweep
        self.trials = trials
        self.data = sweep.metadata.data
        self.task = sweep.task
        self.objective = sweep.served_objective
        self.tested = [TestedFinal(final, outcome, self._load_outputs(final, outcome)) for final, outcome in outcomes]
        self.winner = self.tested[0]
        self.members = [member for member in self._tested_of_kind(FinalKind.ENSEMBLE_MEMBER) if member.outputs]
        # A single member is not served, because it has seen fewer images than the winner.
        self.ensemble = self.members if len(self.members) > 1 else []
        self.served = self.ensemble or [self.winner]

        combine = self.task.rule_type.combine
        outputs = {split: combine([member.outputs[split] for member in self.served]) for split in SPLITS}
        self.rule = self._served_rule(self.winner.final.trial, outputs["val"])
        self.scores = {split: self._scores(split, self.rule, outputs[split]) for split in SPLITS}
        self.test = self.scores["test"]

    def rows(self, split: str, count: int) -> range:
        """Return the manifest's rows for so many outputs of a split.

        Training has outputs for a sample. With folds, validation has them for the training images too, out of fold.
        """
        rows = self.data.rows(split)
        return range(count) if split == "train" else range(rows.stop - count, rows.stop)

    @cached_property
    def without_leaks(self) -> dict[str, Any] | None:
        """The scores of the test images whose group is in no other split. None if that is all of them, or none."""
        leaks = self.sweep.manifest.leaks("test")
        return subset_scores(self.test, np.isin(self.rows("test", len(self.test)), leaks, invert=True))

    @cached_property
    def paths(self) -> list[str]:
        """The path of each of the manifest's images."""
        return full_paths(self.sweep.spec.config.data.source, self.sweep.manifest.names)

    @cached_property
    def verdict(self) -> Verdict:
        val = self.scores["val"].fit
        return verdict(self.scores["train"].fit.score, val.score, val.images, self.winner.final.trial.recipe)

    @cached_property
    def bias_and_variance(self) -> dict[str, float] | None:
        """The ensemble members' mean squared error, split into squared bias and variance."""
        if not self.ensemble:
            return None
        terms = [replace(self.test, outputs=member.outputs["test"]).squared_error_terms() for member in self.ensemble]
        predictions, truths = zip(*terms, strict=True)
        names = (f"members_{self.test.SQUARED_ERROR}", "squared_bias", "variance")
        return dict(zip(names, metrics.bias_and_variance(np.stack(predictions), truths[0]), strict=True))

    @cached_property
    def profile(self) -> Profile | None:
        """The size and speed of the served model, whose members run one after the other."""
        single = self.served[0].outcome.profile
        return single and Profile(**{name: value * len(self.served) for name, value in single})

    @cached_property
    def architectures(self) -> list[Architecture]:
        """The winner's architecture and the next best that were tried, each with its size and speed."""
        others = [final for final in self.sweep.finals(self.trials) if final.kind == FinalKind.PROFILE]
        found: list[Architecture] = []
        for final in (self.winner.final, *others):
            outcome = self.sweep.outcome(final)
            model = final.trial.recipe.model.architecture
            if outcome and outcome.profile and all(model != row.model for row in found):
                trial = final.trial
                profile = dict(outcome.profile)
                found.append(
                    Architecture(model=model, trial=trial.number, state=trial.state, score=trial.score, **profile)
                )
        return found

    @cached_property
    def overtaken_by(self) -> int | None:
        """The trial that now leads on validation but has no model, if there is one."""
        leader = self.sweep.ranked(self.trials, "complete")[0].number
        return None if leader == self.winner.final.trial.number else leader

    @cached_property
    def runners_up(self) -> list[RunnerUp]:
        ranked = self.sweep.ranked(self.trials, "complete")[: RUNNERS_UP + 1]
        if self.overtaken_by is not None or len(ranked) < 2:  # Only the leading trials' logits are stored.
            return []
        val = self.scores["val"]
        return compare_leaders(self.sweep, ranked, self._targets("val", len(val)), val.groups)

    @cached_property
    def validation_noise(self) -> float:
        """Half the width of the 95% interval of the score that ranked the trials."""
        objective = self.sweep.metadata.objective
        val = self.scores["val"]
        targets = self._targets("val", len(val))
        scores = self.task.selection_scores(objective, val.outputs, targets, self.winner.final.trial.recipe.balance)
        return float(np.nan_to_num(np.ptp(replace(scores, groups=val.groups).interval(objective.metric)))) / 2

    @cached_property
    def comparison(self) -> list[dict[str, Any]]:
        """A row for each value of `search.compare`, with the test scores of its best recipe retrained on new seeds."""
        key = self.sweep.spec.config.search.compare
        if not key:
            return []
        return [{key: value} | self._group_scores(group) for group, (value, _) in enumerate(self.sweep.spec.groups)]

    def _group_scores(self, group: int) -> dict[str, Any]:
        retrains = [tested for tested in self._tested_of_kind(FinalKind.RETRAIN) if tested.final.trial.group == group]
        scores = [self._test_score(retrain) for retrain in retrains if retrain.outputs]
        search_states = [trial.state for trial in self.trials.values() if trial.group == group]
        return {
            "metric": self.objective.metric,
            "mean": np.mean(scores) if scores else np.nan,
            "std": np.std(scores, ddof=1) if len(scores) > 1 else np.nan,
            "n": len(scores),
            "divergences": sum(retrain.outcome.state == "diverged" for retrain in retrains),
            "search_divergences": search_states.count("diverged"),
            "trial": retrains[0].final.trial.number if retrains else None,
            "search_trials": len(search_states) - search_states.count("running"),
        }

    def _test_score(self, tested: TestedFinal) -> float:
        rule = self._served_rule(tested.final.trial, tested.outputs["val"])
        return self._scores("test", rule, tested.outputs["test"]).score(self.objective.metric)

    def _served_rule(self, trial: Trial, val_outputs: np.ndarray) -> Rule:
        targets = self._targets("val", len(val_outputs))
        return self.task.fit_rule(self.objective, val_outputs, targets, trial.recipe.balance, for_selection=False)

    def _scores(self, split: str, rule: Rule, outputs: np.ndarray) -> Scores:
        """An image with no group is a group of its own."""
        groups = self.sweep.manifest.groups
        own_groups = [f"g{groups[row]}" if groups[row] else str(row) for row in self.rows(split, len(outputs))]
        return self.task.scores(self.objective, rule, outputs, self._targets(split, len(outputs)), np.array(own_groups))

    def _targets(self, split: str, count: int) -> np.ndarray:
        return self.task.encode([self.sweep.manifest.labels[row] for row in self.rows(split, count)])

    def _tested_of_kind(self, kind: FinalKind) -> list[TestedFinal]:
        return [tested for tested in self.tested if tested.final.kind == kind]

    def _load_outputs(self, final: Final, outcome: FinalOutcome) -> dict[str, np.ndarray]:
        if outcome.state != "complete" or final.kind == FinalKind.PROFILE:
            return {}
        return load(read(self.sweep.store, keys.final_outputs(final.name)))
