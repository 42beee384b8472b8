"""`status`, `logs` and `list`: sweeps that are running, or have run, here or elsewhere."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from spotsweep.errors import first_line
from spotsweep.records import is_tested
from spotsweep.store import read
from spotsweep.sweep import Sweep
from spotsweep_flows.cancelling import MARKER
from spotsweep_flows.commands.options import Account, Folder, Region, StackName, Target
from spotsweep_flows.console import say, show, table, warn
from spotsweep_flows.display import cloud_line, leaderboard, progress_line, score_of, test_line
from spotsweep_flows.places import LOCK, POINTER, Place, opened
from spotsweep_flows.presence import has_had_a_run, is_attended
from spotsweep_flows.progress import showing
from spotsweep_flows.targets import ON_EC2, On

POLL_SECONDS = 2
GAP_SECONDS = 30  # Between two instances there is a moment with none.

Follow = Annotated[bool, Parameter(help="Keep watching until it ends.")]
Places = Iterator[tuple[str, AbstractContextManager[Place]]]  # Each with its address, and not yet opened.


def status(folder: Folder, /, *, on: Account = "aws", follow: Follow = False) -> None:
    with opened(folder, on) as place:
        while follow and _early_state(place) == "starting":
            time.sleep(POLL_SECONDS)
        if state := _early_state(place):
            say(f"{folder} is {state}: no trial has begun.")
            return
        sweep = Sweep(place.store)
        if follow:
            _follow(sweep, place)
        state, trials, result = _state(sweep, place), sweep.trials(), sweep.result()
        say(f"{sweep.spec.config.name} is {state}: {progress_line(sweep, trials, is_running=state == 'running')}.")
        show(leaderboard(sweep, trials))
        winner = next(iter(sweep.ranked(trials, "complete")), None)
        if result and winner and is_tested(result) and result["best"]["number"] == winner.number:
            say(test_line(result))
        if cloud := place.spending():
            say(cloud_line(cloud))


def _follow(sweep: Sweep, place: Place) -> None:
    with showing(sweep, POLL_SECONDS):
        quiet = 0
        while (state := _state(sweep, place)) == "running" or (state == "stopped" and quiet < GAP_SECONDS):
            quiet = 0 if state == "running" else quiet + POLL_SECONDS
            time.sleep(POLL_SECONDS)


def _early_state(place: Place) -> str | None:
    """The state of a sweep whose run has not got as far as writing sweep.json."""
    if place.store.get("sweep.json") is not None or not has_had_a_run(place.store):
        return None
    if is_attended(place):
        return "starting"
    return "cancelled" if place.store.get(MARKER) else None


def _state(sweep: Sweep, place: Place) -> str:
    if not sweep.pending():
        has_a_model = sweep.finals(sweep.trials()) and not (sweep.result() or {}).get("error")
        return "finished" if has_a_model else "failed"
    if sweep.is_cancelled():
        return "cancelled"
    return "running" if is_attended(place) or (place.spending() or {}).get("running") else "stopped"


def logs(folder: Folder, /, *, on: Account = "aws") -> None:
    with opened(folder, on) as place:
        for key in Sweep(place.store).store.list("logs"):
            say(f"== {key}\n{read(place.store, key).decode(errors='replace').expandtabs().rstrip()}")


def list_sweeps(*, on: Target = "local", stack: StackName = "spotsweep", region: Region = None) -> None:
    places = _in_stack(on, region, stack) if on in ON_EC2 else _under_runs()
    rows = []
    for address, opening in places:
        try:
            with opening as place:
                if state := _early_state(place):
                    rows.append([address, state])
                elif place.store.get("sweep.json") is not None:
                    rows.append(_row(address, place))
        except Exception as error:  # Whatever is wrong with one folder, or with its account, the others are listed.
            warn(f"Skipped {address}: {first_line(error)}")
    show(table(["sweep", "state", "trials", "best", "cost"], rows))


def _in_stack(on: On, region: str | None, name: str) -> Places:
    from spotsweep_aws.s3 import S3Store
    from spotsweep_flows.accounts import deployed

    with deployed(on, region, name) as (aws, stack):
        for url in S3Store(f"{stack.url}/sweeps", aws).folders():
            yield url, nullcontext(Place(S3Store(url, aws), on, None))


def _under_runs() -> Places:
    files = (file for name in ("sweep.json", POINTER, LOCK) for file in Path("runs").rglob(name))
    for folder in sorted({str(file.parent) for file in files}):
        yield folder, opened(folder)


def _row(address: str, place: Place) -> list[str]:
    sweep, cloud = Sweep(place.store), place.spending()
    trials, total = sweep.trials(), len(sweep.spec.plan)
    best = "".join(map(score_of, sweep.ranked(trials, "complete")[:1]))
    cost = f"${cloud['cost_usd']:.2f}" if cloud else ""
    return [address, _state(sweep, place), f"{total - len(sweep.unfinished(trials))}/{total}", best, cost]
