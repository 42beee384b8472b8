"""Keeping one instance at work on a sweep: launch, watch, replace, release.

`step` does what can be done now. It takes its state from the ledger, so it can be cut short at any call, and
a second controller can run it at the same time.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from botocore.exceptions import ClientError

from spotsweep_aws import deadman
from spotsweep_aws.account import Aws
from spotsweep_aws.endings import ending
from spotsweep_aws.errors import CloudError, code_of, ignoring, is_logged_out, is_transient
from spotsweep_aws.ledger import End, Exit, Launch, Ledger, Reason
from spotsweep_aws.offers import Offer, ladder, quota_advice, spot_prices
from spotsweep_aws.orders import Plan, write_order
from spotsweep_aws.stack import Stack
from spotsweep_aws.volumes import Volumes

NO_CAPACITY = {
    *("InsufficientInstanceCapacity", "InsufficientCapacity", "UnfulfillableCapacity", "Unsupported"),
    *("InsufficientFreeAddressesInSubnet", "SpotMaxPriceTooLow"),
}
NO_QUOTA = {"MaxSpotInstanceCountExceeded", "VcpuLimitExceeded", "InstanceLimitExceeded"}
NEW_ROLE = ("Invalid IAM Instance Profile", "must allow AWS EventBridge Scheduler")  # IAM takes a moment to spread.
MAX_CRASHES = 3
LOG_LINES = 20


class Work(Protocol):
    def is_waiting(self) -> bool:
        """Whether there is a task that no machine holds."""

    def machine_ended(self, machine: str) -> None: ...


@dataclass(frozen=True)
class Site:
    """Where a sweep's machines run."""

    aws: Aws
    stack: Stack
    folder: str
    ledger: Ledger
    work: Work
    say: Callable[[str], None]


