"""How good the winner is, from the logits that the finals saved. Every choice is made on validation."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from safetensors.numpy import load

from spotsweep.data.dataset import SPLITS, Manifest
from spotsweep.evaluation.scored_images import ScoredImages, resamples_for
from spotsweep.evaluation.selection import Outcomes
from spotsweep.scoring import metrics
from spotsweep.scoring.decision import DecisionRule, Rows, Scorer
from spotsweep.scoring.intervals import bootstrap
from spotsweep.scoring.objective import Objective
from spotsweep.serving.classifier import calibrated, combine
from spotsweep.state import keys
from spotsweep.state.records import Final, FinalKind, FinalOutcome, Profile, Trial
from spotsweep.state.result import Architecture
from spotsweep.state.sweep import RUNNERS_UP, Sweep
from spotsweep.store import read

TRADED_METRICS = ("accuracy", "macro_f1", "balanced_accuracy")


@dataclass(frozen=True)
class TestedFinal:
    """A final that has ended, with the arrays that it saved. `outputs` is empty unless it completed."""

    final: Final
    outcome: FinalOutcome
    outputs: dict[str, np.ndarray]


@dataclass(frozen=True)
class RunnerUp:
    """A runner-up is one of the next best trials, compared with the winner on validation."""

    trial: Trial
    gap: float  # How far its first repeat is behind the winner's.
    interval: np.ndarray  # The confidence interval of that gap.

    @property
    def within_noise(self) -> bool:
        return not self.interval[0] > 0


class Evaluation:
    """An evaluation calibrates the served model (the winner, or its ensemble) and scores it on the test images."""

    def __init__(self, sweep: Sweep, trials: dict[int, Trial], outcomes: Outcomes) -> None:
        self.sweep = sweep
        self.trials = trials
        self.data = sweep.metadata.data
        self.tested = [TestedFinal(final, outcome, self._load_outputs(final, outcome)) for final, outcome in outcomes]
        self.winner = self.tested[0]
        self.members = [member for member in self._tested_of_kind(FinalKind.ENSEMBLE_MEMBER) if member.outputs]
        # A single member is not served, because it has seen fewer images than the winner.
        self.ensemble = self.members if len(self.members) > 1 else []
        self.served = self.ensemble or [self.winner]
        self.objective = sweep.served_objective

        manifest = sweep.manifest
        self.logits = {split: combine([member.outputs[split] for member in self.served]) for split in SPLITS}
        self.labels = {split: self._labels_of(manifest, split) for split in SPLITS}
        self.groups = {split: self._groups_of(manifest, split) for split in SPLITS}

        self.rule = self._served_rule(self.winner.final.trial, self.logits["val"])
        self.scored = ScoredImages(
            self.rule, self.objective, self.logits["test"], self.labels["test"], self.groups["test"]
        )
        self.decisions = self.scored.decisions
        self.uncalibrated = self.scored.uncalibrated
        self.probabilities = self.scored.probabilities
        self.counts = self.scored.counts
        self.test = self.scored.scores

    def score(self, split: str, metric: str) -> float:
        return self.rule.score(metric, self.logits[split], self.labels[split])

    @cached_property
    def without_leaks(self) -> ScoredImages | None:
        """The test images whose group is in no other split. None if that is all of them, or none."""
        manifest = self.sweep.manifest
        is_clean = np.isin(self._scored_rows(manifest, "test"), manifest.leaks("test"), invert=True)
        return self.scored.subset(is_clean) if is_clean.any() and not is_clean.all() else None

    @cached_property
    def threshold(self) -> float | None:
        """With two classes, the calibrated probability above which the positive class is predicted."""
        positive = self.objective.positive
        if positive is None:
            return None
        probabilities = calibrated(-self.rule.bias[None], self.rule.offset, self.rule.temperature)
        return float(probabilities[0, positive])

    @cached_property
    def bias_and_variance(self) -> dict[str, float] | None:
        """The ensemble members' mean Brier score, split into squared bias and variance."""
        if not self.ensemble:
            return None
        members = np.stack([calibrated(member.outputs["test"], [0], 1) for member in self.ensemble])
        return metrics.bias_and_variance(self.labels["test"], members)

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
    def decision_trade(self) -> dict[str, dict[str, float]]:
        """For uneven classes, the test scores of deciding by the likeliest class, and by balanced accuracy's rule."""
        if not self.data.is_imbalanced:
            return {}
        counts = np.array(self.data.counts["train"])
        biases = {"likeliest": self.rule.offset, "balanced": self.rule.offset - np.log(counts / counts.sum())}
        trade = {}
        for name, bias in biases.items():
            rule = replace(self.rule, bias=bias)
            logits, labels = self.logits["test"], self.labels["test"]
            recalls = metrics.ConfusionCounts.of(labels, rule.decide(logits), len(counts)).rates()["recall"]
            scores = {metric: rule.score(metric, logits, labels) for metric in TRADED_METRICS}
            trade[name] = scores | {"commonest": recalls[counts.argmax()], "rarest": recalls[counts.argmin()]}
        return trade

    @cached_property
    def overtaken_by(self) -> int | None:
        """The trial that now leads on validation but has no model, if there is one."""
        leader = self.sweep.ranked(self.trials, "complete")[0].number
        return None if leader == self.winner.final.trial.number else leader

    @cached_property
    def runners_up(self) -> list[RunnerUp]:
        """The next best trials, each compared with the winner on the same resamples of the validation images."""
        if self.overtaken_by is not None:  # Only the leading trials' logits are stored.
            return []
        objective = self.sweep.metadata.objective
        ranked = self.sweep.ranked(self.trials, "complete")[: RUNNERS_UP + 1]
        scorers = [self._validation_scorer(trial, objective) for trial in ranked]

        def gaps(rows: np.ndarray) -> np.ndarray:
            objective_values = objective.sign * np.array([score(rows) for score in scorers])
            return objective_values[0] - objective_values

        observed = gaps(np.arange(len(self.labels["val"])))
        intervals = bootstrap(gaps, self.groups["val"], resamples_for(objective.metric)).T
        compared = zip(ranked[1:], observed[1:], intervals[1:], strict=True)
        return [RunnerUp(trial, gap, interval) for trial, gap, interval in compared]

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
        }

    def _test_score(self, tested: TestedFinal) -> float:
        rule = self._served_rule(tested.final.trial, tested.outputs["val"])
        return rule.score(self.objective.metric, tested.outputs["test"], self.labels["test"])

    def _validation_scorer(self, trial: Trial, objective: Objective) -> Callable[[Rows], float]:
        """Return a function that scores the trial on some rows of the validation split, as the search did."""
        logits = load(read(self.sweep.store, keys.logits(trial.number)))["val"]
        rule = self._scorer_for(trial, objective, logits).rule(logits, for_selection=True)
        return rule.metric_on_rows(objective.metric, logits, self.labels["val"])

    def _served_rule(self, trial: Trial, val_logits: np.ndarray) -> DecisionRule:
        scorer = self._scorer_for(trial, self.objective, val_logits)
        return scorer.rule(val_logits).calibrated(val_logits, scorer.val_labels)

    def _scorer_for(self, trial: Trial, objective: Objective, val_logits: np.ndarray) -> Scorer:
        labels = self.labels["val"][-len(val_logits) :]  # Even with folds, a retrain has only the validation split's.
        return Scorer(objective, self.data.counts["train"], trial.recipe.balance, labels)

    def _tested_of_kind(self, kind: FinalKind) -> list[TestedFinal]:
        return [tested for tested in self.tested if tested.final.kind == kind]

    def _load_outputs(self, final: Final, outcome: FinalOutcome) -> dict[str, np.ndarray]:
        if outcome.state != "complete" or final.kind == FinalKind.PROFILE:
            return {}
        return load(read(self.sweep.store, keys.final_outputs(final.name)))

    def _labels_of(self, manifest: Manifest, split: str) -> np.ndarray:
        class_index = {name: index for index, name in enumerate(self.data.classes)}
        return np.array([class_index[manifest.labels[row]] for row in self._scored_rows(manifest, split)])

    def _groups_of(self, manifest: Manifest, split: str) -> np.ndarray:
        """Return each image's group. An image with no group is a group of its own."""
        rows = self._scored_rows(manifest, split)
        return np.array([f"g{manifest.groups[row]}" if manifest.groups[row] else str(row) for row in rows])

    def _scored_rows(self, manifest: Manifest, split: str) -> range:
        """Return the manifest's rows for those images of the split that have logits."""
        if split == "val" and self.objective.is_cross_validated:  # The logits are out of fold, for train and val.
            return range(len(self.logits[split]))
        rows = range(len(manifest.labels))[self.data.rows(split)]
        return rows[: len(self.logits[split])]
