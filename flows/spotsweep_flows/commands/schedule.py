"""`schedule`."""

import os
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from spotsweep.errors import BadInput
from spotsweep.hashing import digest
from spotsweep.passwords import without_password
from spotsweep.spec.load import blaming, dump
from spotsweep.spec.references import relocated
from spotsweep.wording import counted
from spotsweep_aws.s3 import S3Store
from spotsweep_flows.accounts import deployed
from spotsweep_flows.commands.options import SweepFile, Target
from spotsweep_flows.console import say
from spotsweep_flows.inputs import Inputs
from spotsweep_flows.places import key_name
from spotsweep_flows.prefect_client import prefect_api, quieten_prefect, reporting_to
from spotsweep_flows.targets import ON_EC2


def schedule(
    spec: SweepFile,
    /,
    *,
    on: Target = "local",
    out: Annotated[Path | None, Parameter(help="Where each firing's folder goes.")] = None,
    work_pool: Annotated[str | None, Parameter(help="Register with this Prefect work pool, and exit.")] = None,
) -> None:
    inputs = Inputs(spec, (), on)
    quieten_prefect()
    from spotsweep_flows import cron, deployment  # They import Prefect.

    with blaming(spec):
        config, firings = inputs.config, cron.firings_in_a_month(inputs.config.schedule)
    cost = f", and can cost at most ${firings * config.cloud.max_cost_usd:,.2f}" * (on in ON_EC2)
    say(f"{config.name} fires up to {counted(firings, 'time')} in a month{cost}.")
    if work_pool and not os.environ.get("PREFECT_API_URL"):
        raise BadInput("--work-pool needs the Prefect server that has the pool. Set PREFECT_API_URL.")
    if not work_pool:
        inputs.check_variables()  # Now, rather than at the first firing.
    with prefect_api("prefect-schedules") as url, reporting_to(url):
        if work_pool:
            deployment.register(inputs, _store_bundle(inputs), out, work_pool)
            say(f"Registered with the work pool {work_pool}.")
        else:
            say(f"Serving it until Ctrl-C. Prefect: {without_password(url).removesuffix('/api')}")
            deployment.serve(inputs, out or Path("runs", config.name))


def _store_bundle(inputs: Inputs) -> str:
    """Put the sweep file and the user's files in S3, under a name that depends on their contents."""
    config = inputs.config
    if inputs.written_storage != config.search.storage:
        raise BadInput(f"{inputs.path}: search.storage: its password would be stored. Write ${{NAME}} in its place.")
    if Path(config.data.source).is_absolute():
        say(f"The pool's workers must find the data at {config.data.source}. An s3:// source works from anywhere.")
    files = {f"files/{name}": code for name, code in inputs.code.items()}
    files["sweep.yaml"] = dump(relocated(inputs.spec.tree)).encode()
    with deployed(inputs.on, config.cloud.region, config.cloud.stack) as (aws, stack):
        store = S3Store(f"{stack.url}/schedules/{key_name(config.name)}/{digest(files)}", aws)
        for name, contents in files.items():
            store.create(name, contents)
    return store.url
