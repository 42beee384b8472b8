"""How good the winner is, from the logits that the finals saved. Every choice is made on validation."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from safetensors.numpy import load

from spotsweep.data.dataset import SPLITS
from spotsweep.scoring import metrics
from spotsweep.scoring.decision import DecisionRule, Rows, Scorer
from spotsweep.scoring.intervals import RESAMPLES, bootstrap, class_intervals, mean_interval, widest, wilson
from spotsweep.scoring.objective import Objective
from spotsweep.serving.classifier import calibrated, combine
from spotsweep.state import keys
from spotsweep.state.records import Final, FinalKind, FinalOutcome, Trial
from spotsweep.state.sweep import RUNNERS_UP, Sweep
from spotsweep.store import read

SLOW_RESAMPLES = 200  # For the metrics that need the logits, and not just the decisions.


@dataclass(frozen=True)
class Tested:
    final: Final
    outcome: FinalOutcome
    outputs: dict[str, np.ndarray]


@dataclass(frozen=True)
class RunnerUp:
    trial: Trial
    gap: float  # How far its first repeat is behind the winner's.
    interval: np.ndarray

    @property
    def within_noise(self) -> bool:
        return not self.interval[0] > 0


class Evaluation:
    def __init__(self, sweep: Sweep, trials: dict[int, Trial], outcomes: list[tuple[Final, FinalOutcome]]) -> None:
        self.sweep, self.trials, self.data = sweep, trials, sweep.metadata.data
        self.tested = [Tested(final, outcome, self._outputs(final, outcome)) for final, outcome in outcomes]
        self.winner = self.tested[0]
        self.members = [each for each in self.tested if each.final.kind == FinalKind.ENSEMBLE_MEMBER and each.outputs]
        self.ensemble = self.members if len(self.members) > 1 else []  # One member alone has seen less than the winner.
        self.served = self.ensemble or [self.winner]
        self.objective = Objective.of(sweep.spec.config, self.data)  # `evaluate` may have changed since the search.

        numbers, manifest = {name: number for number, name in enumerate(self.data.classes)}, sweep.manifest
        self.logits = {split: combine([each.outputs[split] for each in self.served]) for split in SPLITS}
        self.labels, self.groups = {}, {}
        for split in SPLITS:
            rows = range(len(manifest.labels))[self.data.rows(split)][: len(self.logits[split])]
            self.labels[split] = np.array([numbers[manifest.labels[row]] for row in rows])
            self.groups[split] = np.array([f"g{group}" if (group := manifest.groups[n]) else str(n) for n in rows])

        self.rule = self._served_rule(self.winner.final.trial, self.logits["val"])
        self.decisions = self.rule.decide(self.logits["test"])
        self.uncalibrated = calibrated(self.logits["test"], [0], 1)
        self.probabilities = calibrated(self.logits["test"], self.rule.offset, self.rule.temperature)
        self.counts = metrics.ConfusionCounts.of(self.labels["test"], self.decisions, len(numbers))

    def _outputs(self, final: Final, outcome: FinalOutcome) -> dict[str, np.ndarray]:
        key = keys.final_outputs(final.name)
        return load(read(self.sweep.store, key)) if outcome.state == "complete" else {}

    def _scorer_for(self, trial: Trial, objective: Objective) -> Scorer:
        return Scorer(objective, self.data.counts["train"], trial.recipe.balance, self.labels["val"])

    def _served_rule(self, trial: Trial, val_logits: np.ndarray) -> DecisionRule:
        return self._scorer_for(trial, self.objective).rule(val_logits).calibrated(val_logits, self.labels["val"])

    def score(self, split: str, metric: str) -> float:
        return self.rule.score(metric, self.logits[split], self.labels[split])

    @cached_property
    def test(self) -> dict[str, float]:
        """The served model's scores."""
        labels, positive = self.labels["test"], self.objective.positive
        two = [] if positive is None else ["precision", "recall", "specificity"]
        return {
            **{name: self.score("test", name) for name in ["accuracy", "balanced_accuracy", "f1", "auc", "loss", *two]},
            "ece": metrics.ece(labels, self.probabilities, positive),
            "brier": metrics.brier(labels, self.probabilities),
            "ece_uncalibrated": metrics.ece(labels, self.uncalibrated, positive),
            "brier_uncalibrated": metrics.brier(labels, self.uncalibrated),
        }

    @cached_property
    def class_intervals(self) -> dict[str, np.ndarray]:
        intervals = class_intervals(self.counts)
        if not self.data.grouped:
            return intervals

        def rates(rows: np.ndarray) -> list[np.ndarray]:
            counts = metrics.ConfusionCounts.of(self.labels["test"][rows], self.decisions[rows], len(self.data.classes))
            return list(counts.rates().values())

        resampled = dict(zip(self.counts.rates(), bootstrap(rates, self.groups["test"]).swapaxes(0, 1), strict=True))
        return {name: widest(interval, resampled[name]) for name, interval in intervals.items()}

    @cached_property
    def intervals(self) -> dict[str, np.ndarray]:
        """Of the test scores that are rates, and of the objective."""
        rates, each, positive = self.counts.rates(), self.class_intervals, self.objective.positive
        intervals = {
            "accuracy": wilson(self.counts.tp.sum(), len(self.decisions)),
            "balanced_accuracy": mean_interval(rates["recall"], each["recall"]),
            "f1": mean_interval(rates["f1"], each["f1"]),
        }
        if positive is not None:
            intervals |= {name: each[name][:, positive] for name in ("f1", "precision", "recall", "specificity")}
        for name in {self.objective.metric, *intervals}:
            if self.data.grouped or name not in intervals:
                scorer = self.rule.scorer(name, self.logits["test"], self.labels["test"])
                resampled = bootstrap(scorer, self.groups["test"], _resamples(name))
                intervals[name] = widest(intervals.get(name, resampled), resampled)
        return intervals

    @cached_property
    def threshold(self) -> float | None:
        """Of two classes: the calibrated probability of the positive one above which it is the answer."""
        if (positive := self.objective.positive) is None:
            return None
        return float(calibrated(-self.rule.bias[None], self.rule.offset, self.rule.temperature)[0, positive])

    @cached_property
    def bias_and_variance(self) -> dict[str, float] | None:
        if not self.ensemble:
            return None
        members = np.stack([calibrated(each.outputs["test"], [0], 1) for each in self.ensemble])
        return metrics.bias_and_variance(self.labels["test"], members)

    @cached_property
    def overtaken_by(self) -> int | None:
        """The trial that now leads on validation but has no model, if there is one."""
        leader = self.sweep.ranked(self.trials, "complete")[0].number
        return None if leader == self.winner.final.trial.number else leader

    @cached_property
    def runners_up(self) -> list[RunnerUp]:
        """Each against the winner, on the same resamples of the validation images."""
        if self.overtaken_by is not None:  # Only the leading trials' logits are kept.
            return []
        objective, labels = self.sweep.metadata.objective, self.labels["val"]

        def scorer(trial: Trial) -> Callable[[Rows], float]:
            logits = load(read(self.sweep.store, keys.logits(trial.number)))["val"]
            return (
                self._scorer_for(trial, objective).rule(logits, choosing=True).scorer(objective.metric, logits, labels)
            )

        ranked = self.sweep.ranked(self.trials, "complete")[: RUNNERS_UP + 1]
        scorers = [scorer(trial) for trial in ranked]

        def gaps(rows: np.ndarray) -> np.ndarray:
            merits = objective.sign * np.array([score(rows) for score in scorers])
            return merits[0] - merits

        observed = gaps(np.arange(len(labels)))
        intervals = bootstrap(gaps, self.groups["val"], _resamples(objective.metric)).T
        return [RunnerUp(*each) for each in zip(ranked, observed, intervals, strict=True)][1:]

    @cached_property
    def comparison(self) -> list[dict[str, Any]]:
        """For each compared value, the test scores of its best recipe, retrained on fresh seeds."""
        if not (key := self.sweep.spec.config.search.compare):
            return []
        table = []
        for group, (value, _) in enumerate(self.sweep.spec.groups):
            retrains = [
                each for each in self.tested if each.final.kind == FinalKind.RETRAIN and each.final.trial.group == group
            ]
            scores = [self._test_score(each) for each in retrains if each.outputs]
            searched = [trial.state for trial in self.trials.values() if trial.group == group]
            table.append(
                {
                    key: value,
                    "metric": self.objective.metric,
                    "mean": np.mean(scores) if scores else np.nan,
                    "std": np.std(scores, ddof=1) if len(scores) > 1 else np.nan,
                    "n": len(scores),
                    "divergences": sum(each.outcome.state == "diverged" for each in retrains),
                    "search_divergences": searched.count("diverged"),
                    "trial": retrains[0].final.trial.number if retrains else None,
                }
            )
        return table

    def _test_score(self, tested: Tested) -> float:
        rule = self._served_rule(tested.final.trial, tested.outputs["val"])
        return rule.score(self.objective.metric, tested.outputs["test"], self.labels["test"])


def _resamples(metric: str) -> int:
    return SLOW_RESAMPLES if metric in metrics.FROM_LOGITS else RESAMPLES
