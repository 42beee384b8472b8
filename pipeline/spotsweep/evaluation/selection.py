"""Which of a sweep's tested winners is published. A sweep that was extended can have several."""

from collections.abc import Iterator

from spotsweep.state import keys
from spotsweep.state.records import Final, FinalKind, FinalOutcome, Trial
from spotsweep.state.sweep import Sweep

Outcomes = list[tuple[Final, FinalOutcome]]  # The finals that have ended. The winner's comes first.


def outcomes_to_publish(sweep: Sweep, trials: dict[int, Trial]) -> Outcomes:
    """Return the outcomes of the tested winner whose model is most complete. Ties go to the better score.

    So a better trial takes over only once its own model is complete.
    """
    return max(_tested_winners(sweep, trials), key=_completeness, default=[])


def ended_finals(sweep: Sweep, trials: dict[int, Trial]) -> Outcomes:
    """Return the finals that these trials call for and that have ended, each with its outcome."""
    return [(final, outcome) for final in sweep.finals(trials) if (outcome := sweep.outcome(final))]


def export_error(outcomes: Outcomes) -> str | None:
    """Return the error of the first export to ONNX that failed, if any did."""
    return next((outcome.export_error for _, outcome in outcomes if outcome.export_error), None)


def _tested_winners(sweep: Sweep, trials: dict[int, Trial]) -> Iterator[Outcomes]:
    """Yield the outcomes of each trial that was tested as the winner, best trial first."""
    stored = sweep.store.list(keys.FINALS)

    def was_tested(trial: Trial) -> bool:
        """Retrained trials count too, so that each winner comes with the comparison of its time."""
        return any(keys.final_outcome(final.name) in stored for final in sweep.finals({trial.number: trial}))

    ranked = [trial for trial in sweep.ranked(trials, "complete") if was_tested(trial)]
    for rank in range(len(ranked)):
        # With the better trials hidden, this one is the winner.
        outcomes = ended_finals(sweep, {trial.number: trial for trial in ranked[rank:]})
        if any(final.kind == FinalKind.WINNER and not outcome.error for final, outcome in outcomes):
            yield outcomes


def _completeness(outcomes: Outcomes) -> tuple[bool, int]:
    """Rank a model by whether it could be exported, and then by how many of its ensemble members have ended."""
    is_exported = not export_error(outcomes)
    members = sum(final.kind == FinalKind.ENSEMBLE_MEMBER for final, _ in outcomes)
    return is_exported, members
