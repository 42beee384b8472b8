"""What commands print. The user's own text is never read as markup."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.table import Table

from spotsweep.data.dataset import Summary
from spotsweep.records import Trial
from spotsweep.sweep import Sweep
from spotsweep.wording import describe, duration

console = Console(markup=False, highlight=False, emoji=False)
errors = Console(markup=False, highlight=False, emoji=False, stderr=True)
if not console.is_terminal:
    console.width = 1000  # Logs wrap by themselves.


def printable(text: str) -> str:
    return "".join(letter if letter.isprintable() or letter == "\n" else repr(letter)[1:-1] for letter in text)


def say(text: str) -> None:
    console.print(printable(text), soft_wrap=True)


def warn(text: str) -> None:
    errors.print(printable(text), soft_wrap=True)


@contextmanager
def counting(what: str) -> Iterator[Callable[[int, int], None]]:
    """A bar on a terminal; otherwise a line every ten seconds."""
    from rich.progress import Progress

    said_at = time.monotonic()
    with Progress(console=errors, transient=True, disable=not errors.is_terminal) as bar:
        task = bar.add_task(what, visible=False)

        def progress(done: int, total: int) -> None:
            nonlocal said_at
            bar.update(task, completed=done, total=total, visible=True)
            if not errors.is_terminal and time.monotonic() > said_at + 10:
                said_at = time.monotonic()
                warn(f"{what}: {done:,} of {total:,}")

        yield progress


def show(renderable: RenderableType) -> None:
    if console.is_terminal:
        console.print(renderable)
    else:
        for line in console.render_lines(renderable, pad=False):
            say("".join(segment.text for segment in line).rstrip())


def table(header: list[str], rows: list[list[Any]]) -> Table:
    built = Table(*header, box=None, pad_edge=False)
    for row in rows:
        built.add_row(*(printable(str(cell)) for cell in row))
    return built


def describe_data(data: Summary, *, by_class: bool = False) -> None:
    totals = ", ".join(f"{sum(counts):,} {split}" for split, counts in data.counts.items())
    kind = "grey" if data.channels == 1 else "colour"
    say(f"{len(data.classes)} classes; {totals} images at {data.size[0]}x{data.size[1]}, {kind}.")
    if by_class:
        rows = [[name, *(counts[index] for counts in data.counts.values())] for index, name in enumerate(data.classes)]
        show(table(["class", *data.counts], rows[:30] + [[f"and {len(rows) - 30} more"]] * (len(rows) > 30)))
    if data.is_imbalanced:
        ratio = max(data.counts["train"]) / min(data.counts["train"])
        say(f"The largest class has {ratio:.0f} times the images of the smallest.")
    for note in data.notes:
        say(note)
    for name, reason in data.skipped[:10]:
        say(f"Skipped {name}: {reason}.")
    if len(data.skipped) > 10:
        say(f"Skipped {len(data.skipped) - 10:,} more; `spotsweep check --json` lists them all.")


def leaderboard(sweep: Sweep, trials: dict[int, Trial], rows: int = 10) -> RenderableType:
    running = [trial for trial in trials.values() if trial.state == "running"]
    wrecked = [trial for trial in trials.values() if trial.error]
    shown = (sweep.ranked(trials, "complete") + sweep.ranked(trials, "pruned") + wrecked)[:rows] + running[:rows]
    header = ["trial", "state", f"val {sweep.header.objective.metric}", "epochs", "settings"]
    lines = [
        [t.number, t.state, "" if t.score is None else f"{t.score:.4f}", t.epochs, describe(t.params)] for t in shown
    ]
    return Group(table(header, lines)) if lines else Group()


def progress_line(sweep: Sweep, trials: dict[int, Trial], *, is_running: bool) -> str:
    total, left = len(sweep.spec.plan), sweep.unfinished(trials)
    line = f"{total - len(left)} of {total} trials done"
    if is_running and not left:
        return f"{line}; testing the winner"
    seconds = _seconds_left(sweep, trials, left) if is_running else None
    return line if seconds is None else f"{line}; about {duration(seconds)} left"


def _seconds_left(sweep: Sweep, trials: dict[int, Trial], left: list[int]) -> float | None:
    if not (epochs := sum(trial.epochs for trial in trials.values())):
        return None
    lengths = [trial.epochs for trial in trials.values() if trial.state in ("complete", "pruned")]
    lengths = lengths or [trial.recipe.train.epochs * sweep.spec.config.search.repeats for trial in trials.values()]
    usual = sum(lengths) / len(lengths)
    remaining = sum(max(1, usual - (trials[number].epochs if number in trials else 0)) for number in left)
    workers = max(1, sum(number in trials for number in left))
    return remaining * sum(trial.seconds for trial in trials.values()) / epochs / workers


def test_line(result: dict[str, Any]) -> str:
    best, metric = result["best"], result["metric"]
    names = [name for name in dict.fromkeys(["accuracy", metric]) if best["test"].get(name) is not None]
    scores = [
        f"{name} {best['test'][name]:.4f} (95% interval {{:.4f}} to {{:.4f}})".format(*best["intervals"][name])
        for name in names
        if name in best["intervals"]
    ]
    return f"Test {'; '.join(scores)}."


def cloud_line(cloud: dict[str, Any]) -> str:
    return (
        f"Launches: {cloud['launches']}, of which {cloud['running']} running; interruptions: {cloud['interruptions']}; "
        f"about ${cloud['cost_usd']:.2f}{' of pretend money' * (cloud['on'] == 'moto')}."
    )


def describe_result(sweep: Sweep, result: dict[str, Any]) -> None:
    show(leaderboard(sweep, sweep.trials()))
    if best := result["best"]:
        say(f"Best: trial {best['number']}. {describe(best['params'])}".strip())
        if "test" in best:
            say(test_line(result))
        if best.get("export_error"):
            say(f"It could not be exported, so there is no model to serve: {best['export_error']}")
    if result["cloud"]:
        say(cloud_line(result["cloud"]))
