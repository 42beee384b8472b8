"""Running a sweep on EC2 instances, in the user's account or in the rehearsal's."""

import re
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

from spotsweep.errors import BadInput
from spotsweep.spec.config import Cloud, Config
from spotsweep.state.result import Spending
from spotsweep.state.sweep import Sweep
from spotsweep.store import FolderStore, Store
from spotsweep_aws.ec2 import budget, offers
from spotsweep_aws.ec2.ledger import Ledger
from spotsweep_aws.ec2.quotas import check_quota
from spotsweep_aws.ec2.runs import RunRecords
from spotsweep_aws.s3 import S3Store
from spotsweep_aws.stack import Stack, find_stack
from spotsweep_flows.access.accounts import Account
from spotsweep_flows.access.sweeps import key_name
from spotsweep_flows.backends.base import Backend, Connection
from spotsweep_flows.backends.ec2_estimate import Estimate, forecast
from spotsweep_flows.backends.ec2_fleet import Ec2Fleet, release_all
from spotsweep_flows.backends.ec2_function import WITHOUT_FUNCTION, describe_supervision, is_function_alive
from spotsweep_flows.backends.ec2_image import WorkerImage
from spotsweep_flows.ui.console import say
from spotsweep_worker.work import launch_context

if TYPE_CHECKING:
    from spotsweep_flows.inputs import Inputs


class Ec2Backend(Backend):
    """Runs a sweep's workers on EC2 instances, and stores the sweep in the stack's bucket."""

    resume_family = None
    can_detach = True

    def __init__(self, account: Account) -> None:
        super().__init__(account)
        self.name = account.name

    @property
    def poll_seconds(self) -> float:
        return self.account.poll_seconds

    @contextmanager
    def connect(self, inputs: "Inputs", folder: FolderStore, address: str | None, lock: int) -> Iterator[Connection]:
        cloud = inputs.config.cloud
        with self.account.connect_to_stack(cloud.region, cloud.stack) as (aws, stack):
            stack.check_revision()
            if inputs.written_storage and stack.parameters["Network"] == "private":
                raise BadInput("search.storage: workers in a private network cannot reach it. Deploy with --subnets.")
            self.account.encrypt_mlflow_uploads(stack)
            url = _checked_address(address, stack) if address else _new_address(inputs.config.name, stack)
            store = S3Store(url, aws)
            if self.account.notice:
                say(self.account.notice)
            yield Connection(
                store=store,
                start_fleet=partial(Ec2Fleet, self.account, aws, stack, inputs),
                region=aws.session.region_name,
                cannot_detach=None if stack.is_current else f"it takes a Lambda function. {stack.upgrade_advice}",
            )

    def has_gpu(self) -> bool:
        return self.account.rents_gpus or super().has_gpu()

    def check(self, inputs: "Inputs") -> list[str]:
        cloud = inputs.config.cloud
        with self.account.connect(cloud.region, cloud.stack) as aws:
            caller = aws.client("sts").get_caller_identity()["Arn"]
            lines = [f"Logged in as {caller}, in {aws.region}."]
            stack = find_stack(aws, cloud.stack)
            stack.check_revision()
            if not stack.is_current:
                lines.append(f"{WITHOUT_FUNCTION} {stack.upgrade_advice}")
            estimate = Estimate(aws, inputs)
            shortlist = estimate.shortlist
            if missing := set(cloud.instance_types) - set(shortlist.names):
                lines.append(f"This account cannot launch {', '.join(sorted(missing))} in {aws.region}.")
            architecture = shortlist.types[0].architecture
            offers.machine_image(aws, architecture)  # This raises if the region has no AMI for it.
            lines += check_quota(aws, shortlist)
            lines += WorkerImage(self.account, aws, stack, cloud, architecture).check()
            return lines + _describe_cost(cloud, estimate, offers.ranked_offers(aws, stack, shortlist)[0])

    def is_supervised(self, store: Store) -> bool:
        return is_function_alive(store, self.account.timing, self.account.running_since())

    def outlook(self, sweep: Sweep, *, is_controlled_here: bool) -> list[str]:
        store = sweep.store
        timing = self.account.timing
        since = self.account.running_since()
        lines = [describe_supervision(store, timing, since, is_controlled_here=is_controlled_here)]
        if refined := forecast(sweep, Ledger(store).launches(), timing):
            return lines + refined
        records = RunRecords.latest(store)
        return lines + records.run.estimate.splitlines() if records else lines

    def max_cost_usd(self, config: Config) -> float:
        return config.cloud.max_cost_usd

    def spending(self, store: Store) -> Spending:
        launches = Ledger(store).launches()
        now = time.time()
        since = self.account.running_since()
        running = sum(launch.is_running(now) and launch.order.at >= since for launch in launches)
        totals = budget.spending(launches, now)
        return Spending.model_validate(totals | {"on": self.name, "running": running})

    def release(self, sweep: Sweep, region: str | None) -> None:
        cloud = sweep.spec.config.cloud
        with self.account.connect_to_stack(region, cloud.stack) as (aws, stack):
            release_all(launch_context(sweep, aws, stack, say))

    def remote_sweeps(self, stack: str, region: str | None) -> Iterator[Store]:
        with self.account.connect_to_stack(region, stack) as (aws, found):
            for url in S3Store(f"{found.url}/sweeps", aws).folders():
                yield S3Store(url, aws)

    @contextmanager
    def shared_root(self, config: Config) -> Iterator[Callable[[str], Store]]:
        with self.account.connect_to_stack(config.cloud.region, config.cloud.stack) as (aws, stack):
            yield lambda path: S3Store(f"{stack.url}/{path}", aws)


def _checked_address(address: str, stack: Stack) -> str:
    """Return the address if it is under the bucket's `sweeps/`, since instances may write only there."""
    sweeps = f"{stack.url}/sweeps"
    if not re.fullmatch(rf"{re.escape(sweeps)}/[\w.-]{{1,120}}", address, re.ASCII):
        raise BadInput(f"--out: the stack {stack.name} runs sweeps in {sweeps}/NAME, not in {address}.")
    return address


def _new_address(name: str, stack: Stack) -> str:
    return f"{stack.url}/sweeps/{key_name(name)}-{time.strftime('%Y%m%d')}-{uuid.uuid4().hex[:6]}"


def _describe_cost(cloud: Cloud, estimate: Estimate, best: offers.Offer) -> list[str]:
    lines = []
    instances = estimate.instances_at_once(best)
    if instances < cloud.instances:
        lines.append(f"cloud.max_cost_usd pays for about {instances} of the {cloud.instances} instances at once.")
    hourly_price = best.price + budget.ADDRESS_PRICE
    hours = min(cloud.max_hours, cloud.max_cost_usd / instances / hourly_price)
    return [
        *lines,
        f"The cheapest offer for this work is {best}.",
        *estimate.describe(best, launches=[]),
        f"At worst the instances cost ${cloud.max_cost_usd:.2f}. At that price the limits allow {hours:.1f} hours.",
    ]
