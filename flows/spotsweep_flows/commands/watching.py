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
from spotsweep_flows.access.presence import has_had_a_run, is_attended
from spotsweep_flows.backends.registry import SweepLocation, get_backend, open_sweep
from spotsweep_flows.commands.options import AccountName, Region, StackName, SweepAddress, Target
from spotsweep_flows.ui.console import say, show, table, warn
from spotsweep_flows.ui.display import cloud_line, leaderboard, progress_line, score_of, test_line
from spotsweep_flows.ui.progress import showing

POLL_SECONDS = 2
GAP_SECONDS = 30  # Between two instances there is a moment with none.

Follow = Annotated[bool, Parameter(help="Keep watching until it ends.")]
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
        state, trials, result = _state(sweep, location), sweep.trials(), sweep.result()
        say(f"{sweep.spec.config.name} is {state}: {progress_line(sweep, trials, is_running=state == 'running')}.")
        show(leaderboard(sweep, trials))
        winner = next(iter(sweep.ranked(trials, "complete")), None)
        if result and result.winner and winner and result.winner.number == winner.number:
            say(test_line(result.winner, result.metric))
        if cloud := location.spending():
            say(cloud_line(cloud))


def _follow(sweep: Sweep, location: SweepLocation) -> None:
    with showing(sweep, POLL_SECONDS):
        quiet = 0
        while (state := _state(sweep, location)) == "running" or (state == "stopped" and quiet < GAP_SECONDS):
            quiet = 0 if state == "running" else quiet + POLL_SECONDS
            time.sleep(POLL_SECONDS)


def _early_state(location: SweepLocation) -> str | None:
    """The state of a sweep whose run has not got as far as writing sweep.json."""
    if holds_sweep(location.store) or not has_had_a_run(location.store):
        return None
    if is_attended(location.store, location.folder):
        return "starting"
    return "cancelled" if is_cancelled(location.store) else None


def _state(sweep: Sweep, location: SweepLocation) -> str:
    if not sweep.pending():
        result = sweep.result()
        has_a_model = sweep.finals(sweep.trials()) and not (result and result.error)
        return "finished" if has_a_model else "failed"
    if sweep.is_cancelled():
        return "cancelled"
    return (
        "running"
        if is_attended(location.store, location.folder) or ((cloud := location.spending()) and cloud.running)
        else "stopped"
    )


def logs(folder: SweepAddress, /, *, on: AccountName = "aws") -> None:
    with open_sweep(folder, on) as location:
        for key in Sweep(location.store).store.list(keys.LOGS):
            say(f"== {key}\n{read(location.store, key).decode(errors='relocation').expandtabs().rstrip()}")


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
    files = (file for name in (keys.METADATA, keys.POINTER, keys.LOCK) for file in Path("runs").rglob(name))
    for folder in sorted({str(file.parent) for file in files}):
        yield folder, open_sweep(folder)


def _row(address: str, location: SweepLocation) -> list[str]:
    sweep, cloud = Sweep(location.store), location.spending()
    trials, total = sweep.trials(), len(sweep.spec.plan)
    best = "".join(map(score_of, sweep.ranked(trials, "complete")[:1]))
    cost = f"${cloud.cost_usd:.2f}" if cloud else ""
    return [address, _state(sweep, location), f"{total - len(sweep.unfinished(trials))}/{total}", best, cost]
