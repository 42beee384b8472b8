"""`status`, `logs` and `list`: sweeps that are running, or have run, here or elsewhere."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from spotsweep.errors import first_line
from spotsweep.state import keys
from spotsweep.state.cancel import is_cancelled
from spotsweep.state.sweep import Sweep, holds_sweep
from spotsweep.store import read
from spotsweep_flows.access.presence import has_had_a_run, has_local_controller
from spotsweep_flows.backends.registry import SweepLocation, get_backend, open_sweep
from spotsweep_flows.commands.options import AccountName, Region, StackName, SweepAddress, Target
from spotsweep_flows.ui.console import say, show, table, warn
from spotsweep_flows.ui.display import cloud_line, leaderboard, progress_line, score_of, test_lines
from spotsweep_flows.ui.progress import showing_progress

POLL_SECONDS = 2
GAP_SECONDS = 30  # `--follow` waits this long on a stopped sweep, since between two instances none is running.

Follow = Annotated[bool, Parameter(help="Keep watching until the sweep ends.")]
Locations = Iterator[tuple[str, AbstractContextManager[SweepLocation]]]  # Each with its address, and not yet opened.


def status(folder: SweepAddress, /, *, on: AccountName = "aws", follow: Follow = False) -> None:
    with open_sweep(folder, on) as location:
        while follow and _early_state(location) == "starting":
            time.sleep(POLL_SECONDS)
        if state := _early_state(location):
            say(f"{folder} is {state}: no trial has begun.")
            return
        sweep = Sweep(location.store)
        if follow:
            _follow(sweep, location)
        _print_status(sweep, location)


def _print_status(sweep: Sweep, location: SweepLocation) -> None:
    state = _state(sweep, location)
    trials = sweep.trials()
    result = sweep.result()
    progress = progress_line(sweep, trials, is_running=state == "running")
    say(f"{sweep.spec.config.name} is {state}: {progress}.")
    show(leaderboard(sweep, trials))
    ranked = sweep.ranked(trials, "complete")
    if result and result.winner and ranked and result.winner.number == ranked[0].number:
        say("\n".join(test_lines(result.winner, result)))
    if spending := location.spending():
        say(cloud_line(spending))
        _print_outlook(sweep, location, state)


def _print_outlook(sweep: Sweep, location: SweepLocation, state: str) -> None:
    """Say what is to become of a cloud sweep, which may have gone on without any command."""
    is_controlled_here = has_local_controller(location.store, location.folder)
    if state in ("running", "stopped"):
        say("\n".join(location.backend.outlook(sweep, is_controlled_here=is_controlled_here)))
    result = sweep.result()
    is_collected = result is not None and result.status == "finished" and len(result.trials) == len(sweep.trials())
    if state == "finished" and not is_collected and not is_controlled_here:
        say("Run the same `spotsweep run` again to collect the report and fill MLflow.")


def _follow(sweep: Sweep, location: SweepLocation) -> None:
    with showing_progress(sweep, POLL_SECONDS):
        stopped_seconds = 0
        while True:
            state = _state(sweep, location)
            if state == "running":
                stopped_seconds = 0
            elif state == "stopped" and stopped_seconds < GAP_SECONDS:
                stopped_seconds += POLL_SECONDS
            else:
                return
            time.sleep(POLL_SECONDS)


def _early_state(location: SweepLocation) -> str | None:
    """Return the state of a sweep whose run has not yet written sweep.json, or None for any other folder."""
    if holds_sweep(location.store) or not has_had_a_run(location.store):
        return None
    if has_local_controller(location.store, location.folder):
        return "starting"
    return "cancelled" if is_cancelled(location.store) else None


def _state(sweep: Sweep, location: SweepLocation) -> str:
    if not sweep.pending():
        result = sweep.result()
        has_a_model = sweep.finals(sweep.trials()) and not (result and result.error)
        return "finished" if has_a_model else "failed"
    if sweep.is_cancelled():
        return "cancelled"
    if has_local_controller(location.store, location.folder) or location.backend.is_supervised(location.store):
        return "running"
    spending = location.spending()
    return "running" if spending and spending.running else "stopped"


def logs(folder: SweepAddress, /, *, on: AccountName = "aws") -> None:
    with open_sweep(folder, on) as location:
        sweep = Sweep(location.store)
        for key in sweep.store.list(keys.LOGS):
            text = read(location.store, key).decode(errors="replace")
            say(f"== {key}\n{text.expandtabs().rstrip()}")


def list_sweeps(*, on: Target = "local", stack: StackName = "spotsweep", region: Region = None) -> None:
    backend = get_backend(on)
    if (stores := backend.remote_sweeps(stack, region)) is None:
        locations = _under_runs()
    else:
        locations = ((store.url, nullcontext(SweepLocation(store, backend, None))) for store in stores)
    rows = []
    for address, opening in locations:
        try:
            with opening as location:
                if state := _early_state(location):
                    rows.append([address, state])
                elif holds_sweep(location.store):
                    rows.append(_row(address, location))
        except Exception as error:  # Whatever is wrong with one folder, or with its account, the others are listed.
            warn(f"Skipped {address}: {first_line(error)}")
    show(table(["sweep", "state", "trials", "best", "cost"], rows))


def _under_runs() -> Locations:
    """Yield each folder under runs/ that a run has used."""
    folders: set[str] = set()
    for name in (keys.METADATA, keys.POINTER, keys.LOCK):
        folders.update(str(file.parent) for file in Path("runs").rglob(name))
    for folder in sorted(folders):
        yield folder, open_sweep(folder)


def _row(address: str, location: SweepLocation) -> list[str]:
    sweep = Sweep(location.store)
    spending = location.spending()
    trials = sweep.trials()
    total = len(sweep.spec.plan)
    ranked = sweep.ranked(trials, "complete")
    best = score_of(ranked[0]) if ranked else ""
    cost = f"${spending.cost_usd:.2f}" if spending else ""
    state = _state(sweep, location)
    done = total - len(sweep.unfinished(trials))
    return [address, state, f"{done}/{total}", best, cost]
