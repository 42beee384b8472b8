"""Following a sweep: a live leaderboard on a terminal, and plain lines elsewhere."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from rich.console import Group
from rich.live import Live

from spotsweep.formatting import counted, describe
from spotsweep.state.records import Trial
from spotsweep.state.sweep import Sweep
from spotsweep_flows.ui.console import console, say
from spotsweep_flows.ui.display import leaderboard, progress_line

HEARTBEAT_SECONDS = 60
SUMMARY_SECONDS = 30


@contextmanager
def showing_progress(sweep: Sweep, poll_seconds: float, *, keep_summary: bool = False) -> Iterator[None]:
    """Report the sweep's progress from a thread while the block runs.

    With `keep_summary`, the thread also saves the sweep's summary of its trials from time to time.
    """
    ending = threading.Event()
    live = Live(console=console, transient=True, auto_refresh=False)
    thread = threading.Thread(target=_follow, args=[sweep, poll_seconds, keep_summary, live, ending], daemon=True)
    thread.start()
    if console.is_terminal:
        live.start()
    try:
        yield
    finally:
        ending.set()
        thread.join(0.5)
        live.stop()


def _follow(sweep: Sweep, poll_seconds: float, keep_summary: bool, live: Live, ending: threading.Event) -> None:
    reported = {number for number, trial in sweep.trials().items() if trial.ended}
    said_at = saved_at = time.monotonic()
    is_last = False
    while not is_last:
        is_last = ending.wait(poll_seconds)
        with suppress(Exception):  # The fleet's supervisors report what is wrong with the store.
            trials = sweep.trials()
            line = progress_line(sweep, trials, is_running=True)
            newly_ended = [trial for number, trial in trials.items() if trial.ended and number not in reported]
            reported.update(trial.number for trial in newly_ended)
            for trial in newly_ended:
                if trial.error or not console.is_terminal:
                    say(_outcome(trial))
            if console.is_terminal:
                live.update(Group(leaderboard(sweep, trials, rows=6), line), refresh=True)
            elif time.monotonic() > said_at + HEARTBEAT_SECONDS:
                said_at = time.monotonic()
                say(f"{line}.")
            if keep_summary and time.monotonic() > saved_at + SUMMARY_SECONDS:
                saved_at = time.monotonic()
                sweep.save_summary()


def _outcome(trial: Trial) -> str:
    how = f"after {counted(trial.epochs, 'epoch')}"
    if trial.recipe.model.is_probe_only:
        how = "on a subsample" if trial.state == "pruned" else "as a linear probe"
    detail = trial.error or f"{trial.score:.4f} {how}."
    return f"Trial {trial.number} {trial.state}: {detail} {describe(trial.params)}".strip()
