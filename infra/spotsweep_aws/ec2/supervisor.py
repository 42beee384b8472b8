"""Keeping one instance at work on a sweep: launch, watch, replace, release.

`step` does what can be done now. It takes its state from the ledger, so it can be cut short at any call, and
a second controller can run it at the same time.
"""

from collections import defaultdict
from typing import Any, NoReturn

from spotsweep_aws.ec2 import deadman
from spotsweep_aws.ec2.context import LaunchContext
from spotsweep_aws.ec2.health import HangDetector, had_time_to_work, infer_end, stalled_launches
from spotsweep_aws.ec2.launch_request import LaunchPlan
from spotsweep_aws.ec2.launcher import Launcher
from spotsweep_aws.ec2.ledger import End, Exit, Launch, Reason
from spotsweep_aws.ec2.offers import spot_prices
from spotsweep_aws.ec2.volumes import Volumes
from spotsweep_aws.errors import CloudError, ignoring, is_logged_out, is_new_role, is_transient

LOG_LINES = 20
MAX_STALLED_LAUNCHES = 3
END_DESCRIPTIONS = {
    "drained": "no work was left",
    "reclaimed": "EC2 took it back",
    "deadline": "its share of the budget ran out",
}
STALL_CAUSES = {
    "drained": "its worker exited with work left.",
    "deadline": "its share of the budget ran out.",
    "lost": "it disappeared, and EC2 gives no cause.",
}


