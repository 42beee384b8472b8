"""Getting an instance: trying the offers, best first, until EC2 accepts a request."""

from botocore.exceptions import ClientError

from spotsweep_aws.account import tagged
from spotsweep_aws.ec2.context import LaunchContext
from spotsweep_aws.ec2.launch_request import LaunchPlan, build_request
from spotsweep_aws.ec2.ledger import End, Launch
from spotsweep_aws.ec2.offers import Offer, ranked_offers
from spotsweep_aws.ec2.quotas import free_plan_advice, quota_advice
from spotsweep_aws.ec2.refusals import NO_CAPACITY, NO_QUOTA, Refusals
from spotsweep_aws.errors import BadSetup, CloudError, code_of, is_logged_out, is_new_role, is_transient


class Launcher:
    """Launches one slot's instances. It gives up when the budget is spent or EC2 has had no capacity for too long.

    What it decides follows from the ledger, so a new launcher decides the same.
    """

    def __init__(self, context: LaunchContext, slot: int, plan: LaunchPlan | None) -> None:
        self._context = context
        self._ledger = context.ledger
        self._timing = context.aws.timing
        self._slot = slot
        self.plan = plan  # None once it has given up.
        self.out_of_budget = False
        self.next_attempt_at = 0.0  # Until then, trying the offers again would only find that it is too early.
        self._offers: list[Offer] = []  # Those of this pass, which an error may interrupt.

    def try_offers(self, plan: LaunchPlan, launches: list[Launch], volume_zone: str | None, progress: str) -> None:
        """Record and send a request for each offer in turn, until EC2 accepts one."""
        context = self._context
        refusals = Refusals(launches, self._slot, plan.first_launch, self._timing)
        if refusals.has_waited_enough and not refusals.codes:
            self._stop_waiting(plan, launches)
            return
        self._offers = self._offers or ranked_offers(context.aws, context.stack, plan.shortlist, volume_zone)
        for offer in self._offers:
            request = None if refusals.rules_out(offer) else build_request(context, plan, self._slot, offer, launches)
            if request is None:
                continue
            if context.work.is_cancelled():
                return
            number = len(launches)
            if not self._ledger.record(number, "order", request.model_copy(update={"progress": progress})):
                return  # Another supervisor has reserved money since we read the ledger.
            self.send(Launch(number=number, order=request))
            launches = self._ledger.launches()
            if any(not launch.end and launch.order.slot == self._slot for launch in launches):
                return
            refusals = Refusals(launches, self._slot, plan.first_launch, self._timing)
        self._end_pass(plan, launches, refusals)
        if refusals.codes and refusals.is_first_pass:
            context.say(f"EC2 has no room ({', '.join(sorted(refusals.codes))}); trying again.")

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
        self._ledger.record(launch.number, "answered", self._timing.now())
        instance = reply["Instances"][0]["InstanceId"]
        if self._ledger.record(launch.number, "instance", instance):
            self._context.say(f"Launched {instance}: {request.offer}.")

    def stop_for_budget(self) -> None:
        self.out_of_budget = True
        self.plan = None

    def _record_refusal(self, launch: Launch, error: ClientError) -> None:
        """End the launch, and raise unless another offer or another time may do better."""
        code = code_of(error)
        instance_type = launch.order.offer.type
        self._ledger.record(launch.number, "end", End(at=launch.order.at, reason="refused", message=code))
        if "not eligible for Free Tier" in str(error):
            raise BadSetup(free_plan_advice([instance_type])) from None
        if code not in NO_CAPACITY | NO_QUOTA:
            raise CloudError(f"EC2 refused to launch {instance_type}: {error}") from None

    def _end_pass(self, plan: LaunchPlan, launches: list[Launch], refusals: Refusals) -> None:
        """Decide whether to try again, now that every offer was either refused or too expensive."""
        now = self._timing.now()
        self._offers = []
        self.next_attempt_at = now + refusals.pause
        if not refusals.codes:
            # An instance that ends early, or ran at a spot price, gives back some of the money that it reserved.
            if all(launch.end or now > launch.order.stopped_by for launch in launches):
                self.stop_for_budget()
        elif refusals.codes <= NO_QUOTA and not refusals.is_quota_in_use():
            names = " or ".join(plan.shortlist.names)
            raise CloudError(f"The account's vCPU quota admits no {names}. {quota_advice(plan.shortlist)}")
        elif refusals.has_waited_enough:
            self._stop_waiting(plan, launches)

    def _stop_waiting(self, plan: LaunchPlan, launches: list[Launch]) -> None:
        self.plan = None
        if all(launch.end for launch in launches):
            names = " or ".join(plan.shortlist.names)
            raise CloudError(f"EC2 has had no {names} to give. Add other types, or run again later.")

    def _write_off(self, launch: Launch) -> None:
        """Settle a request that is too old to send. If it was sent, its instance got no volume and has powered off."""
        request = launch.order
        tags = {key: request.tags[key] for key in ("spotsweep:folder", "spotsweep:launch")}
        if found := self._context.aws.instances(Filters=tagged(tags)):
            self._ledger.record(launch.number, "instance", found[0]["InstanceId"])
        else:
            at = min(request.stopped_by, request.at + self._timing.boot)
            self._ledger.record(launch.number, "end", End(at=at, reason="lost", price=request.offer.ceiling))
