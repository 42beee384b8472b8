"""`report`."""

import json

from spotsweep.errors import BadInput
from spotsweep.evaluation.outputs import save_outputs, stored_status
from spotsweep.evaluation.published import RESULT
from spotsweep.locks import is_held
from spotsweep.records import is_tested
from spotsweep.store import FolderStore
from spotsweep.sweep import Sweep
from spotsweep_flows.commands.options import Account, Folder
from spotsweep_flows.console import say
from spotsweep_flows.lock import LOCK, locked
from spotsweep_flows.places import POINTER, Place, opened, results_folder

REPORT = "report.html"


def report(folder: Folder, /, *, on: Account = "aws") -> None:
    with opened(folder, on, writing=True) as place:
        sweep = Sweep(place.store)
        copy = place.folder or _copy_of(sweep)
        if not _is_running(sweep, place, copy):
            _rebuild(folder, place, copy)
        elif copy.get(REPORT):
            say(f"{folder} is running, so its report is left as it is until the run ends.")
        else:
            raise BadInput(f"Another run is using {folder}, and writes the report when it ends. Wait for it.")
    say(f"Report: {copy.root / REPORT}")


def _is_running(sweep: Sweep, place: Place, copy: FolderStore) -> bool:
    """The controller of a cloud sweep may hold the lock of a folder on another computer."""
    return is_held(copy.root / LOCK) or bool((place.spending() or {}).get("running") and sweep.pending())


def _rebuild(folder: str, place: Place, copy: FolderStore) -> None:
    with locked(copy.root):
        sweep = Sweep(place.store)  # A run may have changed its settings before the lock was ours.
        result, files = save_outputs(sweep, place.spending(), copy, stored_status(sweep))
    if REPORT not in files:
        why = "has lost its finals/, which the report is made from" if is_tested(result) else "has no tested model yet"
        raise BadInput(f"{folder} {why}. Run the sweep to its end.")


def _copy_of(sweep: Sweep) -> FolderStore:
    """The folder for the results of a sweep that was given by its s3:// address."""
    url = sweep.store.url
    copy = FolderStore(results_folder(url))
    if copy.get("sweep.json") or json.loads(copy.get(POINTER) or "{}").get("url", url) != url:
        raise BadInput(f"The results of {url} go to {copy.root}, which holds another sweep. Work in another folder.")
    if copy.get(RESULT) and copy.get("best.yaml"):  # Version 0.2.0 left no lock to show that the folder is ours.
        (copy.root / LOCK).touch()
    return copy
