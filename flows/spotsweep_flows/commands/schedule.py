"""A sweep file's `schedule:` as a Prefect deployment."""

import os
from pathlib import Path
from typing import Annotated, Any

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
    from spotsweep_flows.cron import firings_in_a_month  # It imports Prefect.

    with blaming(spec):
        config, firings = inputs.config, firings_in_a_month(inputs.config.schedule)
    cost = f", and can cost at most ${firings * config.cloud.max_cost_usd:,.2f}" * (on in ON_EC2)
    say(f"{config.name} fires up to {counted(firings, 'time')} in a month{cost}.")
    if work_pool and not os.environ.get("PREFECT_API_URL"):
        raise BadInput("--work-pool needs the Prefect server that has the pool. Set PREFECT_API_URL.")
    source = _store_bundle(inputs) if work_pool else str(inputs.path.resolve())
    folder = str(out.resolve()) if out else None if work_pool else str(Path("runs", config.name).resolve())
    with prefect_api("prefect-schedules") as url, reporting_to(url):
        import prefect
        from prefect.client.schemas.objects import ConcurrencyLimitConfig, ConcurrencyLimitStrategy
        from prefect.schedules import Cron
        from prefect.types.entrypoint import EntrypointType

        from spotsweep_flows.firing import firing

        deployment: Any = firing.to_deployment(
            config.name,
            schedules=[Cron(str(config.schedule.cron), timezone=config.schedule.timezone, slug="spotsweep")],
            parameters={"spec": source, "on": on, "out": folder, "stack": config.cloud.stack},
            concurrency_limit=ConcurrencyLimitConfig(limit=1, collision_strategy=ConcurrencyLimitStrategy.CANCEL_NEW),
            work_pool_name=work_pool,
            entrypoint_type=EntrypointType.MODULE_PATH,
        )
        if work_pool:
            _register(deployment, work_pool)
        else:
            say(f"Serving it until Ctrl-C. Prefect: {without_password(url).removesuffix('/api')}")
            prefect.serve(deployment, print_starting_message=False)


def _register(deployment: Any, work_pool: str) -> None:
    from prefect import get_client
    from prefect.exceptions import ObjectNotFound

    with get_client(sync_client=True) as client:
        try:
            client.read_work_pool(work_pool)
        except ObjectNotFound:
            raise BadInput(f"--work-pool: there is no {work_pool}. `prefect work-pool create` makes one.") from None
    deployment.apply()
    say(f"Registered with the work pool {work_pool}.")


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
