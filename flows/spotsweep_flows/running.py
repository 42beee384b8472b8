"""One run of a sweep, from the locked folder to the last line of output."""

import json
import os
import re
import shutil
import time
import uuid
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from spotsweep.errors import BadInput, SweepError
from spotsweep.store import FolderStore, Store
from spotsweep.sweep import Sweep
from spotsweep.tracking.server import is_own
from spotsweep.tracking.tracker import Tracker
from spotsweep_flows.display import describe_data, describe_result, say
from spotsweep_flows.inputs import Inputs
from spotsweep_flows.lock import locked
from spotsweep_flows.machines import Machines, ThisComputer
from spotsweep_flows.notify import notifying
from spotsweep_flows.places import POINTER, account
from spotsweep_flows.prefect_server import prefect_api, reporting_to
from spotsweep_flows.progress import showing

if TYPE_CHECKING:
    from spotsweep_aws.account import Aws


@dataclass(frozen=True)
class Request:
    inputs: Inputs
    folder: Path  # The sweep folder; or, when that is in S3, where its results are copied.
    address: str | None = None  # In S3. Unless given, a cloud sweep gets a new one.
    interrupt: int = 0
    promote: bool = False

    @classmethod
    def of(cls, inputs: Inputs, out: str | None, interrupt: int = 0, promote: bool = False) -> Self:
        if interrupt and inputs.on != "moto":
            raise BadInput("--interrupt reclaims pretend instances. Add --on moto.")
        if not (out or "").startswith("s3://"):
            return cls(inputs, Path(out) if out else _default_folder(inputs), None, interrupt, promote)
        if inputs.on == "local":
            raise BadInput("--out: a local sweep needs a local folder. Add --on aws, or give one.")
        address = str(out).rstrip("/")
        return cls(inputs, Path("runs", address.rpartition("/")[2]), address, interrupt, promote)


def _default_folder(inputs: Inputs) -> Path:
    """runs/<name>, unless that holds the sweep as it ran somewhere else, such as its rehearsal."""
    usual, other = (Path("runs", inputs.config.name + suffix) for suffix in ("", f"-{inputs.on}"))
    store, wanted = FolderStore(usual), inputs.on if inputs.on in ("aws", "moto") else "local"
    held = "local" if store.get("sweep.json") else json.loads(store.get(POINTER) or "{}").get("on", wanted)
    return other if other.exists() or held != wanted else usual


def run_sweep(request: Request) -> dict[str, Any]:
    """Returns result.json, unless every trial has failed."""
    inputs = request.inputs
    with notifying(inputs) as notify, locked(request.folder) as lock, ExitStack() as stack:
        prefect_url = stack.enter_context(prefect_api())
        store, machines = _open(request, lock, stack)
        sweep = _begin(inputs, store)
        machines.start(sweep, inputs)
        tracker = Tracker(sweep, say)
        try:
            with showing(sweep, 3 if inputs.on == "aws" else 1, keep_summary=True), reporting_to(prefect_url):
                from spotsweep_flows.flow import run_flow

                result = run_flow(request, sweep, machines, tracker)
        except BaseException as error:
            tracker.abandon("failed" if isinstance(error, Exception) else "stopped")
            raise
        _sign_off(request, sweep, result)
        notify(result)
    return result


def _open(request: Request, lock: int, stack: ExitStack) -> tuple[Store, Machines]:
    on, cloud, folder = request.inputs.on, request.inputs.config.cloud, FolderStore(request.folder)
    pointer = json.loads(folder.get(POINTER) or "{}")
    is_remote = on in ("aws", "moto") or bool(request.address or (on == "ray" and pointer))
    if (pointer and (pointer["on"] != on or request.address not in (None, pointer["url"]))) or (
        is_remote and folder.get("sweep.json")
    ):
        raise BadInput(
            f"{request.folder} holds a sweep that runs --on {pointer.get('on', 'local')}. Choose another --out."
        )
    machines: Machines
    address, aws = request.address or pointer.get("url"), None
    if is_remote:
        aws = stack.enter_context(account(on, cloud.region, cloud.stack, request.interrupt))
    if on == "local":
        machines = ThisComputer(lock)
    elif on == "ray":
        from spotsweep_flows.cluster import Cluster

        machines = Cluster()
    else:
        assert aws
        address, machines = _open_stack(request, aws, address)
    stack.callback(machines.stop)
    if aws is None:
        return folder, machines
    from spotsweep_aws.s3 import S3Store

    folder.put(POINTER, json.dumps({"format": 1, "on": on, "url": address, "region": aws.session.region_name}).encode())
    say(f"The sweep lives in {address}")
    return S3Store(address, aws), machines


def _open_stack(request: Request, aws: "Aws", address: str | None) -> tuple[str, Machines]:
    from spotsweep_aws.stack import find_stack
    from spotsweep_flows.cloud import Instances

    config, on = request.inputs.config, request.inputs.on
    stack = find_stack(aws, config.cloud.stack)
    address = address or f"{stack.url}/sweeps/{key_name(config.name)}-{time.strftime('%Y%m%d')}-{uuid.uuid4().hex[:6]}"
    if not re.fullmatch(rf"{re.escape(stack.url)}/sweeps/[\w.-]{{1,120}}", address, re.ASCII):
        raise BadInput(f"--out: the stack {stack.name} runs sweeps in {stack.url}/sweeps/NAME, not in {address}.")
    if on == "aws":
        encryption = {"ServerSideEncryption": "aws:kms", "SSEKMSKeyId": stack.outputs["Key"]}
        os.environ.setdefault("MLFLOW_S3_UPLOAD_EXTRA_ARGS", json.dumps(encryption))
    return address, Instances(aws, stack, on)


def key_name(name: str) -> str:
    """A sweep's name as S3 keys and EC2 tags can hold it."""
    return re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)


def _begin(inputs: Inputs, store: Store) -> Sweep:
    from spotsweep.evaluation.decision import too_few_images

    describe_data(inputs.data.summary)
    is_new = store.get("sweep.json") is None
    for name, weights in inputs.try_models(strict=inputs.on != "local").items() if is_new else ():
        store.put(f"files/{name}", weights)
    sweep = Sweep.begin(store, inputs.spec, inputs.data, inputs.code)
    if warning := too_few_images(sweep.header.objective, sweep.header.data):
        say(warning)
    store.delete("cancel")
    done = len(sweep.spec.plan) - len(sweep.unfinished(sweep.trials()))
    say(f"{'Starting' if is_new else 'Resuming'} {inputs.config.name}: {done} of {len(sweep.spec.plan)} trials done.")
    return sweep


def _sign_off(request: Request, sweep: Sweep, result: dict[str, Any]) -> None:
    describe_result(sweep, result)
    if result["status"] == "failed":
        errors = [trial["error"] for trial in result["trials"] if trial["error"]] or ["they were all pruned."]
        raise SweepError(f"No trial was completed. The commonest cause: {max(errors, key=errors.count)}")
    if result["status"] == "finished":
        shutil.rmtree(request.folder / ".scratch", ignore_errors=True)
    if "test" in (result["best"] or {}):
        say(f"Report: {request.folder / 'report.html'}")
    say(f"MLflow: {'run `spotsweep ui`' if is_own() else result['mlflow']['tracking_uri']}")
    if result["status"] == "budget":
        limit = "cloud.max_cost_usd or cloud.max_hours" if result["cloud"] else "search.max_minutes"
        say(f"Stopped by {limit}. To go on, {'raise it and ' * bool(result['cloud'])}run the same command again.")
    if result["status"] == "cancelled":
        say("The sweep was cancelled. Run the same command again to resume it.")
