"""A sweep file's `schedule:` as a Prefect deployment."""

import os
from datetime import datetime, timedelta
from itertools import takewhile
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from spotsweep.errors import BadInput
from spotsweep.hashing import digest
from spotsweep.spec.load import dump
from spotsweep.spec.references import relocated
from spotsweep_flows.display import say
from spotsweep_flows.inputs import Inputs
from spotsweep_flows.places import account
from spotsweep_flows.prefect_server import prefect_api, reporting_to
from spotsweep_flows.request import key_name


def schedule(inputs: Inputs, out: Path | None, work_pool: str | None) -> None:
    """Serve the schedule until stopped; or register it with a work pool, and return."""
    config, firings = inputs.config, firings_in_a_month(inputs)
    cost = f", and can cost at most ${firings * config.cloud.max_cost_usd:,.2f}" * (inputs.on in ("aws", "moto"))
    say(f"{config.name} fires up to {firings:,} times in a month{cost}.")
    if work_pool and not os.environ.get("PREFECT_API_URL"):
        raise BadInput("--work-pool needs the Prefect server that has the pool. Set PREFECT_API_URL.")
    spec = _store_bundle(inputs) if work_pool else str(inputs.path.resolve())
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
            parameters={"spec": spec, "on": inputs.on, "out": folder, "stack": config.cloud.stack},
            concurrency_limit=ConcurrencyLimitConfig(limit=1, collision_strategy=ConcurrencyLimitStrategy.CANCEL_NEW),
            work_pool_name=work_pool,
            entrypoint_type=EntrypointType.MODULE_PATH,
        )
        if work_pool:
            _register(deployment, work_pool)
        else:
            say(f"Serving it until Ctrl-C. Prefect: {url.removesuffix('/api')}")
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


def firings_in_a_month(inputs: Inputs) -> int:
    """In the busiest 31 days of the coming year."""
    from cronsim import CronSim, CronSimError

    wanted = inputs.config.schedule
    if wanted.cron is None or len(wanted.cron.split()) != 5:
        raise BadInput(f"{inputs.path}: schedule.cron: needs five fields. For 2 a.m. each day, write '0 2 * * *'.")
    try:
        now = datetime.now(ZoneInfo(wanted.timezone))
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise BadInput(
            f"{inputs.path}: schedule.timezone: there is no {wanted.timezone}. Write Europe/Berlin, say."
        ) from None
    try:
        # Every day that fires has the same times, so the days and one day's times are counted apart.
        minute, hour, *days = wanted.cron.split()
        times = CronSim(f"{minute} {hour} * * *", now)
        dates = list(takewhile(lambda at: at < now + timedelta(397), CronSim(" ".join(["0", "12", *days]), now)))
    except CronSimError as error:
        raise BadInput(f"{inputs.path}: schedule.cron: {error}. For 2 a.m. each day, write '0 2 * * *'.") from None
    busiest = max((sum(timedelta() <= other - date < timedelta(30.5) for other in dates) for date in dates), default=1)
    return busiest * len(times.minutes) * len(times.hours)


def _store_bundle(inputs: Inputs) -> str:
    """Put the sweep file and the user's files in S3, under a name that depends on their contents."""
    from spotsweep_aws.s3 import S3Store
    from spotsweep_aws.stack import find_stack

    config = inputs.config
    if inputs.written_storage != config.search.storage:
        raise BadInput(f"{inputs.path}: search.storage: its password would be stored. Write ${{NAME}} in its place.")
    if Path(config.data.source).is_absolute():
        say(f"The pool's workers must find the data at {config.data.source}. An s3:// source works from anywhere.")
    files = {f"files/{name}": code for name, code in inputs.code.items()}
    files["sweep.yaml"] = dump(relocated(inputs.spec.tree)).encode()
    with account(inputs.on, config.cloud.region, config.cloud.stack) as aws:
        url = find_stack(aws, config.cloud.stack).url
        store = S3Store(f"{url}/schedules/{key_name(config.name)}/{digest(files)}", aws)
        for name, contents in files.items():
            store.create(name, contents)
    return store.url
