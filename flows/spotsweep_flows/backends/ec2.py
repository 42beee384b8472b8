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
from spotsweep_aws import registry
from spotsweep_aws.account import Aws
from spotsweep_aws.ec2 import budget, offers
from spotsweep_aws.ec2.ledger import Ledger
from spotsweep_aws.ec2.quotas import check_quota
from spotsweep_aws.s3 import S3Store
from spotsweep_aws.stack import Stack, find_stack
from spotsweep_flows.access.accounts import Account
from spotsweep_flows.access.sweeps import key_name
from spotsweep_flows.backends.base import Backend, Connection
from spotsweep_flows.backends.ec2_fleet import Ec2Fleet, launch_context, release_all
from spotsweep_flows.ui.console import say
from spotsweep_worker import image

if TYPE_CHECKING:
    from spotsweep_flows.inputs import Inputs


class Ec2Backend(Backend):
    """Runs a sweep's workers on EC2 instances, and stores the sweep in the stack's bucket."""

    resume_family = None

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
            start_fleet = partial(Ec2Fleet, self.account, aws, stack, inputs)
            yield Connection(store=store, start_fleet=start_fleet, region=aws.session.region_name)

    def has_gpu(self) -> bool:
        return self.account.rents_gpus or super().has_gpu()

    def check(self, config: Config) -> list[str]:
        cloud = config.cloud
        with self.account.connect(cloud.region, cloud.stack) as aws:
            caller = aws.client("sts").get_caller_identity()["Arn"]
            lines = [f"Logged in as {caller}, in {aws.region}."]
            stack = find_stack(aws, cloud.stack)
            stack.check_revision()
            types = offers.instance_types(aws, cloud.instance_types)
            if missing := set(cloud.instance_types) - {instance_type.name for instance_type in types}:
                lines.append(f"{aws.region} has no {', '.join(sorted(missing))}.")
            architecture = types[0].architecture
            offers.machine_image(aws, architecture)  # This raises if the region has no AMI for it.
            lines += check_quota(aws, types)
            if image_note := self._check_image(aws, stack, cloud, architecture):
                lines.append(image_note)
            cheapest = offers.ranked_offers(aws, stack, types)[0]
            return lines + _describe_cost(aws, cloud, cheapest)

    def _check_image(self, aws: Aws, stack: Stack, cloud: Cloud, architecture: str) -> str | None:
        """Raise if a run could not get the worker's image. Return a note for the user if it must be built first."""
        if cloud.image:
            registry.given_image(aws, stack, cloud.image)
        elif not registry.find_image(aws, stack, image.content_tag(architecture)):
            return self.account.check_can_publish_image()
        return None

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
            release_all(launch_context(sweep, aws, stack))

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


def _describe_cost(aws: Aws, cloud: Cloud, cheapest: offers.Offer) -> list[str]:
    lines = []
    affordable = budget.useful_instances(cloud.max_cost_usd, cheapest.ceiling + budget.ADDRESS_PRICE, aws.timing)
    instances = min(cloud.instances, max(1, affordable))
    if instances < cloud.instances:
        lines.append(f"cloud.max_cost_usd pays for about {instances} of the {cloud.instances} instances at once.")
    hourly_price = cheapest.price + budget.ADDRESS_PRICE
    hours = min(cloud.max_hours, cloud.max_cost_usd / instances / hourly_price)
    return [
        *lines,
        f"The cheapest offer is {cheapest}.",
        f"At worst the instances cost ${cloud.max_cost_usd:.2f}. At that price the limits allow {hours:.1f} hours.",
    ]
