"""A sweep file's `schedule:` as a Prefect deployment."""

from pathlib import Path
from typing import Any

import prefect
from prefect.client.schemas.objects import ConcurrencyLimitConfig, ConcurrencyLimitStrategy
from prefect.exceptions import ObjectNotFound
from prefect.schedules import Cron
from prefect.types.entrypoint import EntrypointType

from spotsweep.errors import BadInput
from spotsweep_flows.inputs import Inputs
from spotsweep_flows.scheduling.scheduled_run import scheduled_run

ENTRY_POINT = "spotsweep_flows.firing.firing"


def serve(inputs: Inputs, on: str, out: Path) -> None:
    """Run the schedule from this process, until it is interrupted."""
    deployment = _deployment(inputs, on, str(inputs.path.resolve()), out, work_pool=None)
    prefect.serve(deployment, print_starting_message=False)


def register(inputs: Inputs, on: str, bundle: str, out: Path | None, work_pool: str) -> None:
    """Hand the schedule to a work pool. `bundle` is the s3:// folder that holds the sweep file and the user's code."""
    with prefect.get_client(sync_client=True) as client:
        try:
            client.read_work_pool(work_pool)
        except ObjectNotFound:
            raise BadInput(f"--work-pool: there is no {work_pool}. `prefect work-pool create` makes one.") from None
    _deployment(inputs, on, bundle, out, work_pool).apply()


def _deployment(inputs: Inputs, on: str, spec: str, out: Path | None, work_pool: str | None) -> Any:
    config = inputs.config
    deployment: Any = scheduled_run.to_deployment(
        config.name,
        schedules=[Cron(str(config.schedule.cron), timezone=config.schedule.timezone, slug="spotsweep")],
        parameters={"spec": spec, "on": on, "out": out and str(out.resolve()), "stack": config.cloud.stack},
        concurrency_limit=ConcurrencyLimitConfig(limit=1, collision_strategy=ConcurrencyLimitStrategy.CANCEL_NEW),
        work_pool_name=work_pool,
        entrypoint_type=EntrypointType.MODULE_PATH,
    )
    deployment.entrypoint = ENTRY_POINT
    return deployment
