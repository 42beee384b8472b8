"""What a schedule runs each time that it fires."""

import json
import time
from contextlib import ExitStack
from pathlib import Path

from prefect import flow

from spotsweep.errors import SweepError, explain
from spotsweep.hashing import digest
from spotsweep.home import home
from spotsweep.spec.fingerprint import naming_settings
from spotsweep.store import FolderStore, Store
from spotsweep_aws.s3 import S3Store
from spotsweep_flows.accounts import deployed
from spotsweep_flows.console import warn
from spotsweep_flows.inputs import Inputs
from spotsweep_flows.notify import notifying
from spotsweep_flows.places import fetch, key_name
from spotsweep_flows.request import Request
from spotsweep_flows.running import run_sweep
from spotsweep_flows.targets import ON_EC2, On

PLACEMENTS = "placements.json"


@flow(name="spotsweep-schedule", persist_result=False)
def firing(spec: str, on: On, out: str | None, stack: str) -> None:
    """A sweep named by its data and its settings. So when neither has changed, it is found finished."""
    try:
        _fire(spec, on, out, stack)
    except Exception as error:
        warn(explain(error))
        raise


def _fire(spec: str, on: On, out: str | None, stack: str) -> None:
    started = time.time()
    inputs = Inputs(fetch(spec, on, stack) / "sweep.yaml" if spec.startswith("s3://") else Path(spec), [], on)
    config, name = inputs.config, key_name(inputs.config.name)
    folder, bucket = Path(out) if out else home("schedules", name), None
    with ExitStack() as resources:
        with notifying(inputs):
            shared: Store = FolderStore(folder)
            if on in ON_EC2:
                aws, found = resources.enter_context(deployed(on, config.cloud.region, config.cloud.stack))
                shared, bucket = S3Store(f"{found.url}/schedules/{name}", aws), found.url
            inputs.placed = json.loads(shared.get(PLACEMENTS) or '{"splits": {}}')["splits"]
            splits = inputs.placed | inputs.data.manifest.placements()
            shared.put(PLACEMENTS, json.dumps({"format": 1, "splits": splits}).encode())
        settings = naming_settings(inputs.spec.identity)
        identity = digest(settings, len(inputs.spec.plan), inputs.code, inputs.data.summary.hash)
        sweep = f"{name}-{identity[:10]}"
        address = bucket and f"{bucket}/sweeps/{sweep}"
        result = run_sweep(Request(inputs, folder / sweep, address, promote=True, started=started))
    if result["status"] != "finished":
        raise SweepError(f"The sweep ended as {result['status']}.")
