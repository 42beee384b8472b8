"""Describing data, trials and results to the user."""

from collections.abc import Iterator

from rich.console import Group, RenderableType

from spotsweep.data.dataset import DataSummary
from spotsweep.formatting import compact, counted, describe, duration
from spotsweep.spec.spec import Spec
from spotsweep.state.records import Trial
from spotsweep.state.result import ScoresWithoutLeaks, Spending, SweepResult, Winner
from spotsweep.state.sweep import Sweep
from spotsweep_flows.ui.console import say, show, table

MAX_CLASSES_SHOWN = 30
MAX_SKIPPED_SHOWN = 10
ENDINGS = {
    "finished": "has finished",
    "budget": "was stopped by its budget",
    "cancelled": "was cancelled",
    "failed": "has failed",
}


def describe_data(data: DataSummary, *, by_class: bool = False) -> None:
    from spotsweep.tasks.registry import task_of  # It needs NumPy, which `status` does without.

    totals = ", ".join(f"{size:,} {split}" for split, size in data.sizes.items())
    kind = "grey" if data.channels == 1 else "colour"
    say(f"{task_of(data).describe()}; {totals} images at {data.size[0]}x{data.size[1]}, {kind}.")
    if by_class and data.classes:
        show(_class_table(data))
    for note in data.notes:
        say(note)
    for name, reason in data.skipped[:MAX_SKIPPED_SHOWN]:
        say(f"Skipped {name}: {reason}.")
    if len(data.skipped) > MAX_SKIPPED_SHOWN:
        say(f"Skipped {len(data.skipped) - MAX_SKIPPED_SHOWN:,} more; `spotsweep check --json` lists them all.")


def _class_table(data: DataSummary) -> RenderableType:
    rows = []
    for index, name in enumerate(data.classes[:MAX_CLASSES_SHOWN]):
        counts_by_split = [counts[index] for counts in data.counts.values()]
        rows.append([name, *counts_by_split])
    if len(data.classes) > MAX_CLASSES_SHOWN:
        rows.append([f"and {len(data.classes) - MAX_CLASSES_SHOWN} more"])
    return table(["class", *data.counts], rows)


def describe_probes(spec: Spec) -> str | None:
    if not spec.backbones:
        return None
    probes = f"Linear probes come first, on {', '.join(spec.backbones)}."
    if fine_tuning := len(spec.plan) - len(spec.backbones):
        return f"{probes} The best is then fine-tuned, in {counted(fine_tuning, 'trial')}."
    return f"{probes} Nothing is fine-tuned: that takes a GPU, or search.fine_tune: true."


def leaderboard(sweep: Sweep, trials: dict[int, Trial], rows: int = 10) -> RenderableType:
    """Tabulate up to `rows` trials that have ended, best first, and then up to `rows` that are running."""
    running = [trial for trial in trials.values() if trial.state == "running"]
    failed = [trial for trial in trials.values() if trial.error]
    ended = sweep.ranked(trials, "complete") + sweep.ranked(trials, "pruned") + failed
    shown = ended[:rows] + running[:rows]
    columns = ["trial", "state", f"val {sweep.metadata.objective.metric}", "epochs", "settings"]
    lines = [[trial.number, trial.state, score_of(trial), trial.epochs, describe(trial.params)] for trial in shown]
    return Group(table(columns, lines)) if lines else Group()


def score_of(trial: Trial) -> str:
    return "" if trial.score is None else _decimal(trial.score)


def _decimal(score: float | None) -> str:
    """A number's errors are in its own units, which may be tiny."""
    return f"{score:.3g}" if score and abs(score) < 0.001 else f"{score:.4f}"


def progress_line(sweep: Sweep, trials: dict[int, Trial], *, is_running: bool) -> str:
    line = sweep.progress(trials)
    if not is_running:
        return line
    if not sweep.unfinished(trials):
        return f"{line}; testing the winner"
    seconds = seconds_left(sweep, trials)
    return line if seconds is None else f"{line}; about {duration(seconds)} left"


def seconds_left(sweep: Sweep, trials: dict[int, Trial]) -> float | None:
    """Estimate the time left from the mean time of an epoch and the mean number of epochs in a trial."""
    unfinished = sweep.unfinished(trials)
    if not all(map(sweep.spec.is_probe, unfinished)):  # A probe says nothing about the time of fine-tuning.
        trials = {number: trial for number, trial in trials.items() if not sweep.spec.is_probe(number)}
    epochs_done = sum(trial.epochs for trial in trials.values())
    if not epochs_done or not unfinished:
        return None
    lengths = [trial.epochs for trial in trials.values() if trial.state in ("complete", "pruned")]
    if not lengths:
        lengths = [trial.recipe.train.epochs * sweep.spec.networks(trial.recipe) for trial in trials.values()]
    mean_length = sum(lengths) / len(lengths)
    epochs_so_far = [trials[number].epochs if number in trials else 0 for number in unfinished]
    epochs_left = sum(max(1, mean_length - epochs) for epochs in epochs_so_far)
    seconds_spent = sum(trial.seconds for trial in trials.values())
    workers = max(1, sum(number in trials for number in unfinished))
    return epochs_left * seconds_spent / epochs_done / workers


def _test_scores(winner: Winner | ScoresWithoutLeaks, result: SweepResult) -> str:
    from spotsweep.tasks.registry import TASKS

    scores = []
    for name in dict.fromkeys([*TASKS[result.task].headline, result.metric]):
        if winner.test.get(name) is not None and None not in winner.intervals.get(name, [None]):
            low, high = winner.intervals[name]
            scores.append(f"{name} {_decimal(winner.test[name])} (95% interval {_decimal(low)} to {_decimal(high)})")
    return "; ".join(scores)


def test_lines(winner: Winner, result: SweepResult) -> Iterator[str]:
    yield f"Test {_test_scores(winner, result)}."
    if winner.without_leaks:
        leaks = counted(result.data.leaks["test"], "leaked test image")
        yield f"Without the {leaks}: {_test_scores(winner.without_leaks, result)}."
    elif "test" in result.data.leaks:
        yield "Every test image has a near-copy, or an image of its group, in train or val, so that may be too high."


def cloud_line(cloud: Spending) -> str:
    running = f", of which {cloud.running} running" if cloud.running else ""
    cost = f"about ${cloud.cost_usd:.2f} on {cloud.on}"
    return f"Launches: {cloud.launches}{running}; interruptions: {cloud.interruptions}; {cost}."


def result_lines(result: SweepResult) -> Iterator[str]:
    if result.best:
        yield f"Best: trial {result.best.number}. {describe(result.best.params)}".strip()
    if winner := result.winner:
        yield from test_lines(winner, result)
        if profile := winner.profile:
            size = f"{compact(profile.parameters)} parameters, {profile.file_bytes / 1e6:.3g} MB"
            yield f"Model: {size}, {profile.latency_ms:.3g} ms an image on one CPU thread."
        if winner.export_error:
            yield f"It could not be exported, so there is no model to serve: {winner.export_error}"
        if winner.overtaken_by is not None:
            yield (
                f"Trial {winner.overtaken_by} has since done better on validation. "
                "It becomes the winner once it has a model."
            )
    if result.cloud:
        yield cloud_line(result.cloud)


def summary(name: str, result: SweepResult) -> str:
    return "\n".join([f"The sweep {name} {ENDINGS[result.status]}.", *result_lines(result)])
