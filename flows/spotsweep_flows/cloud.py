"""EC2 instances as a sweep's machines, on AWS or in the rehearsal."""

import json
import math
import os
import re
import threading
import time
import uuid
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from spotsweep.errors import BadInput
from spotsweep.hashing import digest
from spotsweep.search.claims import Claims
from spotsweep.search.dry_run import in_a_new_interpreter
from spotsweep.spec.config import Cloud
from spotsweep.sweep import Sweep
from spotsweep_aws import budget, registry
from spotsweep_aws.account import Aws, Timing
from spotsweep_aws.errors import is_logged_out
from spotsweep_aws.ledger import Ledger
from spotsweep_aws.offers import InstanceType, instance_types, machine_image
from spotsweep_aws.orders import Plan
from spotsweep_aws.reaper import reap
from spotsweep_aws.rehearsal.connect import put_manifest
from spotsweep_aws.s3 import S3Store, prepared_data
from spotsweep_aws.secrets import delete_secret, put_secret
from spotsweep_aws.site import Site
from spotsweep_aws.slot import Slot
from spotsweep_aws.stack import Stack, find_stack
from spotsweep_flows.console import say, warn
from spotsweep_flows.inputs import Inputs
from spotsweep_flows.machines import Tasks
from spotsweep_flows.places import key_name
from spotsweep_flows.targets import On
from spotsweep_worker import image
from spotsweep_worker.boot import user_data

SPARE_GIB = 30  # On the volume, beside the data: for checkpoints and pretrained weights.
STOP_SECONDS = 2.5


class SweepWork:
    def __init__(self, sweep: Sweep) -> None:
        self._sweep, self._claims = sweep, Claims(sweep.store)

    def is_waiting(self) -> bool:
        return bool(self._claims.free(self._sweep.pending()))

    def progress(self) -> str:
        store = self._sweep.store
        trials = sorted((trial.number, trial.state, trial.epochs) for trial in self._sweep.trials().values())
        trained = [(number, state, epochs) for number, state, epochs in trials if epochs or state != "running"]
        return digest(trained, list(store.list("checkpoints")), list(store.list("finals")))

    def machine_ended(self, machine: str) -> None:
        self._claims.declare_ended(machine, "ended")


def site_of(sweep: Sweep, aws: Aws, stack: Stack) -> Site:
    return Site(aws, stack, sweep.store.url, Ledger(sweep.store), SweepWork(sweep), say)


def worker_image(aws: Aws, stack: Stack, cloud: Cloud, types: list[InstanceType], on: On) -> str:
    if cloud.image:
        return registry.given_image(aws, stack, cloud.image)

    def build(name: str, login: dict[str, str]) -> None:
        warn("Building and pushing the worker's image. The first time, that is several gigabytes.")
        image.publish(types[0].architecture, name, login)

    publish = partial(put_manifest, aws) if on == "moto" else build
    return registry.ensure_image(aws, stack, image.content_tag(types[0].architecture), publish)


