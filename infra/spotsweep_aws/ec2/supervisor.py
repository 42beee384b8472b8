"""Keeping one instance at work on a sweep: launch, watch, replace, release.

`step` does what can be done now. It takes its state from the ledger, so it can be cut short at any call, and
a second controller can run it at the same time.
"""

from collections import defaultdict
from typing import Any, NoReturn

from spotsweep_aws.ec2 import deadman
from spotsweep_aws.ec2.context import LaunchContext
from spotsweep_aws.ec2.health import MAX_FRUITLESS, Watchdog, ending, fruitless, had_time_to_work
from spotsweep_aws.ec2.launch_request import LaunchPlan
from spotsweep_aws.ec2.launcher import Launcher
from spotsweep_aws.ec2.ledger import End, Exit, Launch, Reason
from spotsweep_aws.ec2.offers import spot_prices
from spotsweep_aws.ec2.volumes import Volumes
from spotsweep_aws.errors import CloudError, ignoring, is_logged_out, is_new_role, is_transient

LOG_LINES = 20
WORDS = {"drained": "no work was left", "reclaimed": "EC2 took it back", "deadline": "its share of the budget ran out"}
CAUSES = {
    "drained": "its worker exited with work left.",
    "deadline": "its share of the budget ran out.",
    "lost": "it disappeared, and EC2 gives no cause.",
}


