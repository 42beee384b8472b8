"""`report`."""

from spotsweep.errors import BadInput
from spotsweep.evaluation.outputs import save_outputs
from spotsweep.records import is_tested
from spotsweep.store import FolderStore
from spotsweep.sweep import Sweep
from spotsweep_flows.commands.options import Account, Folder
from spotsweep_flows.console import say
from spotsweep_flows.places import opened, results_folder


def report(folder: Folder, /, *, on: Account = "aws") -> None:
    with opened(folder, on, writing=True) as place:
        copy = place.folder or FolderStore(results_folder(folder))
        result, _ = save_outputs(Sweep(place.store), place.spending(), copy, "stopped")
    if not is_tested(result):
        raise BadInput(f"{folder} has no tested model to report on yet. Run the sweep to its end.")
    say(f"Report: {copy.root / 'report.html'}")