class Instances:
    def __init__(self, aws: Aws, inputs: Inputs) -> None:
        self._aws, self._inputs, self._on, self._cloud = aws, inputs, inputs.on, inputs.config.cloud
        self._stack = find_stack(aws, self._cloud.stack)
        self._stack.check_revision()
        self._stopping, self._slots = threading.Event(), dict[int, Slot]()
        self._plan: Plan | None = None
        self._is_broke = False
        if inputs.written_storage and self._stack.parameters["Network"] == "private":
            raise BadInput("search.storage: workers in a private network cannot reach it. Deploy with --subnets.")
        if self._on == "aws":
            encryption = {"ServerSideEncryption": "aws:kms", "SSEKMSKeyId": self._stack.outputs["Key"]}
            os.environ.setdefault("MLFLOW_S3_UPLOAD_EXTRA_ARGS", json.dumps(encryption))

    def address(self, given: str | None) -> str:
        """Of the sweep folder, where the instances may write."""
        sweeps, name = f"{self._stack.url}/sweeps", key_name(self._inputs.config.name)
        if given and not re.fullmatch(rf"{re.escape(sweeps)}/[\w.-]{{1,120}}", given, re.ASCII):
            raise BadInput(f"--out: the stack {self._stack.name} runs sweeps in {sweeps}/NAME, not in {given}.")
        return given or f"{sweeps}/{name}-{time.strftime('%Y%m%d')}-{uuid.uuid4().hex[:6]}"

    def dry_run(self, folder: Path) -> int:
        return in_a_new_interpreter(folder)

    def start(self, sweep: Sweep) -> None:
        self._sweep, self._site = sweep, site_of(sweep, self._aws, self._stack)

    def preparations(self) -> Tasks:
        tasks = {"push the image": self._make_plan, "upload the data": self._upload} if self._sweep.pending() else {}
        return {"reap": self._reap, **tasks}

    def _reap(self) -> None:
        for removed in reap(self._aws, self._stack):
            say(f"Removed {removed}, which was past its deadline.")

    def _make_plan(self) -> None:
        aws, cloud, data = self._aws, self._cloud, self._inputs.data.dataset.folder
        types = instance_types(aws, cloud.instance_types)
        name = worker_image(aws, self._stack, cloud, types, self._on)
        self._plan = Plan(
            budget=budget.Budget(cloud.max_cost_usd, cloud.max_hours, min(cloud.instances, len(self._sweep.pending()))),
            types=types,
            ami=machine_image(aws, types[0].architecture),
            image=name,
            volume_gib=SPARE_GIB + math.ceil(1.1 * sum(file.stat().st_size for file in data.iterdir()) / 2**30),
            tags=cloud.tags,
            user_data=partial(user_data, self._sweep.store.url, name, aws.region),
        )

    def _upload(self) -> None:
        dataset = self._inputs.data.dataset
        S3Store(prepared_data(self._stack.outputs["Bucket"], dataset.summary.hash), self._aws).upload(dataset.folder)
        if url := self._inputs.storage_url:
            put_secret(self._aws, self._stack, self._sweep.header.id, url)

    def supervisors(self) -> Tasks:
        """One for each instance that there is work for, and for any that an earlier run has left."""
        self._is_broke |= any(slot.out_of_budget for slot in self._slots.values())
        is_over = self._is_broke or not self._plan or self._sweep.is_cancelled()
        wanted = 0 if is_over else min(self._cloud.instances, len(self._sweep.pending()))
        left = self._site.ledger.slots_in_use(volumes=not self._slots)  # A stuck volume gets one try.
        self._slots = {n: Slot(self._site, n, self._plan if n < wanted else None) for n in {*range(wanted), *left}}
        if not self._slots and self._inputs.written_storage:
            delete_secret(self._aws, self._stack, self._sweep.header.id)
        return {f"instance {number}": partial(self._supervise, slot) for number, slot in self._slots.items()}

    def _supervise(self, slot: Slot) -> None:
        timing = self._aws.timing
        try:
            while not slot.step():
                if timing.wait(self._stopping, timing.poll):
                    return _stop(slot, timing)
        except Exception as error:
            if is_logged_out(error):
                warn("The instances carry on until their work or their share of the budget runs out.")
            raise
        return None

    def stop(self) -> None:
        self._stopping.set()

    def is_out_of_budget(self) -> bool:
        return self._is_broke

    def spending(self) -> dict[str, Any] | None:
        return {"on": self._on, **budget.spending(self._site.ledger.launches(), self._aws.timing.now())}


def _stop(slot: Slot, timing: Timing) -> None:
    """Terminate its instance, and give the worker a moment to save its place."""
    deadline, is_stopped = timing.now() + STOP_SECONDS, False
    while timing.now() < deadline:
        with suppress(Exception):
            launch = slot.stop()
            is_stopped = not launch or bool(launch.stopped)
            if not launch or (is_stopped and (launch.exit or not launch.booted)):
                return
        timing.sleep(0.2)
    if not is_stopped:
        warn("An instance may still be running. `spotsweep cancel` ends it; so does its deadline.")


def release_all(site: Site) -> None:
    """See every launch of a cancelled sweep out, unless a new run resumes it meanwhile."""
    slots = [Slot(site, number, None) for number in site.ledger.slots_in_use()]
    while (slots := [slot for slot in slots if not slot.step()]) and site.ledger.is_cancelled():
        site.aws.timing.sleep(site.aws.timing.poll)