class InstanceSupervisor:
    def __init__(self, site: LaunchContext, number: int, plan: LaunchPlan | None) -> None:
        """Without a plan it only sees its open launch out."""
        self._site, self._aws, self._ledger, self._timing = site, site.aws, site.ledger, site.aws.timing
        self._number, self._launcher, self._volumes = number, Launcher(site, number, plan), Volumes(site, number)
        self._error: Exception | None = None
        self._failing_since: float | None = None
        self._armed: set[str] = set()
        self._watchdogs: dict[int, Watchdog] = defaultdict(lambda: Watchdog(site))

    @property
    def out_of_budget(self) -> bool:
        return self._launcher.out_of_budget

    def step(self) -> bool:
        """True once nothing is left to do or to release. What cannot be cured is raised after releasing."""
        try:
            is_done = self._step()
        except Exception as error:
            self._failing_since = self._failing_since or self._timing.now()
            patience = self._timing.outage if is_transient(error) else self._timing.visible * is_new_role(error)
            if self._timing.now() < self._failing_since + patience:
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
        """Terminate the instance, and leave the volume for a resume. Returns the open launch as it was before."""
        if (launch := self._open_launch(self._ledger.launches())) and not launch.stopped:
            if launch.instance:
                self._terminate(launch, "stopped")
            else:
                self._launcher.send(launch)
        return launch

    def _open_launch(self, launches: list[Launch]) -> Launch | None:
        return next((each for each in launches if each.order.slot == self._number and not each.end), None)

    def _step(self) -> bool:
        is_ending, launcher = bool(self._error or self._site.work.is_cancelled()), self._launcher
        launches = self._ledger.launches()
        ended = [each for each in launches if each.order.slot == self._number and each.end]
        if (launch := self._open_launch(launches)) and launch.instance:
            self._watch(launch, ended, is_ending)
            return False
        if launch:
            launcher.send(launch, may_retry=not self._error)
        elif is_ending or not launcher.plan or not self._site.work.is_waiting():
            return self._volumes.release(ended)
        elif self._timing.now() >= launcher.next_pass:
            launcher.order(launcher.plan, launches, self._volumes.zone())
        if not self._error and (launch := self._open_launch(self._ledger.launches())):
            self._arm(launch)
        return False

    def _arm(self, launch: Launch) -> None:
        if launch.instance and launch.instance not in self._armed:
            deadman.arm(self._aws, self._site.stack, launch.instance, launch.order.deadline + self._timing.shutdown)
            self._armed.add(launch.instance)

    def _watch(self, launch: Launch, earlier: list[Launch], is_ending: bool) -> None:
        order, timing, now, instance = launch.order, self._timing, self._timing.now(), {}
        with ignoring("InvalidInstanceID.NotFound"):
            instance = next(iter(self._aws.instances(InstanceIds=[launch.instance])), {})
        is_young = now < (launch.answered or order.at) + timing.visible
        state = instance.get("State", {}).get("Name", "unseen" if is_young else "terminated")
        if state == "terminated":
            self._close(launch.number, instance)
        elif state in ("unseen", "shutting-down"):
            return
        elif is_ending or launch.stopped:
            self._terminate(launch, "stopped")
        elif now > order.deadline + timing.shutdown:
            self._terminate(launch, "deadline")
        elif state in ("stopping", "stopped") or (launch.exit and now > launch.exit.at + timing.shutdown):
            self._terminate(launch, "lost")
        elif not launch.booted and now > (launch.attached or launch.answered or order.at) + timing.boot:
            self._terminate(launch, "failed" if launch.attached else "lost", "its worker did not start in time.")
        elif launch.booted and (hang := self._watchdogs[launch.number].hang(launch)):
            self._terminate(launch, "crashed", hang)
        else:
            self._arm(launch)
            if state == "running" and not launch.attached and self._volumes.attach(launch, earlier):
                self._ledger.record(launch.number, "attached", now)

    def _terminate(self, launch: Launch, reason: Reason, message: str = "") -> None:
        with ignoring("InvalidInstanceID.NotFound"):  # It is too new to be found, which is far from gone.
            self._aws.client("ec2").terminate_instances(InstanceIds=[launch.instance])
            self._ledger.record(launch.number, "stopped", Exit(at=self._timing.now(), reason=reason, message=message))

    def _close(self, number: int, instance: dict[str, Any]) -> None:
        launch = self._ledger.launches()[number]  # Its worker may have reported since we last looked.
        end, offer = ending(launch, instance, self._timing), launch.order.offer
        prices = spot_prices(self._aws, [offer.type], launch.order.at, end.at) if offer.market == "spot" else {}
        price = min(offer.ceiling, prices.get((offer.type, offer.zone), offer.ceiling))
        self._site.work.machine_ended(launch.machine)
        deadman.disarm(self._aws, self._site.stack, str(launch.instance))
        self._ledger.record(number, "end", End(**end.model_dump(), price=price))
        self._site.say(f"{launch.instance} has ended: {WORDS.get(end.reason, end.reason)}.")
        if end.reason == "failed":
            self._fail(launch, f"The instance {launch.instance} failed: {end.message}")
        if launch.instance in self._armed:  # One that ended before this run began is no reason to stop it.
            self._check_progress(launch, end)

    def _check_progress(self, launch: Launch, end: Exit) -> None:
        """Give up if another launch would only end as the last ones did."""
        wasted = [each.number for each in fruitless(self._ledger.launches(), self._site.work.progress())]
        if launch.number not in wasted or not self._site.work.is_waiting():
            return
        if end.reason == "deadline" and not had_time_to_work(launch, self._timing):
            self._launcher.stop_for_budget()
        elif end.reason == "deadline" or len(wasted) >= MAX_FRUITLESS:  # After a deadline, the next is shorter still.
            count = f"{len(wasted)} launches have" if len(wasted) > 1 else "A launch has"
            cause = end.message or CAUSES.get(end.reason, end.reason)
            self._fail(
                launch, f"{count} made no progress, so no more are made. {launch.instance} was the last: {cause}"
            )

    def _fail(self, launch: Launch, message: str) -> NoReturn:
        raise CloudError(f"{message}\n{self._log_tail(launch)}".strip())

    def _log_tail(self, launch: Launch) -> str:
        text = (self._ledger.folder.get(f"logs/{launch.machine}.log") or b"").decode(errors="replace")
        if not text:
            with ignoring("InvalidInstanceID.NotFound", "UnauthorizedOperation", "UnsupportedOperation"):
                text = self._aws.client("ec2").get_console_output(InstanceId=launch.instance).get("Output", "")
        return "\n".join(text.splitlines()[-LOG_LINES:])
