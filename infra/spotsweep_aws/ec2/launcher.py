"""Getting an instance: going down the ranked_offers of offers until EC2 takes an order."""

from botocore.exceptions import ClientError

from spotsweep_aws.account import tagged
from spotsweep_aws.ec2.context import LaunchContext
from spotsweep_aws.ec2.launch_request import LaunchPlan, build_request
from spotsweep_aws.ec2.ledger import End, Launch
from spotsweep_aws.ec2.offers import Offer, ranked_offers
from spotsweep_aws.ec2.quotas import quota_advice
from spotsweep_aws.errors import CloudError, code_of, is_logged_out, is_new_role, is_transient

NO_CAPACITY = {
    *("InsufficientInstanceCapacity", "InsufficientCapacity", "UnfulfillableCapacity", "Unsupported"),
    *("InsufficientFreeAddressesInSubnet", "SpotMaxPriceTooLow"),
}
NO_QUOTA = {"MaxSpotInstanceCountExceeded", "VcpuLimitExceeded", "InstanceLimitExceeded"}
PASSES = 10  # Over the time that we wait for capacity.


class Launcher:
    def __init__(self, site: LaunchContext, slot: int, plan: LaunchPlan | None) -> None:
        self._site, self._ledger, self._timing, self._slot = site, site.ledger, site.aws.timing, slot
        self.plan = plan  # None once it has given up.
        self.out_of_budget = False
        self.next_pass = 0.0
        self._offers: list[Offer] = []
        self._refusals: list[str] = []  # In this pass.
        self._refused_since: float | None = None

    def order(self, plan: LaunchPlan, launches: list[Launch], home_zone: str | None) -> None:
        """Reserve and send orders until one is taken."""
        site = self._site
        self._offers = self._offers or ranked_offers(site.aws, site.stack, plan.types, home_zone)
        progress = site.work.progress()
        while self._offers:
            if site.work.is_cancelled():
                return
            order = build_request(plan, site.stack, site.folder, self._slot, self._offers[0], launches, self._timing)
            if order is None:
                self._offers.pop(0)
            elif not self._ledger.record(len(launches), "order", order.model_copy(update={"progress": progress})):
                return  # Another slot has reserved money since we looked.
            else:
                self.send(Launch(number=len(launches), order=order))
                launches = self._ledger.launches()
                if any(not each.end and each.order.slot == self._slot for each in launches):
                    return
        self._end_pass(plan, launches)

    def _end_pass(self, plan: LaunchPlan, launches: list[Launch]) -> None:
        refusals, self._refusals, now = self._refusals, [], self._timing.now()
        self.next_pass = now + self._timing.capacity / PASSES
        if not refusals:
            # An instance that ends early, or ran at a spot price, gives back some of the money that it reserved.
            if all(each.end or now > each.order.stopped_by for each in launches):
                self.stop_for_budget()
            return
        # Instances that run, or have only just ended, count against the quota.
        ours = any(each.instance and (not each.end or now < each.end.at + self._timing.visible) for each in launches)
        names = [each.name for each in plan.types]
        if set(refusals) <= NO_QUOTA and not ours:
            raise CloudError(f"The account's vCPU quota admits no {' or '.join(names)}. {quota_advice(names)}")
        if self._refused_since is None:
            self._refused_since = now
            self._site.say(f"EC2 has no room ({', '.join(sorted(set(refusals)))}); trying again.")
        if now > self._refused_since + self._timing.capacity:
            self.plan = None
            if all(each.end for each in launches):
                raise CloudError(f"EC2 has had no {' or '.join(names)} to give. Add other types, or run again later.")

    def stop_for_budget(self) -> None:
        self.out_of_budget = True
        self.plan = None

    def send(self, launch: Launch, *, may_retry: bool = True) -> None:
        """Send an order, or send it again: its token makes EC2 answer with the same instance."""
        order, offer = launch.order, launch.order.offer
        if self._timing.now() > min(order.deadline, order.at + self._timing.boot):
            self._write_off(launch)
            return
        try:
            # botocore would retry a lack of capacity, which is an HTTP 500.
            reply = self._site.aws.client("ec2", retry=False).run_instances(**order.request)
        except ClientError as error:
            code, will_pass = code_of(error), is_transient(error) or (may_retry and is_new_role(error))
            if code not in NO_CAPACITY and (will_pass or is_logged_out(error)):
                raise
            self._ledger.record(launch.number, "end", End(at=order.at, reason="refused", message=code))
            if code not in NO_CAPACITY | NO_QUOTA:
                raise CloudError(f"EC2 refused to launch {offer.type}: {error}") from None
            self._refusals.append(code)
            self._offers = [other for other in self._offers if not _fails_alike(other, offer, code)]
            return
        self._offers, self._refusals, self._refused_since = [], [], None
        self._ledger.record(launch.number, "answered", self._timing.now())
        if self._ledger.record(launch.number, "instance", instance := reply["Instances"][0]["InstanceId"]):
            self._site.say(f"Launched {instance}: {offer}.")

    def _write_off(self, launch: Launch) -> None:
        """An order too old to send. If it was sent, the instance got no volume, and has powered itself off."""
        order = launch.order
        tags = {key: order.tags[key] for key in ("spotsweep:folder", "spotsweep:launch")}
        if found := self._site.aws.instances(Filters=tagged(tags)):
            self._ledger.record(launch.number, "instance", found[0]["InstanceId"])
        else:
            at = min(order.stopped_by, order.at + self._timing.boot)
            self._ledger.record(launch.number, "end", End(at=at, reason="lost", price=order.offer.ceiling))


def _fails_alike(other: Offer, refused: Offer, code: str) -> bool:
    """A quota is the same in every zone, though a smaller type may still fit under it."""
    same_kind = (other.market, other.type) == (refused.market, refused.type)
    return same_kind and (code in NO_QUOTA or other.subnet == refused.subnet)
