"""`cancel`."""

from spotsweep.store import FolderStore, Store
from spotsweep.sweep import Sweep
from spotsweep_flows.accounts import deployed
from spotsweep_flows.cancelling import request_cancel
from spotsweep_flows.cloud import release_all, site_of
from spotsweep_flows.commands.options import Account, Folder, Region
from spotsweep_flows.console import say
from spotsweep_flows.places import opened, read_pointer
from spotsweep_flows.presence import has_had_a_run, wait_for_start
from spotsweep_flows.targets import ON_EC2


def cancel(folder: Folder, /, *, on: Account = "aws", region: Region = None) -> None:
    if not folder.startswith("s3://"):  # First, since a run that has yet to write its address looks here afterwards.
        _request(FolderStore(folder))
    with opened(folder, on, writing=True) as place:
        if place.store is not place.folder:
            _request(place.store)
        sweep = Sweep(place.store) if place.store.get("sweep.json") else None
        if sweep and place.on in ON_EC2:
            cloud = sweep.spec.config.cloud
            with deployed(place.on, region or cloud.region or place.region, cloud.stack) as (aws, stack):
                release_all(site_of(sweep, aws, stack))
    say("Cancelled. `spotsweep run` resumes it.")


def _request(store: Store) -> None:
    """Write only where a run has been, so that a mistyped name is an error."""

    def is_ours() -> bool:
        return has_had_a_run(store) or bool(read_pointer(store))

    wait_for_start(lambda: is_ours() or store.get("sweep.json") is not None)
    if not is_ours():
        Sweep(store)  # It raises unless there is a sweep.
    request_cancel(store)
