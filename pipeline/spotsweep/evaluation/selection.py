"""Which of a sweep's tested winners is published. A sweep that was extended can have several."""

from collections.abc import Iterator
from typing import Literal

from spotsweep.records import Final, FinalOutcome, Trial
from spotsweep.sweep import Sweep

Outcomes = list[tuple[Final, FinalOutcome]]  # The finals that have ended. The winner's comes first.


def outcomes_to_publish(sweep: Sweep, trials: dict[int, Trial]) -> Outcomes:
    """Those of the best winner that has a model. A better trial takes over only once its own model is whole."""

    def readiness(outcomes: Outcomes) -> tuple[bool, int]:
        return not export_error(outcomes), sum(final.kind == "member" for final, _ in outcomes)

    return max(_tested_winners(sweep, trials), key=readiness, default=[])


def _tested_winners(sweep: Sweep, trials: dict[int, Trial]) -> Iterator[Outcomes]:
    """The outcomes of each, best first."""
    keys = sweep.store.list("finals")

    def was_tested(trial: Trial, kind: Literal["winner", "rival"]) -> bool:
        return f"finals/{Final(kind=kind, index=0, trial=trial).name}/outcome.json" in keys

    ranked = [t for t in sweep.ranked(trials, "complete") if was_tested(t, "winner") or was_tested(t, "rival")]
    for place in range(len(ranked)):
        outcomes = outcomes_of(sweep, {trial.number: trial for trial in ranked[place:]})
        if any(final.kind == "winner" and not outcome.error for final, outcome in outcomes):
            yield outcomes


def outcomes_of(sweep: Sweep, trials: dict[int, Trial]) -> Outcomes:
    return [(final, outcome) for final in sweep.finals(trials) if (outcome := sweep.outcome(final))]


def export_error(outcomes: Outcomes) -> str | None:
    return next((outcome.export_error for _, outcome in outcomes if outcome.export_error), None)
