"""A sweep's EC2 instances during one run: what they need first, and a supervisor for each."""

import math
import threading
from contextlib import suppress
from functools import cached_property, partial
from typing import TYPE_CHECKING

from spotsweep.hashing import digest
from spotsweep.spec.config import Cloud
from spotsweep.state import keys
from spotsweep.state.claims import Claims
from spotsweep.state.sweep import Sweep
from spotsweep_aws import registry
from spotsweep_aws.account import Aws, Timing
from spotsweep_aws.ec2.budget import Budget
from spotsweep_aws.ec2.context import LaunchContext
from spotsweep_aws.ec2.launch_request import LaunchPlan
from spotsweep_aws.ec2.ledger import Ledger
from spotsweep_aws.ec2.offers import instance_types, machine_image
from spotsweep_aws.ec2.reaper import reap
from spotsweep_aws.ec2.supervisor import InstanceSupervisor
from spotsweep_aws.errors import is_logged_out, is_transient
from spotsweep_aws.s3 import S3Store, prepared_data
from spotsweep_aws.secrets import delete_secret, put_secret
from spotsweep_aws.stack import Stack
from spotsweep_flows.access.accounts import Account
from spotsweep_flows.backends.base import Steps
from spotsweep_flows.ui.console import say, warn
from spotsweep_worker import image
from spotsweep_worker.boot import user_data

if TYPE_CHECKING:
    from spotsweep_flows.inputs import Inputs

SPARE_GIB = 30  # Room on the volume, beyond the data, for checkpoints and pretrained weights.
STOP_SECONDS = 2.5  # Time for a worker to save a checkpoint when its instance is terminated.


class SweepWork:
    """Tells the instance supervisors what they need to know about a sweep's work."""

    def __init__(self, sweep: Sweep) -> None:
        self._sweep = sweep
        self._claims = Claims(sweep.store)

    def has_unclaimed_tasks(self) -> bool:
        return bool(self._claims.unclaimed(self._sweep.pending()))

    def progress(self) -> str:
        """Return a digest that changes whenever a worker saves progress."""
        store = self._sweep.store
        trials = sorted((trial.number, trial.state, trial.epochs) for trial in self._sweep.trials().values())
        trained = [(number, state, epochs) for number, state, epochs in trials if epochs or state != "running"]
        return digest(trained, list(store.list(keys.CHECKPOINTS)), list(store.list(keys.FINALS)))

    def is_cancelled(self) -> bool:
        return self._sweep.is_cancelled()

    def machine_ended(self, machine: str) -> None:
        self._claims.declare_machine_ended(machine)


def launch_context(sweep: Sweep, aws: Aws, stack: Stack) -> LaunchContext:
    return LaunchContext(aws, stack, sweep.store.url, Ledger(sweep.store), SweepWork(sweep), say)


def worker_image(account: Account, aws: Aws, stack: Stack, cloud: Cloud, architecture: str) -> str:
    """Return the address of the worker's image, after building and pushing it if the repository lacks it."""
    if cloud.image:
        return registry.given_image(aws, stack, cloud.image)
    publish = partial(account.publish_image, aws, architecture)
    return registry.ensure_image(aws, stack, image.content_tag(architecture), publish)