class Slot:
    def __init__(self, site: Site, number: int, plan: Plan | None) -> None:
        """Without a plan it only sees its open launch out."""
        self._site, self._aws, self._ledger, self._timing = site, site.aws, site.ledger, site.aws.timing
        self._number, self._plan = number, plan
        self._volumes = Volumes(site.aws, site.stack, site.ledger, site.folder, number)
        self.out_of_budget = False
        self._error: Exception | None = None
        self._armed: set[str] = set()
        self._ladder: list[Offer] = []
        self._refusals: list[str] = []  # In this pass down the ladder.
        self._refused_since: float | None = None
        self._failing_since: float | None = None
        self._next_pass = 0.0
        self._crashes = 0

    def step(self) -> bool:
        """True once nothing is left to do or to release. What cannot be cured is raised after releasing."""
        try:
            is_done = self._step()
        except Exception as error:
            self._failing_since = self._failing_since or self._timing.now()
            waited = self._timing.now() - self._failing_since
            if (is_transient(error) and waited < self._timing.outage) or (
                _is_new_role(error) and waited < self._timing.visible
            ):
                return False
            if self._error or is_transient(error) or is_logged_out(error):
                raise self._error or error from None
            self._error = error
            return False
        self._failing_since = None
        if is_done and self._error:
            raise self._error
        return is_done

    def stop(self) -> bool:
        """Terminate the instance, and leave the volume for a resume. True once the worker has saved its place."""
        launch = self._open_launch(self._ledger.launches())
        if launch and not launch.instance:
            self._start(launch)
        elif launch:
            self._terminate(launch, "stopped")
        return launch is None or bool(launch.stopped and (launch.exit or not launch.booted))

    def _open_launch(self, launches: list[Launch]) -> Launch | None:
        return next((each for each in launches if each.order.slot == self._number and not each.end), None)

    def _step(self) -> bool:
        is_ending = bool(self._error or self._ledger.folder.get("cancel"))
        launches = self._ledger.launches()
        ended = [each for each in launches if each.order.slot == self._number and each.end]
        if launch := self._open_launch(launches):
            if launch.instance:
                self._watch(launch, ended, is_ending)
            else:
                self._start(launch)
        elif is_ending or not self._plan or not self._site.work.is_waiting():
            return self._volumes.release(ended)
        elif self._timing.now() >= self._next_pass:
            self._order(self._plan, launches)
        return False

    def _order(self, plan: Plan, launches: list[Launch]) -> None:
        """Go down the ladder until EC2 takes an order."""
        site = self._site
        self._ladder = self._ladder or ladder(self._aws, site.stack, plan.types, self._volumes.zone())
        while self._ladder:
            order = write_order(plan, site.stack, site.folder, self._number, self._ladder[0], launches, self._timing)
            if order is None:
                self._ladder.pop(0)
                continue
            if not self._ledger.record(len(launches), "order", order):
                return  # Another slot has reserved money since we looked.
            if self._start(Launch(number=len(launches), order=order)):
                return
            launches = self._ledger.launches()
        self._end_pass(plan, launches)

    def _end_pass(self, plan: Plan, launches: list[Launch]) -> None:
        refusals, self._refusals, now = self._refusals, [], self._timing.now()
        if not refusals:
            self.out_of_budget, self._plan = True, None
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
            self._plan = None
            if all(each.end for each in launches):
                raise CloudError(
                    f"EC2 has had no {' or '.join(names)} to give. Add cloud.instance_types, or run again later."
                )
        self._next_pass = now + self._timing.capacity / 10

    def _start(self, launch: Launch) -> bool:
        """Send the order, or send it again: its token makes EC2 answer with the same instance. False if refused."""
        order, offer, now = launch.order, launch.order.offer, self._timing.now()
        if now > min(order.deadline, order.at + self._timing.boot):
            return self._write_off(launch)
        try:
            # botocore would retry a lack of capacity, which is an HTTP 500.
            (instance,) = self._aws.client("ec2", retry=False).run_instances(**order.request)["Instances"]
        except ClientError as error:
            code = code_of(error)
            if code not in NO_CAPACITY and (
                is_transient(error) or is_logged_out(error) or (_is_new_role(error) and not self._error)
            ):
                raise
            self._ledger.record(launch.number, "end", End(at=order.at, reason="refused", message=code))
            if code not in NO_CAPACITY | NO_QUOTA:
                raise CloudError(f"EC2 refused to launch {offer.type}: {error}") from None
            self._refusals.append(code)
            self._ladder = [other for other in self._ladder if not _fails_alike(other, offer, code)]
            return False
        self._ladder, self._refusals, self._refused_since = [], [], None
        if self._ledger.record(launch.number, "instance", instance["InstanceId"]):
            self._site.say(f"Launched {instance['InstanceId']}: {offer}.")
        if not self._error:
            self._arm(launch, instance["InstanceId"])
        return True

    def _write_off(self, launch: Launch) -> bool:
        """An order too old to send. If it was sent, the instance got no volume, and has powered itself off."""
        order = launch.order
        token = [
            {"Name": f"tag:spotsweep:{key}", "Values": [order.tags[f"spotsweep:{key}"]]} for key in ("folder", "launch")
        ]
        if found := next(
            self._aws.each("ec2", "describe_instances", "Reservations[].Instances[]", Filters=token), None
        ):
            self._ledger.record(launch.number, "instance", found["InstanceId"])
        else:
            at = min(order.stopped_by, order.at + self._timing.boot)
            self._ledger.record(launch.number, "end", End(at=at, reason="lost", price=order.offer.ceiling))
        return True

    def _arm(self, launch: Launch, instance: str) -> None:
        if instance not in self._armed:
            deadman.arm(self._aws, self._site.stack, instance, launch.order.deadline + self._timing.shutdown)
            self._armed.add(instance)

    def _watch(self, launch: Launch, earlier: list[Launch], is_ending: bool) -> None:
        order, now, instance = launch.order, self._timing.now(), None
        with ignoring("InvalidInstanceID.NotFound"):
            found = self._aws.each(
                "ec2", "describe_instances", "Reservations[].Instances[]", InstanceIds=[launch.instance]
            )
            instance = next(found, None)
        state = (
            instance["State"]["Name"]
            if instance
            else "pending"
            if now < order.at + self._timing.visible
            else "terminated"
        )
        if state == "terminated":
            self._close(launch.number, instance)
        elif state == "shutting-down":
            return
        elif is_ending or launch.stopped:
            self._terminate(launch, "stopped")
        elif now > order.deadline + self._timing.shutdown:
            self._terminate(launch, "deadline")
        elif state in ("stopping", "stopped") or (launch.exit and now > launch.exit.at + self._timing.shutdown):
            self._terminate(launch, "lost")
        elif not launch.booted and now > (launch.attached or order.at) + self._timing.boot:
            self._terminate(launch, "failed" if launch.attached else "lost", "its worker did not start in time.")
        else:
            self._arm(launch, str(launch.instance))
            if state == "running" and not launch.attached and self._volumes.attach(launch, earlier):
                self._ledger.record(launch.number, "attached", now)

    def _terminate(self, launch: Launch, reason: Reason, message: str = "") -> None:
        with ignoring("InvalidInstanceID.NotFound"):  # It is too new to be found, which is far from gone.
            self._aws.client("ec2").terminate_instances(InstanceIds=[launch.instance])
            if not launch.stopped:
                self._ledger.record(
                    launch.number, "stopped", Exit(at=self._timing.now(), reason=reason, message=message)
                )

    def _close(self, number: int, instance: dict[str, Any] | None) -> None:
        launch = self._ledger.launches()[number]  # Its worker may have reported since we last looked.
        end, offer = ending(launch, instance, self._timing), launch.order.offer
        price = offer.price
        if offer.market == "spot":
            price = spot_prices(self._aws, [offer.type], launch.order.at, end.at).get(
                (offer.type, offer.zone), offer.ceiling
            )
        self._site.work.machine_ended(launch.machine)
        deadman.disarm(self._aws, self._site.stack, str(launch.instance))
        self._ledger.record(number, "end", End(**end.model_dump(), price=min(price, offer.ceiling)))
        self._site.say(f"{launch.instance} has ended: {end.reason}.")
        self._crashes += end.reason == "crashed"
        if end.reason == "failed" or self._crashes >= MAX_CRASHES:
            raise CloudError(f"The instance {launch.instance} failed: {end.message}\n{self._log_tail(launch)}".strip())

    def _log_tail(self, launch: Launch) -> str:
        text = (self._ledger.folder.get(f"logs/{launch.machine}.log") or b"").decode(errors="replace")
        if not text:
            with ignoring("InvalidInstanceID.NotFound", "UnauthorizedOperation", "UnsupportedOperation"):
                text = self._aws.client("ec2").get_console_output(InstanceId=launch.instance).get("Output", "")
        return "\n".join(text.splitlines()[-LOG_LINES:])


def _is_new_role(error: Exception) -> bool:
    return any(text in str(error) for text in NEW_ROLE)


def _fails_alike(other: Offer, refused: Offer, code: str) -> bool:
    """A quota is the same in every zone, though a smaller type may still fit under it."""
    if code in NO_QUOTA:
        return (other.market, other.type) == (refused.market, refused.type)
    return (other.market, other.type, other.subnet) == (refused.market, refused.type, refused.subnet)