class InstanceSupervisor:
    """Keeps an instance running in one numbered slot for as long as the sweep has work and budget.

    With no launch plan, it waits for its running instance to end and launches no other.
    """

    def __init__(self, context: LaunchContext, slot: int, plan: LaunchPlan | None) -> None:
        self._context = context
        self._aws = context.aws
        self._ledger = context.ledger
        self._timing = context.aws.timing
        self._slot = slot
        self._launcher = Launcher(context, slot, plan)
        self._volumes = Volumes(context, slot)
        self._error: Exception | None = None  # To be raised once the instance and its volume are gone.
        self._failing_since: float | None = None
        self._watched_instances: set[str] = set()
        self._hang_detectors: dict[int, HangDetector] = defaultdict(lambda: HangDetector(context))

    @property
    def out_of_budget(self) -> bool:
        return self._launcher.out_of_budget

    def step(self) -> bool:
        """Do what can be done now, and return True once nothing is left to do or to release.

        An error that retrying cannot cure is raised once the instance and its volume have been released. A second
        error, a long outage or an expired login is raised at once, since nothing could be released.
        """
        try:
            is_done = self._step()
        except Exception as error:
            self._failing_since = self._failing_since or self._timing.now()
            if self._timing.now() < self._failing_since + self._retry_seconds(error):
                return False
            if self._error or is_transient(error) or is_logged_out(error):
                raise self._error or error from None
            self._error = error
            return False
        self._failing_since = None
        if is_done and self._error:
            raise self._error
        return is_done

    def stop(self) -> Launch | None:
        """Terminate the instance, and leave the volume for a resume. Return the open launch as it was before."""
        launch = self._open_launch(self._ledger.launches())
        if launch and not launch.stopped:
            if launch.instance:
                self._terminate(launch, "stopped")
            else:
                self._launcher.send(launch)  # Sending it again is idempotent, and tells us the instance to end.
        return launch

    def _retry_seconds(self, error: Exception) -> float:
        if is_transient(error):
            return self._timing.outage
        return self._timing.propagation if is_new_role(error) else 0

    def _open_launch(self, launches: list[Launch]) -> Launch | None:
        """Return the slot's launch that has not ended, if there is one."""
        return next((launch for launch in launches if launch.order.slot == self._slot and not launch.end), None)

    def _step(self) -> bool:
        launcher = self._launcher
        is_ending = bool(self._error or self._context.work.is_cancelled())
        launches = self._ledger.launches()
        ended = [launch for launch in launches if launch.order.slot == self._slot and launch.end]
        launch = self._open_launch(launches)
        if launch and launch.instance:
            self._watch(launch, ended, is_ending)
            return False
        if launch:
            launcher.send(launch, may_retry=not self._error)
        elif is_ending or not launcher.plan or not self._context.work.has_unclaimed_tasks():
            return self._volumes.release(ended)
        elif self._timing.now() >= launcher.next_attempt_at:
            launcher.try_offers(launcher.plan, launches, self._volumes.zone())
        if not self._error and (launch := self._open_launch(self._ledger.launches())):
            self._arm(launch)
        return False

    def _arm(self, launch: Launch) -> None:
        """Schedule the instance's termination for just after its deadline."""
        if launch.instance and launch.instance not in self._watched_instances:
            deadman.arm(self._aws, self._context.stack, launch.instance, launch.order.deadline + self._timing.shutdown)
            self._watched_instances.add(launch.instance)

    def _watch(self, launch: Launch, earlier: list[Launch], is_ending: bool) -> None:
        timing = self._timing
        now = timing.now()
        instance = self._describe(launch)
        launched_at = launch.answered or launch.order.at
        is_young = now < launched_at + timing.propagation
        state = instance.get("State", {}).get("Name", "unseen" if is_young else "terminated")
        if state == "terminated":
            self._record_end(launch.number, instance)
        elif state in ("unseen", "shutting-down"):
            return
        elif is_ending or launch.stopped:
            self._terminate(launch, "stopped")
        elif now > launch.order.deadline + timing.shutdown:
            self._terminate(launch, "deadline")
        elif state in ("stopping", "stopped") or (launch.exit and now > launch.exit.at + timing.shutdown):
            self._terminate(launch, "lost")
        elif not launch.booted and now > (launch.attached or launched_at) + timing.boot:
            self._terminate(launch, "failed" if launch.attached else "lost", "its worker did not start in time.")
        elif launch.booted and (hang := self._hang_detectors[launch.number].check(launch)):
            self._terminate(launch, "crashed", hang)
        else:
            self._arm(launch)
            if state == "running" and not launch.attached and self._volumes.attach(launch, earlier):
                self._ledger.record(launch.number, "attached", now)

    def _describe(self, launch: Launch) -> dict[str, Any]:
        """Return EC2's description of the instance, which is empty if EC2 does not know it yet, or any more."""
        with ignoring("InvalidInstanceID.NotFound"):
            return next(iter(self._aws.instances(InstanceIds=[launch.instance])), {})
        return {}

    def _terminate(self, launch: Launch, reason: Reason, message: str = "") -> None:
        with ignoring("InvalidInstanceID.NotFound"):  # It is too new to be found, which is far from gone.
            self._aws.client("ec2").terminate_instances(InstanceIds=[launch.instance])
            self._ledger.record(launch.number, "stopped", Exit(at=self._timing.now(), reason=reason, message=message))

    def _record_end(self, number: int, instance: dict[str, Any]) -> None:
        launch = self._ledger.launches()[number]  # Its worker may have reported since we last read the ledger.
        end = infer_end(launch, instance, self._timing)
        offer = launch.order.offer
        prices = spot_prices(self._aws, [offer.type], launch.order.at, end.at) if offer.market == "spot" else {}
        price = min(offer.ceiling, prices.get((offer.type, offer.zone), offer.ceiling))
        self._context.work.machine_ended(launch.machine)
        deadman.disarm(self._aws, self._context.stack, str(launch.instance))
        self._ledger.record(number, "end", End(**end.model_dump(), price=price, noticed=self._timing.now()))
        self._context.say(f"{launch.instance} has ended: {END_DESCRIPTIONS.get(end.reason, end.reason)}.")
        if end.reason == "failed":
            self._fail(launch, f"The instance {launch.instance} failed: {end.message}")
        if launch.instance in self._watched_instances:  # One that ended before this run began is no reason to stop it.
            self._check_progress(launch, end)

    def _check_progress(self, launch: Launch, end: Exit) -> None:
        """Give up if another launch would only end as the last ones did."""
        stalled = [other.number for other in stalled_launches(self._ledger.launches(), self._context.work.progress())]
        if launch.number not in stalled or not self._context.work.has_unclaimed_tasks():
            return
        ran_out = end.reason == "deadline"
        if ran_out and not had_time_to_work(launch, self._timing):
            self._launcher.stop_for_budget()
        elif ran_out or len(stalled) >= MAX_STALLED_LAUNCHES:  # After a deadline, the next launch is shorter still.
            count = f"{len(stalled)} launches have" if len(stalled) > 1 else "A launch has"
            cause = end.message or STALL_CAUSES.get(end.reason, end.reason)
            message = f"{count} made no progress, so no more are made. {launch.instance} was the last: {cause}"
            self._fail(launch, message)

    def _fail(self, launch: Launch, message: str) -> NoReturn:
        raise CloudError(f"{message}\n{self._log_tail(launch)}".strip())

    def _log_tail(self, launch: Launch) -> str:
        """Return the end of the worker's log or, if it wrote none, of the instance's console output."""
        log = self._ledger.folder.get(f"logs/{launch.machine}.log") or b""
        text = log.decode(errors="replace")
        if not text:
            with ignoring("InvalidInstanceID.NotFound", "UnauthorizedOperation", "UnsupportedOperation"):
                text = self._aws.client("ec2").get_console_output(InstanceId=launch.instance).get("Output", "")
        return "\n".join(text.splitlines()[-LOG_LINES:])
