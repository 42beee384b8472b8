"""`cancel`: stopping a sweep, whoever started it."""

from spotsweep.state.cancel import request_cancel
from spotsweep.state.sweep import Sweep, holds_sweep
from spotsweep.store import FolderStore, Store
from spotsweep_flows.access.presence import has_had_a_run, wait_for_start
from spotsweep_flows.access.sweeps import read_pointer
from spotsweep_flows.backends.registry import open_sweep
from spotsweep_flows.commands.options import AccountName, Region, SweepAddress
from spotsweep_flows.ui.console import say


def cancel(folder: SweepAddress, /, *, on: AccountName = "aws", region: Region = None) -> None:
    # The local folder comes first, since a run that has yet to write its s3:// address checks there afterwards.
    if not folder.startswith("s3://"):
        _request(FolderStore(folder))
    with open_sweep(folder, on, writing=True) as location:
        if location.store is not location.folder:
            _request(location.store)
        if holds_sweep(location.store):
            sweep = Sweep(location.store)
            location.backend.release(sweep, region or sweep.spec.config.cloud.region or location.region)
    say("Cancelled. `spotsweep run` resumes it.")


def _request(store: Store) -> None:
    """Write the request to cancel, but only in a folder that a run has used, so that a mistyped name is an error."""

    def is_ours() -> bool:
        return has_had_a_run(store) or bool(read_pointer(store))

    wait_for_start(lambda: is_ours() or holds_sweep(store))
    if not is_ours():
        Sweep(store)  # This raises unless the folder holds a sweep.
    request_cancel(store)
