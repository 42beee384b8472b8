"""A sweep's EC2 instances during one run, each with a supervisor here and the stack's function behind that."""

import threading
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from spotsweep.errors import explain
from spotsweep.state.sweep import Sweep
from spotsweep_aws.account import Aws, Timing
from spotsweep_aws.ec2.context import LaunchContext
from spotsweep_aws.ec2.reaper import reap
from spotsweep_aws.ec2.runs import RunEnd, RunRecords
from spotsweep_aws.ec2.supervisor import InstanceSupervisor
from spotsweep_aws.errors import is_logged_out, is_transient
from spotsweep_aws.secrets import delete_secret, put_secret
from spotsweep_aws.stack import Stack
from spotsweep_flows.access.accounts import Account
from spotsweep_flows.backends.base import Steps
from spotsweep_flows.backends.ec2_function import Function, is_function_alive, retire_function
from spotsweep_flows.backends.ec2_setup import Setup
from spotsweep_flows.ui.console import say, warn
from spotsweep_worker.work import launch_context

if TYPE_CHECKING:
    from spotsweep_flows.inputs import Inputs

STOP_SECONDS = 2.5  # Time for a worker to save a checkpoint when its instance is terminated.
GOES_ON = "The stack's function goes on with the sweep, within its limits. `spotsweep cancel` stops it."


class Ec2Fleet:
    """Keeps up to `cloud.instances` instances at work, each under its own supervisor."""

    def __init__(self, account: Account, aws: Aws, stack: Stack, inputs: "Inputs", sweep: Sweep) -> None:
        self._account = account
        self._aws = aws
        self._stack = stack
        self._inputs = inputs
        self._sweep = sweep
        self._context = launch_context(sweep, aws, stack, say)
        self._setup = Setup(account, self._context, inputs, sweep)
        self._stopping = threading.Event()
        self._supervisors: dict[int, InstanceSupervisor] = {}
        self._active_slots: set[int] = set()
        self._is_out_of_budget = False
        self._function: Function | None = None  # From when the instances can be launched.
        self._is_detaching = False
        self._is_under_way = False  # Whether a worker has been seen to start, while detaching.
        self._has_left = False  # Whether the instances are to go on without this computer.

    def preparations(self) -> Steps:
        if self._function:  # An attempt to detach has taken them.
            return {}
        tasks: Steps = {"reap": self._reap}
        if self._sweep.pending():
            tasks |= self._setup.steps() | {"start the function": self._start_function}
        return tasks

    def _reap(self) -> None:
        for removed in reap(self._aws, self._stack):
            say(f"Removed {removed}, which was past its deadline.")

    def _start_function(self) -> None:
        self._function = Function(self._context, self._setup.expectation)
        if url := self._inputs.storage_url:  # Only now, since an earlier run's function may have deleted it.
            put_secret(self._aws, self._stack, self._sweep.metadata.id, url)
        self._function.schedule(self._account, self._setup.plan)

    def supervisors(self) -> Steps:
        """Return a supervisor for each instance that there is work for, and for any that an earlier run has left."""
        self._is_out_of_budget |= any(supervisor.out_of_budget for supervisor in self._supervisors.values())
        wanted = 0 if self._is_out_of_budget or self._sweep.is_cancelled() else self._setup.useful_instances()
        is_first_round = not self._supervisors
        left_over = self._context.ledger.slots_in_use(volumes=is_first_round)  # A stuck volume gets only one try.
        self._supervisors = {
            slot: InstanceSupervisor(self._context, slot, self._setup.plan if slot < wanted else None)
            for slot in {*range(wanted), *left_over}
        }
        self._active_slots = set(self._supervisors)
        if not self._supervisors:
            self._clean_up()
        return {
            f"instance {slot}": partial(self._supervise, slot, supervisor)
            for slot, supervisor in self._supervisors.items()
        }

    def _clean_up(self) -> None:
        if self._inputs.written_storage:
            delete_secret(self._aws, self._stack, self._sweep.metadata.id)
        self._end_run(RunEnd(reason="budget" if self._is_out_of_budget else "over"))

    def first_supervisors(self) -> Steps:
        """Return supervisors that end as soon as a worker has started, or none if the function cannot take over."""
        self._is_detaching = bool(self._function and self._function.is_scheduled)
        return self.supervisors() if self._is_detaching else {}

    def hand_over(self) -> bool:
        """Return True once the function supervises the sweep in place of this computer, or False if it does not."""
        self._is_detaching = False
        if not (self._function and self._is_under_way):
            return False
        say("A worker has started. Waiting for the stack's function to take over.")
        try:
            self._has_left = self._function.hand_over()
        except KeyboardInterrupt:
            self.stop()
            for supervisor in self._supervisors.values():
                _terminate(supervisor, self._aws.timing)
            raise
        if self._has_left:
            self._account.outlive_command()
        return self._has_left

    def _supervise(self, slot: int, supervisor: InstanceSupervisor) -> None:
        timing = self._aws.timing
        try:
            while not self._step(slot, supervisor):
                if timing.wait(self._stopping, timing.poll):
                    if not self._has_left:
                        _terminate(supervisor, timing)
                    return
        except Exception as error:
            self._give_up(error)
            raise
        finally:
            self._active_slots.discard(slot)

    def _step(self, slot: int, supervisor: InstanceSupervisor) -> bool:
        """Take a step in a slot, and return whether this computer is done with it."""
        with suppress(Exception):  # The supervisor's own step reports what is wrong with the store.
            if self._function:
                self._function.check_in()
            if self._is_detaching and self._has_a_worker():
                self._is_under_way = True
        if self._is_detaching and self._is_under_way:
            return True
        return not self._waits_for_probes(slot) and supervisor.step()

    def _has_a_worker(self) -> bool:
        now = self._aws.timing.now()
        return any(launch.booted and launch.is_running(now) for launch in self._context.ledger.launches())

    def _give_up(self, error: Exception) -> None:
        """End the function's part too, unless the error only means that this computer cannot reach AWS."""
        if is_logged_out(error) or is_transient(error):
            self._has_left = True
            if self._function and self._function.is_scheduled:
                warn("The sweep goes on without this computer, under the stack's function.")
            else:
                warn("The instances carry on until their work or their share of the budget runs out.")
        else:
            self._end_run(RunEnd(reason="failed", message=explain(error)))

    def _waits_for_probes(self, slot: int) -> bool:
        """Probes run one at a time, so the first instance does them before any other is launched."""
        try:
            return slot > 0 and 0 in self._active_slots and self._sweep.is_probing()
        except Exception as error:
            if is_transient(error):  # The first instance's supervisor decides how long an outage may last.
                return True
            raise

    def stop(self) -> None:
        try:
            if not self._stopping.is_set():
                self._end_run(RunEnd(reason="stopped"))  # First, or the function would replace the instances.
        finally:
            self._stopping.set()

    def _end_run(self, end: RunEnd) -> None:
        if self._has_left:
            return
        try:
            if self._function:
                self._function.end(end)
            elif end.reason == "stopped" and is_function_alive(self._sweep.store, self._aws.timing, since=0):
                warn(f"An earlier run is still under way. {GOES_ON}")
        except Exception:  # There may be another error to report, and the function keeps to the limits.
            if self._function and self._function.is_scheduled and not self._function.has_ended:
                warn(f"AWS could not be told to stop. {GOES_ON}")

    def is_out_of_budget(self) -> bool:
        return self._is_out_of_budget


