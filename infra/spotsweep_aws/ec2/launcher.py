"""Getting an instance: trying the offers, best first, until EC2 accepts a request."""

from botocore.exceptions import ClientError

from spotsweep_aws.account import tagged
from spotsweep_aws.ec2.context import LaunchContext
from spotsweep_aws.ec2.launch_request import LaunchPlan, build_request
from spotsweep_aws.ec2.ledger import End, Launch
from spotsweep_aws.ec2.offers import Offer, ranked_offers
from spotsweep_aws.ec2.quotas import quota_advice
from spotsweep_aws.errors import CloudError, code_of, is_logged_out, is_new_role, is_transient

NO_CAPACITY = {
    "InsufficientInstanceCapacity",
    "InsufficientCapacity",
    "UnfulfillableCapacity",
    "Unsupported",
    "InsufficientFreeAddressesInSubnet",
    "SpotMaxPriceTooLow",
}
NO_QUOTA = {"MaxSpotInstanceCountExceeded", "VcpuLimitExceeded", "InstanceLimitExceeded"}
PASSES = 10  # Through all the offers, over the time that we wait for capacity.


class Launcher:
    """Launches one slot's instances. It gives up when the budget is spent or EC2 has had no capacity for too long."""

    def __init__(self, context: LaunchContext, slot: int, plan: LaunchPlan | None) -> None:
        self._context = context
        self._ledger = context.ledger
        self._timing = context.aws.timing
        self._slot = slot
        self.plan = plan  # None once it has given up.
        self.out_of_budget = False
        self.next_attempt_at = 0.0  # The earliest time at which to try the offers again.
        self._offers: list[Offer] = []  # Those that are left to try in this pass.
        self._refusals: list[str] = []  # EC2's error codes in this pass.
        self._refused_since: float | None = None

    def try_offers(self, plan: LaunchPlan, launches: list[Launch], volume_zone: str | None) -> None:
        """Record and send a request for each offer in turn, until EC2 accepts one."""
        context = self._context
        self._offers = self._offers or ranked_offers(context.aws, context.stack, plan.types, volume_zone)
        progress = context.work.progress()
        while self._offers:
            if context.work.is_cancelled():
                return
            offer = self._offers[0]
            request = build_request(plan, context.stack, context.folder, self._slot, offer, launches, self._timing)
            if request is None:
                self._offers.pop(0)
                continue
            number = len(launches)
            if not self._ledger.record(number, "order", request.model_copy(update={"progress": progress})):
                return  # Another supervisor has reserved money since we read the ledger.
            self.send(Launch(number=number, order=request))
            launches = self._ledger.launches()
            if any(not launch.end and launch.order.slot == self._slot for launch in launches):
                return
        self._end_pass(plan, launches)

    def send(self, launch: Launch, *, may_retry: bool = True) -> None:
        """Send a launch's request, or send it again: its token makes EC2 answer with the same instance."""
        request = launch.order
        if self._timing.now() > min(request.deadline, request.at + self._timing.boot):
            self._write_off(launch)
            return
        try:
            # botocore would retry a lack of capacity, which is an HTTP 500.
            reply = self._context.aws.client("ec2", retry=False).run_instances(**request.request)
        except ClientError as error:
            is_temporary = is_transient(error) or (may_retry and is_new_role(error))
            if code_of(error) not in NO_CAPACITY and (is_temporary or is_logged_out(error)):
                raise
            self._record_refusal(launch, error)
            return
        self._offers = []
        self._refusals = []
        self._refused_since = None
        self._ledger.record(launch.number, "answered", self._timing.now())
        instance = reply["Instances"][0]["InstanceId"]
        if self._ledger.record(launch.number, "instance", instance):
            self._context.say(f"Launched {instance}: {request.offer}.")

    def stop_for_budget(self) -> None:
        self.out_of_budget = True
        self.plan = None

    def _record_refusal(self, launch: Launch, error: ClientError) -> None:
        """End the launch, and drop the offers that EC2 would refuse for the same reason."""
        code = code_of(error)
        offer = launch.order.offer
        self._ledger.record(launch.number, "end", End(at=launch.order.at, reason="refused", message=code))
        if code not in NO_CAPACITY | NO_QUOTA:
            raise CloudError(f"EC2 refused to launch {offer.type}: {error}") from None
        self._refusals.append(code)
        self._offers = [other for other in self._offers if not _fails_alike(other, offer, code)]

    def _end_pass(self, plan: LaunchPlan, launches: list[Launch]) -> None:
        """Decide whether to try again, now that every offer was either refused or too expensive."""
        refusals = set(self._refusals)
        self._refusals = []
        now = self._timing.now()
        self.next_attempt_at = now + self._timing.capacity / PASSES
        if refusals:
            self._wait_for_capacity(plan, launches, refusals, now)
        # An instance that ends early, or ran at a spot price, gives back some of the money that it reserved.
        elif all(launch.end or now > launch.order.stopped_by for launch in launches):
            self.stop_for_budget()

    def _wait_for_capacity(self, plan: LaunchPlan, launches: list[Launch], refusals: set[str], now: float) -> None:
        # Instances that run, or have only just ended, count against the quota.
        ends = [launch.end for launch in launches if launch.instance]
        is_using_quota = any(not end or now < end.at + self._timing.propagation for end in ends)
        names = [instance_type.name for instance_type in plan.types]
        if refusals <= NO_QUOTA and not is_using_quota:
            raise CloudError(f"The account's vCPU quota admits no {' or '.join(names)}. {quota_advice(names)}")
        if self._refused_since is None:
            self._refused_since = now
            self._context.say(f"EC2 has no room ({', '.join(sorted(refusals))}); trying again.")
        if now > self._refused_since + self._timing.capacity:
            self.plan = None
            if all(launch.end for launch in launches):
                raise CloudError(f"EC2 has had no {' or '.join(names)} to give. Add other types, or run again later.")

    def _write_off(self, launch: Launch) -> None:
        """Settle a request that is too old to send. If it was sent, its instance got no volume and has powered off."""
        request = launch.order
        tags = {key: request.tags[key] for key in ("spotsweep:folder", "spotsweep:launch")}
        if found := self._context.aws.instances(Filters=tagged(tags)):
            self._ledger.record(launch.number, "instance", found[0]["InstanceId"])
        else:
            at = min(request.stopped_by, request.at + self._timing.boot)
            self._ledger.record(launch.number, "end", End(at=at, reason="lost", price=request.offer.ceiling))


def _fails_alike(other: Offer, refused: Offer, code: str) -> bool:
    """A quota is the same in every zone, though a smaller type may still fit under it."""
    same_kind = (other.market, other.type) == (refused.market, refused.type)
    return same_kind and (code in NO_QUOTA or other.subnet == refused.subnet)
