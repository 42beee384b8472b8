"""The flow's side of the stack's function, which supervises a run's instances whenever this computer does not."""

import socket
from datetime import UTC, datetime

from tenacity import Retrying, retry_if_exception, stop_after_attempt, wait_fixed

from spotsweep.errors import first_line
from spotsweep.formatting import duration
from spotsweep.store import Store
from spotsweep_aws.account import Timing
from spotsweep_aws.ec2.context import LaunchContext
from spotsweep_aws.ec2.launch_request import LaunchPlan
from spotsweep_aws.ec2.runs import CheckIn, Run, RunEnd, RunRecords
from spotsweep_aws.errors import is_new_role
from spotsweep_aws.schedules import delete_schedule, put_schedule
from spotsweep_flows.access.accounts import Account
from spotsweep_flows.ui.console import warn
from spotsweep_worker.function import Event

LONGEST_SECONDS = 14 * 86400  # The bucket keeps the function's code for at least a day more.
ROLE_RETRY_SECONDS = 5
WITHOUT_FUNCTION = "While this computer is away, nobody replaces a reclaimed instance."
ENDINGS = {
    "over": "Its last run has ended.",
    "budget": "It has reached cloud.max_cost_usd or cloud.max_hours. To go on, raise that and run it again.",
    "stopped": "Its last run was stopped. Run it again to resume it.",
    "failed": "Its last run has failed:",
}


class Function:
    """Begins a run's records, and starts, stands down and ends the function's part in that run."""

    def __init__(self, context: LaunchContext, estimate: str) -> None:
        self._context = context
        self._aws = context.aws
        self._timing = context.aws.timing
        self._checked_in_at = 0.0
        self.has_ended = False
        self.is_scheduled = False
        run = Run(began=self._timing.now(), host=socket.gethostname(), estimate=estimate)
        self._records = RunRecords.begin(context.ledger.folder, run)

    def schedule(self, account: Account, plan: LaunchPlan) -> None:
        """Have the function invoked each minute. If that fails, say so: the run works without it."""
        stack = self._context.stack
        if not stack.is_current:
            warn(f"{WITHOUT_FUNCTION} {stack.upgrade_advice}")
            return
        self.check_in()
        try:
            self._put_schedule(account.upload_function(self._aws, stack), plan)
        except Exception as error:
            warn(f"The stack's function could not be started: {first_line(error)}\n{WITHOUT_FUNCTION}")
        else:
            self.is_scheduled = True

    def _put_schedule(self, packages: list[str], plan: LaunchPlan) -> None:
        context = self._context
        run = self._records.run
        event = Event(packages=packages, folder=context.folder, run=run, stack=context.stack, plan=plan)
        target = {
            "Arn": context.stack.outputs["Supervisor"],
            "Input": event.model_dump_json(),
            "RetryPolicy": {"MaximumRetryAttempts": 0, "MaximumEventAgeInSeconds": 60},
        }
        # The limit on hours leaves out the waits for capacity. The end date only matters if the function is broken.
        seconds = 2 * 3600 * plan.budget.hours + self._timing.capacity + self._timing.volume_linger
        end = datetime.fromtimestamp(self._timing.now() + min(seconds, LONGEST_SECONDS), UTC)
        retrying = Retrying(
            retry=retry_if_exception(is_new_role),  # Just after the first `deploy`, Scheduler may not know its role.
            stop=stop_after_attempt(int(self._timing.propagation // ROLE_RETRY_SECONDS) + 1),
            wait=wait_fixed(ROLE_RETRY_SECONDS),
            sleep=self._timing.sleep,
            reraise=True,
        )
        when = {"ScheduleExpression": "rate(1 minute)", "EndDate": end}
        retrying(put_schedule, self._aws, context.stack, run.name, target, **when)

    def check_in(self) -> None:
        """Show that this computer supervises, so that the function stands by. Call this at each step."""
        now = self._timing.now()
        if now >= self._checked_in_at + self._timing.check_in:
            self._checked_in_at = now
            self._records.check_in("computer", CheckIn(at=now))

    def hand_over(self) -> bool:
        """Leave the supervision to the function, and return whether it has then taken a step without an error."""
        timing = self._timing
        began = timing.now()
        self._records.check_in("computer", CheckIn(at=began, is_supervising=False))
        self._checked_in_at = 0
        problem = f"it did not answer within {duration(timing.handover)}. Its log is in CloudWatch."
        while timing.now() < began + timing.handover:
            last = self._records.last_check_in("function")
            if (ending := self._records.ending()) and ending.reason != "over":
                problem = f"{ENDINGS[ending.reason]} {ending.message}"
                break
            if last and last.is_supervising and not last.error:
                return True
            if last and last.error:
                problem = last.error
            timing.sleep(timing.poll)
        warn(f"The stack's function has not taken over, so this command goes on: {problem}")
        return False

    def end(self, end: RunEnd) -> None:
        """Tell the function to launch nothing more. Only the first reason counts."""
        if not self.has_ended:
            self._records.end(end)
            self.has_ended = True
            retire_function(self._context, self._records.run)


def retire_function(context: LaunchContext, run: Run) -> None:
    """Delete the schedule of a run that has ended, unless the function has an instance or a volume left to remove."""
    if not context.ledger.slots_in_use():
        delete_schedule(context.aws, context.stack, run.name)


def is_function_alive(store: Store, timing: Timing, since: float) -> bool:
    """Whether the function has checked in lately, and would replace a reclaimed instance."""
    records = RunRecords.latest(store)
    if not records or records.ending():
        return False
    last = records.last_check_in("function")
    return last is not None and last.at >= since and last.is_recent(timing)


def describe_supervision(store: Store, timing: Timing, since: float, *, is_controlled_here: bool) -> str:
    """Say who supervises an unfinished sweep's instances, or why nobody does."""
    records = RunRecords.latest(store)
    is_alive = is_function_alive(store, timing, since)
    standing_by = " The stack's Lambda function stands by." if is_alive else ""
    if is_controlled_here:
        return f"This computer is supervising it.{standing_by}"
    if not records:
        return "No supervisor has checked in."
    if ending := records.ending():
        return f"Nobody is supervising it. {ENDINGS[ending.reason]} {ending.message}".strip()
    if records.is_computer_supervising(timing) and records.run.host != socket.gethostname():
        return f"The computer {records.run.host} is supervising it.{standing_by}"
    if is_alive and (last := records.last_check_in("function")):
        trouble = f" Its last step failed: {last.error}" if last.error else ""
        ago = duration(max(0, timing.now() - last.at))
        return f"The stack's Lambda function is supervising it, and checked in {ago} ago.{trouble}"
    return "Nobody is supervising it. Run the same `spotsweep run` again to go on."
