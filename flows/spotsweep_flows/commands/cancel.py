"""`cancel`."""

from spotsweep.sweep import Sweep
from spotsweep_flows.accounts import deployed
from spotsweep_flows.cloud import release_all, site_of
from spotsweep_flows.commands.options import Account, Folder, Region
from spotsweep_flows.console import say
from spotsweep_flows.places import opened
from spotsweep_flows.targets import ON_EC2


def cancel(folder: Folder, /, *, on: Account = "aws", region: Region = None) -> None:
    with opened(folder, on, writing=True) as place:
        sweep = Sweep(place.store)
        sweep.cancel()
        if place.on in ON_EC2:
            cloud = sweep.spec.config.cloud
            with deployed(place.on, region or cloud.region or place.region, cloud.stack) as (aws, stack):
                release_all(site_of(sweep, aws, stack))
    say("Cancelled. `spotsweep run` resumes it.")
