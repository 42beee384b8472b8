"""`schedule`: running a sweep at set times, from this process or from a Prefect work pool."""

import os
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from spotsweep.errors import BadInput
from spotsweep.formatting import counted, without_password
from spotsweep.hashing import digest
from spotsweep.spec.load import blaming, dump
from spotsweep.spec.references import relocated
from spotsweep.state import keys
from spotsweep_aws.s3 import S3Store
from spotsweep_flows.access.accounts import Account
from spotsweep_flows.access.sweeps import key_name
from spotsweep_flows.backends.registry import get_backend
from spotsweep_flows.commands.options import SweepFile, Target
from spotsweep_flows.inputs import Inputs
from spotsweep_flows.servers.prefect_client import prefect_api, quieten_prefect, reporting_to
from spotsweep_flows.ui.console import say


def schedule(
    spec: SweepFile,
    /,
    *,
    on: Target = "local",
    out: Annotated[Path | None, Parameter(help="Where each scheduled run's folder goes.")] = None,
    work_pool: Annotated[str | None, Parameter(help="Register with this Prefect work pool, and exit.")] = None,
) -> None:
    backend = get_backend(on)
    inputs = Inputs(spec, (), backend.account, backend.has_gpu)
    config = inputs.config
    quieten_prefect()
    from spotsweep_flows.scheduling import cron, deployment  # These import Prefect, which reads its settings then.

    with blaming(spec):
        runs = cron.runs_in_a_month(config.schedule)
    cost_per_run = backend.max_cost_usd(config)
    cost = f", and can cost at most ${runs * cost_per_run:,.2f}" if cost_per_run else ""
    say(f"{config.name} runs up to {counted(runs, 'time')} in a month{cost}.")
    if work_pool and not os.environ.get("PREFECT_API_URL"):
        raise BadInput("--work-pool needs the Prefect server that has the pool. Set PREFECT_API_URL.")
    if not work_pool:
        inputs.check_variables()  # Now, rather than at the first scheduled run.
    with prefect_api("prefect-schedules") as url, reporting_to(url):
        if work_pool:
            bundle = _store_bundle(inputs, backend.account)
            deployment.register(inputs, on, bundle, out, work_pool)
            say(f"Registered with the work pool {work_pool}.")
        else:
            say(f"Serving it until Ctrl-C. Prefect: {without_password(url).removesuffix('/api')}")
            deployment.serve(inputs, on, out or Path("runs", config.name))


def _store_bundle(inputs: Inputs, account: Account) -> str:
    """Put the sweep file and the user's files in S3, under a name that depends on their contents."""
    config = inputs.config
    if inputs.written_storage != config.search.storage:
        raise BadInput(f"{inputs.path}: search.storage: its password would be stored. Write ${{NAME}} in its place.")
    if Path(config.data.source).is_absolute():
        say(f"The pool's workers must find the data at {config.data.source}. An s3:// source works from anywhere.")
    spec = inputs.file_spec  # What it leaves to the data is settled at each scheduled run.
    files = {keys.file(name): code for name, code in inputs.code.items()}
    files["sweep.yaml"] = dump(relocated(spec.given if spec.is_minimal else spec.tree)).encode()
    with account.connect_to_stack(config.cloud.region, config.cloud.stack) as (aws, stack):
        store = S3Store(f"{stack.url}/schedules/{key_name(config.name)}/{digest(files)}", aws)
        for name, contents in files.items():
            store.create(name, contents)
    return store.url
