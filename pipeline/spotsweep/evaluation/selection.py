"""Which of a sweep's tested winners is published. A sweep that was extended can have several."""

from collections.abc import Iterator

from spotsweep.state import keys
from spotsweep.state.records import Final, FinalKind, FinalOutcome, Trial
from spotsweep.state.sweep import Sweep

Outcomes = list[tuple[Final, FinalOutcome]]  # The finals that have ended. The winner's comes first.


def outcomes_to_publish(sweep: Sweep, trials: dict[int, Trial]) -> Outcomes:
    """Those of the best winner that has a model. A better trial takes over only once its own model is whole."""

    def readiness(outcomes: Outcomes) -> tuple[bool, int]:
        return not export_error(outcomes), sum(final.kind == FinalKind.ENSEMBLE_MEMBER for final, _ in outcomes)

    return max(_tested_winners(sweep, trials), key=readiness, default=[])


def _tested_winners(sweep: Sweep, trials: dict[int, Trial]) -> Iterator[Outcomes]:
    """The outcomes of each, best first."""
    stored = sweep.store.list(keys.FINALS)

    def was_tested(trial: Trial, kind: FinalKind) -> bool:
        return keys.final_outcome(Final(kind=kind, index=0, trial=trial).name) in stored

    ranked = [
        t
        for t in sweep.ranked(trials, "complete")
        if was_tested(t, FinalKind.WINNER) or was_tested(t, FinalKind.RETRAIN)
    ]
    for place in range(len(ranked)):
        outcomes = outcomes_of(sweep, {trial.number: trial for trial in ranked[place:]})
        if any(final.kind == FinalKind.WINNER and not outcome.error for final, outcome in outcomes):
            yield outcomes


def outcomes_of(sweep: Sweep, trials: dict[int, Trial]) -> Outcomes:
    return [(final, outcome) for final in sweep.finals(trials) if (outcome := sweep.outcome(final))]


def export_error(outcomes: Outcomes) -> str | None:
    return next((outcome.export_error for _, outcome in outcomes if outcome.export_error), None)