def _terminate(supervisor: InstanceSupervisor, timing: Timing) -> None:
    """Terminate the supervisor's instance, and give the worker a moment to save a checkpoint."""
    deadline = timing.now() + STOP_SECONDS
    is_stopped = False
    while timing.now() < deadline:
        with suppress(Exception):
            launch = supervisor.stop()
            if not launch:
                return
            is_stopped = bool(launch.stopped)
            if is_stopped and (launch.exit or not launch.booted):
                return
        timing.sleep(0.2)
    if not is_stopped:
        warn("An instance may still be running. `spotsweep cancel` ends it; so does its deadline.")


def release_all(context: LaunchContext) -> None:
    """Wait until a cancelled sweep's instances have ended, unless a new run resumes it meanwhile."""
    records = RunRecords.latest(context.ledger.folder)
    if records and context.work.is_cancelled():  # Its function must not go on when a later run lifts the cancel.
        records.end(RunEnd(reason="over"))
    supervisors = [InstanceSupervisor(context, slot, None) for slot in context.ledger.slots_in_use()]
    while True:
        supervisors = [supervisor for supervisor in supervisors if not supervisor.step()]
        if not context.work.is_cancelled():
            return
        if not supervisors:
            break
        context.aws.timing.sleep(context.aws.timing.poll)
    if records:
        retire_function(context, records.run)
