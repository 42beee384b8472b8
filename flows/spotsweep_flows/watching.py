"""`status`, `logs`, `list`, `cancel` and `report`: sweeps that are running, or have run, here or elsewhere."""

import time
from pathlib import Path
from typing import Any

from spotsweep.errors import BadInput
from spotsweep.store import FolderStore, read
from spotsweep.sweep import Sweep
from spotsweep_flows.display import cloud_line, leaderboard, progress_line, say, show, table, test_line
from spotsweep_flows.lock import is_busy
from spotsweep_flows.places import POINTER, On, Place, account, opened


def _spending(place: Place) -> dict[str, Any] | None:
    if place.on not in ("aws", "moto"):
        return None
    from spotsweep_aws.budget import spending
    from spotsweep_aws.ledger import Ledger

    return {"on": place.on, **spending(Ledger(place.store).launches(), time.time())}


def _state(sweep: Sweep, place: Place) -> str:
    if not sweep.pending():
        return "finished" if sweep.finals(sweep.trials()) else "failed"
    if sweep.store.get("cancel"):
        return "cancelled"
    is_attended = place.folder and is_busy(place.folder.root)
    return "running" if is_attended or (_spending(place) or {}).get("running") else "stopped"


def status(address: str, on: On, follow: bool) -> None:
    with opened(address, on) as place:
        sweep = Sweep(place.store)
        if follow:
            from spotsweep_flows.progress import showing

            with showing(sweep, 2):
                quiet = 0  # Between two instances there is a moment with none.
                while (state := _state(sweep, place)) == "running" or (state == "stopped" and quiet < 15):
                    quiet = 0 if state == "running" else quiet + 1
                    time.sleep(2)
        state, trials, result = _state(sweep, place), sweep.trials(), sweep.result()
        say(f"{sweep.spec.config.name} is {state}: {progress_line(sweep, trials, is_running=state == 'running')}.")
        show(leaderboard(sweep, trials))
        winner = next(iter(sweep.ranked(trials, "complete")), None)
        if result and winner and "test" in (result["best"] or {}) and result["best"]["number"] == winner.number:
            say(test_line(result))
        if cloud := _spending(place):
            say(cloud_line(cloud))


def logs(address: str, on: On) -> None:
    with opened(address, on) as place:
        for key in Sweep(place.store).store.list("logs"):
            say(f"== {key}\n{read(place.store, key).decode(errors='replace').expandtabs().rstrip()}")


def list_sweeps(on: On, stack: str, region: str | None) -> None:
    if on in ("aws", "moto"):
        from spotsweep_aws.s3 import S3Store
        from spotsweep_aws.stack import find_stack

        with account(on, region, stack) as aws:
            urls = S3Store(f"{find_stack(aws, stack).url}/sweeps", aws).folders()
            rows = [_row(url, Place(S3Store(url, aws), on, None)) for url in urls]
    else:
        rows = []
        for folder in sorted(
            {file.parent for name in ("sweep.json", POINTER) for file in Path("runs").glob(f"**/{name}")}
        ):
            with opened(str(folder)) as place:
                rows.append(_row(str(folder), place))
    show(table(["sweep", "state", "trials", "best", "cost"], [row for row in rows if row]))


def _row(address: str, place: Place) -> list[str]:
    if not place.store.get("sweep.json"):
        return []
    sweep, cloud = Sweep(place.store), _spending(place)
    trials, total = sweep.trials(), len(sweep.spec.plan)
    best = "".join(f"{trial.score:.4f}" for trial in sweep.ranked(trials, "complete")[:1])
    cost = f"${cloud['cost_usd']:.2f}" if cloud else ""
    return [address, _state(sweep, place), f"{total - len(sweep.unfinished(trials))}/{total}", best, cost]


def cancel(address: str, on: On, region: str | None) -> None:
    with opened(address, on, writing=True) as place:
        sweep = Sweep(place.store)
        sweep.store.put("cancel", b"Every controller and worker stops while this file exists.")
        if place.on in ("aws", "moto"):
            from spotsweep_aws.stack import find_stack
            from spotsweep_flows.cloud import release_all, site_of

            cloud = sweep.spec.config.cloud
            with account(place.on, region or cloud.region or place.region, cloud.stack) as aws:
                release_all(site_of(sweep, aws, find_stack(aws, cloud.stack)))
    say("Cancelled. `spotsweep run` resumes it.")


def report(address: str, on: On) -> None:
    from spotsweep.evaluation.outputs import save_outputs

    with opened(address, on, writing=True) as place:
        folder = place.folder or FolderStore(Path("runs", address.rstrip("/").rpartition("/")[2]))
        result, _ = save_outputs(Sweep(place.store), _spending(place), folder, "stopped")
        if "test" not in (result["best"] or {}):
            raise BadInput(f"{address} has no tested model to report on yet. Run the sweep to its end.")
    say(f"Report: {folder.root / 'report.html'}")
