"""`report`: building a sweep's report again."""

import json

from spotsweep.errors import BadInput
from spotsweep.evaluation.outputs import save_outputs, stored_status
from spotsweep.filesystem import is_held
from spotsweep.state import keys
from spotsweep.state.sweep import Sweep, holds_sweep
from spotsweep.store import FolderStore
from spotsweep_flows.access.lock import locked
from spotsweep_flows.access.sweeps import results_folder
from spotsweep_flows.backends.registry import SweepLocation, open_sweep
from spotsweep_flows.commands.options import AccountName, SweepAddress
from spotsweep_flows.ui.console import say


def report(folder: SweepAddress, /, *, on: AccountName = "aws") -> None:
    with open_sweep(folder, on, writing=True) as location:
        sweep = Sweep(location.store)
        copy = location.folder or _local_copy(sweep)
        if not _is_running(sweep, location, copy):
            _rebuild(folder, location, copy)
        elif copy.get(keys.REPORT):
            say(f"{folder} is running, so its report is left as it is until the run ends.")
        else:
            raise BadInput(f"Another run is using {folder}, and writes the report when it ends. Wait for it.")
    say(f"Report: {copy.root / keys.REPORT}")


def _is_running(sweep: Sweep, location: SweepLocation, copy: FolderStore) -> bool:
    """Running instances count too, since a cloud sweep's controller may hold its lock on another computer."""
    if is_held(copy.root / keys.LOCK):
        return True
    spending = location.spending()
    return bool(spending and spending.running and sweep.pending())


def _rebuild(folder: str, location: SweepLocation, copy: FolderStore) -> None:
    with locked(copy.root):
        sweep = Sweep(location.store)  # A run may have changed its settings before the lock was ours.
        result, files = save_outputs(sweep, location.spending(), copy, stored_status(sweep))
    if keys.REPORT not in files:
        why = "has lost its finals/, which the report is made from" if result.winner else "has no tested model yet"
        raise BadInput(f"{folder} {why}. Run the sweep to its end.")


def _local_copy(sweep: Sweep) -> FolderStore:
    """Return the local folder for the results of a sweep that was given by its s3:// address."""
    url = sweep.store.url
    copy = FolderStore(results_folder(url))
    if holds_sweep(copy) or _points_elsewhere(copy, url):
        raise BadInput(f"The results of {url} go to {copy.root}, which holds another sweep. Work in another folder.")
    if copy.get(keys.RESULT) and copy.get(keys.BEST_YAML):
        (copy.root / keys.LOCK).touch()  # Version 0.2.0 left no lock to show that the folder is ours.
    return copy


def _points_elsewhere(folder: FolderStore, url: str) -> bool:
    pointer = json.loads(folder.get(keys.POINTER) or "{}")
    return pointer.get("url", url) != url
