"""Keeping one instance at work on a sweep: launch, watch, replace, release.

A step does what can be done now. It takes its state from the ledger, so it can be cut short at any call, and
a second controller can take one at the same time.
"""

from typing import Any, NoReturn

from spotsweep_aws.ec2 import deadman
from spotsweep_aws.ec2.budget import may_exceed
from spotsweep_aws.ec2.context import LaunchContext
from spotsweep_aws.ec2.health import find_hang, had_time_to_work, infer_end, stalled_launches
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
        self._armed_instances: set[str] = set()

    @property
    def out_of_budget(self) -> bool:
        return self._launcher.out_of_budget

    def step(self) -> bool:
        """Do what can be done now, and return True once nothing is left to do or to release.

        An error that retrying cannot cure is raised once the instance and its volume have been released. A second
        error, a long outage or an expired login is raised at once, since nothing could be released.
        """
        try:
            is_done = self.try_step()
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

    def try_step(self) -> bool:
        """Take a step, and raise any error at once. This suits a controller that remembers nothing between steps."""
        is_ending = bool(self._error or self._context.work.is_cancelled())
        launches = self._ledger.launches()
        ended = [launch for launch in launches if launch.order.slot == self._slot and launch.end]
        self._terminate_strays(ended)
        launch = self._open_launch(launches)
        if launch and launch.instance:
            has_ended = self._watch(launch, ended, is_ending)
            return has_ended and self.try_step()
        if launch:
            self._send_again(launch)
        elif is_ending or not self._try_to_launch(launches, ended):
            return self._volumes.release(ended)
        if not self._error and (launch := self._open_launch(self._ledger.launches())):
            self._arm(launch)
        return False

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

    def _terminate_strays(self, ended: list[Launch]) -> None:
        """Terminate an instance that EC2 gave to one controller, though it refused the same request to another."""
        for launch in ended:
            if launch.instance and launch.end and launch.end.reason == "refused" and not launch.stopped:
                self._terminate(launch, "refused")

    def _send_again(self, launch: Launch) -> None:
        if self._timing.now() >= launch.order.at + self._timing.resend:
            self._launcher.send(launch, may_retry=not self._error)

    def _try_to_launch(self, launches: list[Launch], ended: list[Launch]) -> bool:
        """Ask for an instance if it is time to. Return False if the slot is not to have another."""
        launcher = self._launcher
        if not (plan := launcher.plan):
            return False
        in_this_run = [launch for launch in ended if launch.instance and launch.number >= plan.first_launch]
        last = in_this_run[-1] if in_this_run else None
        if last and last.end and last.end.reason == "failed":
            self._fail(last, f"The instance {last.instance} failed: {last.end.message}")
        if not self._is_needed(launches, last):
            return False
        if self._timing.now() < launcher.next_attempt_at:
            return True
        progress = self._context.work.progress()
        if last:
            self._check_progress(last, stalled_launches(launches, progress))
        if launcher.plan:
            launcher.try_offers(plan, launches, self._volumes.zone(ended), progress)
        return launcher.plan is not None

    def _is_needed(self, launches: list[Launch], last: Launch | None) -> bool:
        """Whether there is a free task that the instances which are running will not take next."""
        work = self._context.work
        running = sum(launch.is_running(self._timing.now()) for launch in launches)
        was_idle = bool(last and last.end and last.end.reason == "drained")
        if running and (was_idle or running >= work.most_tasks_at_once()):
            return False
        return work.has_unclaimed_tasks()

    def _arm(self, launch: Launch) -> None:
        """Schedule the instance's termination for just after its deadline."""
        if launch.instance and launch.instance not in self._armed_instances:
            deadman.arm(self._aws, self._context.stack, launch.instance, launch.order.deadline + self._timing.shutdown)
            self._armed_instances.add(launch.instance)

    def _watch(self, launch: Launch, earlier: list[Launch], is_ending: bool) -> bool:
        """Do what the launch's instance needs next, and return whether the launch has ended."""
        instance = self._describe(launch)
        is_young = self._timing.now() < (launch.answered or launch.order.at) + self._timing.propagation
        state = instance.get("State", {}).get("Name", "unseen" if is_young else "terminated")
        if state == "running" and launch.exit and self._timing.now() >= launch.exit.at + self._timing.log_upload:
            self._aws.client("ec2").terminate_instances(InstanceIds=[launch.instance])
            state = "shutting-down"
        # Billing ends with the shutdown's start, which for a GPU is minutes before its end.
        if state == "terminated" or (state == "shutting-down" and (launch.exit or not launch.booted)):
            self._record_end(launch.number, instance, is_shutting_down=state != "terminated")
            return True
        if state in ("unseen", "shutting-down"):
            return False
        if cause := self._cause_to_terminate(launch, state, is_ending):
            self._terminate(launch, *cause)
        else:
            self._provide_volume(launch, earlier, state)
        return False

    def _cause_to_terminate(self, launch: Launch, state: str, is_ending: bool) -> tuple[Reason, str] | None:
        timing = self._timing
        now = timing.now()
        if is_ending or launch.stopped or self._outlasts_new_limits(launch):
            return "stopped", ""
        if now > launch.order.deadline + timing.shutdown:
            return "deadline", ""
        if state in ("stopping", "stopped"):
            return "lost", ""
        if not launch.booted and now > (launch.attached or launch.answered or launch.order.at) + timing.boot:
            return "failed" if launch.attached else "lost", "its worker did not start in time."
        if launch.booted and (hang := find_hang(self._context, launch)):
            return "crashed", hang
        return None

    def _outlasts_new_limits(self, launch: Launch) -> bool:
        """Whether an earlier run gave the instance a deadline that this run's limits do not allow."""
        plan = self._launcher.plan
        if not plan or launch.number >= plan.first_launch:
            return False
        return may_exceed(plan.budget, self._ledger.launches(), self._timing.now())

    def _provide_volume(self, launch: Launch, earlier: list[Launch], state: str) -> None:
        """Attach the instance's volume once its termination is scheduled, and then release the earlier ones."""
        if not launch.attached:
            self._arm(launch)
            if state == "running" and self._volumes.attach(launch, earlier):
                self._ledger.record(launch.number, "attached", self._timing.now())
        elif launch.volume:
            self._volumes.release(earlier, keep=launch.volume.id)

    def _describe(self, launch: Launch) -> dict[str, Any]:
        """Return EC2's description of the instance, which is empty if EC2 does not know it yet, or any more."""
        with ignoring("InvalidInstanceID.NotFound"):
            return next(iter(self._aws.instances(InstanceIds=[launch.instance])), {})
        return {}

    def _terminate(self, launch: Launch, reason: Reason, message: str = "") -> None:
        with ignoring("InvalidInstanceID.NotFound"):  # It is too new to be found, which is far from gone.
            self._aws.client("ec2").terminate_instances(InstanceIds=[launch.instance])
            self._ledger.record(launch.number, "stopped", Exit(at=self._timing.now(), reason=reason, message=message))

    def _record_end(self, number: int, instance: dict[str, Any], *, is_shutting_down: bool) -> None:
        launch = self._ledger.launches()[number]  # Its worker may have reported since we last read the ledger.
        end = infer_end(launch, instance, self._timing)
        offer = launch.order.offer
        prices = spot_prices(self._aws, [offer.type], launch.order.at, end.at) if offer.market == "spot" else {}
        price = min(offer.ceiling, prices.get((offer.type, offer.zone), offer.ceiling))
        self._context.work.machine_ended(launch.machine)
        deadman.disarm(self._aws, self._context.stack, str(launch.instance))
        record = End(**end.model_dump(), price=price, noticed=self._timing.now(), is_shutting_down=is_shutting_down)
        self._ledger.record(number, "end", record)
        self._context.say(f"{launch.instance} has ended: {END_DESCRIPTIONS.get(end.reason, end.reason)}.")

    def _check_progress(self, launch: Launch, stalled: list[Launch]) -> None:
        """Give up if another launch would only end as this one, the slot's last, and those before it did."""
        end = launch.end
        if not end or launch not in stalled:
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
