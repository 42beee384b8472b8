"""What a run needs before its first launch: an account that can launch, the image, the data and a plan."""

import math
from functools import cached_property
from typing import TYPE_CHECKING

from spotsweep.state.sweep import Sweep
from spotsweep_aws.ec2.budget import Budget
from spotsweep_aws.ec2.context import LaunchContext
from spotsweep_aws.ec2.launch_request import LaunchPlan
from spotsweep_aws.ec2.offers import machine_image, ranked_offers
from spotsweep_aws.ec2.quotas import check_quota
from spotsweep_aws.s3 import S3Store, cache_address
from spotsweep_flows.access.accounts import Account
from spotsweep_flows.backends.base import Steps
from spotsweep_flows.backends.ec2_estimate import Estimate
from spotsweep_flows.backends.ec2_image import WorkerImage
from spotsweep_flows.ui.console import say

if TYPE_CHECKING:
    from spotsweep_flows.inputs import Inputs

SPARE_GIB = 30  # Room on the volume, beyond the data, for checkpoints and pretrained weights.


class Setup:
    """Takes the steps that lead to a run's launch plan."""

    def __init__(self, account: Account, context: LaunchContext, inputs: "Inputs", sweep: Sweep) -> None:
        self._account = account
        self._context = context
        self._aws = context.aws
        self._stack = context.stack
        self._inputs = inputs
        self._sweep = sweep
        self._cloud = inputs.config.cloud
        self.expectation = ""  # What the user has been told about the time and the cost.

    def steps(self) -> Steps:
        return {
            "check the account": self._check_account,
            "push the image": self._push_image,
            "upload the data": self._upload_data,
        }

    def useful_instances(self) -> int:
        return min(self._cloud.instances, self._sweep.most_tasks_at_once())

    @cached_property
    def _estimate(self) -> Estimate:
        sweep = self._sweep
        share_left = len(sweep.unfinished(sweep.trials())) / len(sweep.spec.plan)
        # Counting takes seconds, and says nothing about the speed of a rehearsal.
        return Estimate(self._aws, self._inputs, share_left=share_left, cached_only=not self._account.rents_gpus)

    def _check_account(self) -> None:
        """Raise if the account can launch nothing, before the image and the data take their time."""
        shortlist = self._estimate.shortlist
        check_quota(self._aws, shortlist)
        if self._account.rents_gpus:
            best = ranked_offers(self._aws, self._stack, shortlist)[0]
            self.expectation = "\n".join(self._estimate.describe(best, self._context.ledger.launches()))
            say(self.expectation)

    def _push_image(self) -> None:
        _ = self.plan  # Making the launch plan pushes the image.

    @cached_property
    def plan(self) -> LaunchPlan:
        cloud = self._cloud
        shortlist = self._estimate.shortlist
        architecture = shortlist.types[0].architecture
        ami = machine_image(self._aws, architecture)
        image = WorkerImage(self._account, self._aws, self._stack, cloud, architecture).address()
        data_bytes = sum(file.stat().st_size for file in self._inputs.data.dataset.folder.iterdir())
        first_launch = len(self._context.ledger.launches())
        return LaunchPlan(
            budget=Budget(cloud.max_cost_usd, cloud.max_hours, self.useful_instances()),
            shortlist=shortlist,
            ami=ami,
            image=image,
            volume_gib=SPARE_GIB + math.ceil(1.1 * data_bytes / 2**30),
            tags=cloud.tags | self._account.instance_tags(first_launch),
            first_launch=first_launch,
        )

    def _upload_data(self) -> None:
        dataset = self._inputs.data.dataset
        address = cache_address(self._stack.outputs["Bucket"], dataset.summary.hash)
        S3Store(address, self._aws).upload(dataset.folder)