class Ec2Fleet:
    """Keeps up to `cloud.instances` instances at work, each under its own supervisor."""

    def __init__(self, account: Account, aws: Aws, stack: Stack, inputs: "Inputs", sweep: Sweep) -> None:
        self._account = account
        self._aws = aws
        self._stack = stack
        self._inputs = inputs
        self._sweep = sweep
        self._cloud = inputs.config.cloud
        self._context = launch_context(sweep, aws, stack)
        self._stopping = threading.Event()
        self._supervisors: dict[int, InstanceSupervisor] = {}
        self._active_slots: set[int] = set()
        self._is_out_of_budget = False

    def preparations(self) -> Steps:
        tasks: Steps = {"reap": self._reap}
        if self._sweep.pending():
            tasks |= {"push the image": self._push_image, "upload the data": self._upload_data}
        return tasks

    def _reap(self) -> None:
        for removed in reap(self._aws, self._stack):
            say(f"Removed {removed}, which was past its deadline.")

    def _push_image(self) -> None:
        _ = self._plan  # Making the launch plan pushes the image.

    @cached_property
    def _plan(self) -> LaunchPlan:
        cloud = self._cloud
        types = instance_types(self._aws, cloud.instance_types)
        image_name = worker_image(self._account, self._aws, self._stack, cloud, types[0].architecture)
        data_bytes = sum(file.stat().st_size for file in self._inputs.data.dataset.folder.iterdir())
        return LaunchPlan(
            budget=Budget(cloud.max_cost_usd, cloud.max_hours, self._useful_instances()),
            types=types,
            ami=machine_image(self._aws, types[0].architecture),
            image=image_name,
            volume_gib=SPARE_GIB + math.ceil(1.1 * data_bytes / 2**30),
            tags=cloud.tags,
            user_data=partial(user_data, self._sweep.store.url, image_name, self._aws.region),
        )

    def _useful_instances(self) -> int:
        return min(self._cloud.instances, self._sweep.most_tasks_at_once())

    def _upload_data(self) -> None:
        dataset = self._inputs.data.dataset
        address = prepared_data(self._stack.outputs["Bucket"], dataset.summary.hash)
        S3Store(address, self._aws).upload(dataset.folder)
        if url := self._inputs.storage_url:
            put_secret(self._aws, self._stack, self._sweep.metadata.id, url)

    def supervisors(self) -> Steps:
        """Return a supervisor for each instance that there is work for, and for any that an earlier run has left."""
        self._is_out_of_budget |= any(supervisor.out_of_budget for supervisor in self._supervisors.values())
        wanted = 0 if self._is_out_of_budget or self._sweep.is_cancelled() else self._useful_instances()
        is_first_round = not self._supervisors
        left_over = self._context.ledger.slots_in_use(volumes=is_first_round)  # A stuck volume gets only one try.
        self._supervisors = {
            slot: InstanceSupervisor(self._context, slot, self._plan if slot < wanted else None)
            for slot in {*range(wanted), *left_over}
        }
        self._active_slots = set(self._supervisors)
        if not self._supervisors and self._inputs.written_storage:
            delete_secret(self._aws, self._stack, self._sweep.metadata.id)
        return {
            f"instance {slot}": partial(self._supervise, slot, supervisor)
            for slot, supervisor in self._supervisors.items()
        }

    def _supervise(self, slot: int, supervisor: InstanceSupervisor) -> None:
        timing = self._aws.timing
        try:
            while self._waits_for_probes(slot) or not supervisor.step():
                if timing.wait(self._stopping, timing.poll):
                    _stop(supervisor, timing)
                    return
        except Exception as error:
            if is_logged_out(error):
                warn("The instances carry on until their work or their share of the budget runs out.")
            raise
        finally:
            self._active_slots.discard(slot)

    def _waits_for_probes(self, slot: int) -> bool:
        """Probes run one at a time, so the first instance does them before any other is launched."""
        try:
            return slot > 0 and 0 in self._active_slots and self._sweep.is_probing()
        except Exception as error:
            if is_transient(error):  # The first instance's supervisor decides how long an outage may last.
                return True
            raise

    def stop(self) -> None:
        self._stopping.set()

    def is_out_of_budget(self) -> bool:
        return self._is_out_of_budget


def _stop(supervisor: InstanceSupervisor, timing: Timing) -> None:
    """Terminate the supervisor's instance, and give the worker a moment to save a checkpoint."""
    deadline = timing.now() + STOP_SECONDS
    is_stopped = False
    while timing.now() < deadline:
        with suppress(Exception):
            launch = supervisor.stop()
            if not launch:
                return
            is_stopped = bool(launch.stopped)
            if is_stopped and (launch.exit or not launch.booted):
                return
        timing.sleep(0.2)
    if not is_stopped:
        warn("An instance may still be running. `spotsweep cancel` ends it; so does its deadline.")


def release_all(context: LaunchContext) -> None:
    """Wait until a cancelled sweep's instances and volumes are gone, unless a new run resumes it meanwhile."""
    supervisors = [InstanceSupervisor(context, slot, None) for slot in context.ledger.slots_in_use()]
    while True:
        supervisors = [supervisor for supervisor in supervisors if not supervisor.step()]
        if not supervisors or not context.work.is_cancelled():
            return
        context.aws.timing.sleep(context.aws.timing.poll)
