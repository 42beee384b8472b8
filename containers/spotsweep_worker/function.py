"""The stack's Lambda function: a second controller, which supervises a sweep while the user's computer does not.

A schedule invokes it each minute, and it deletes that schedule once nothing is left to do. It takes the same steps on
the same ledger as the flow does. It may import only the libraries that `package.py` packs.
"""

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from pydantic import BaseModel

from spotsweep.errors import explain
from spotsweep.state.sweep import Sweep
from spotsweep.store import Store
from spotsweep_aws.account import Aws
from spotsweep_aws.ec2.launch_request import LaunchPlan
from spotsweep_aws.ec2.ledger import Launch
from spotsweep_aws.ec2.runs import CheckIn, RunEnd, RunRecords
from spotsweep_aws.ec2.supervisor import InstanceSupervisor
from spotsweep_aws.errors import CloudError, is_transient
from spotsweep_aws.s3 import S3Store
from spotsweep_aws.schedules import delete_schedule
from spotsweep_aws.secrets import delete_secret
from spotsweep_aws.stack import Stack
from spotsweep_worker.work import launch_context


class Event(BaseModel):
    """What a run's schedule passes to the function. Instances can write to the sweep folder, but not to this."""

    packages: list[str]  # The keys of the zip files that the function's handler, in the template, unpacks.
    folder: str
    run: str
    stack: Stack
    plan: LaunchPlan


def handle(aws: Aws, event_json: str) -> None:
    event = Event.model_validate_json(event_json)
    invoke(aws, S3Store(event.folder, aws), event)


def invoke(aws: Aws, store: Store, event: Event) -> None:
    """Supervise the sweep until its instances need nothing more for now, or the next invocation is nearly due."""
    timing = aws.timing
    until = timing.now() + timing.check_in - timing.poll
    controller = None
    while (records := RunRecords.latest(store)) and records.run.name == event.run:
        if records.is_computer_supervising(timing) and not records.ending():
            records.check_in("function", CheckIn(at=timing.now(), is_supervising=False))
            return
        controller = controller or Controller(aws, Sweep(store), event, records)
        if controller.step():
            break
        if controller.can_wait() or timing.now() >= until:
            return
        timing.sleep(timing.poll)
    delete_schedule(aws, event.stack, event.run)  # The run is over, or a later one has taken its place.


class Controller:
    """Takes steps in all of a sweep's slots, during one invocation."""

    def __init__(self, aws: Aws, sweep: Sweep, event: Event, records: RunRecords) -> None:
        self._sweep = sweep
        self._plan = event.plan
        self._records = records
        self._timing = aws.timing
        self._context = launch_context(sweep, aws, event.stack, print)
        self._error: Exception | None = None  # The last one in the latest step.
        if last := records.last_check_in("function"):
            self._context.silences.update(last.silences)

    def step(self) -> bool:
        """Do what can be done now, check in, and return True once nothing is left to do in this run."""
        self._error = None
        is_done = False
        with self._noting_errors():
            ending = self._records.ending()
            is_done = self._stop() if ending and ending.reason == "stopped" else self._supervise(ending)
        error = explain(self._error) if self._error else ""
        self._records.check_in("function", CheckIn(at=self._timing.now(), error=error, silences=self._context.silences))
        return is_done

    def can_wait(self) -> bool:
        """Whether the next step can be left to the next invocation, which costs less than waiting in this one."""
        if self._error:
            return not is_transient(self._error)
        return all(launch.end or _is_settled(launch) for launch in self._context.ledger.launches())

    @contextmanager
    def _noting_errors(self) -> Iterator[None]:
        """Give up after an error that cannot pass. No error ends an instance: the fault may be the function's alone."""
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            self._error = error
            if isinstance(error, CloudError):
                self._records.end(RunEnd(reason="failed", message=explain(error)))

    def _stop(self) -> bool:
        """Terminate any instance that was launched while the user stopped the run. Volumes wait for a resume."""
        slots = self._context.ledger.slots_in_use(volumes=False)
        launches = [InstanceSupervisor(self._context, slot, None).stop() for slot in slots]
        return all(launch is None or launch.stopped for launch in launches)

    def _supervise(self, ending: RunEnd | None) -> bool:
        wanted = 0 if ending else self._wanted_instances()
        for slot in sorted({*range(wanted), *self._context.ledger.slots_in_use()}):
            supervisor = InstanceSupervisor(self._context, slot, self._plan if slot < wanted else None)
            with self._noting_errors():
                supervisor.try_step()
            if supervisor.out_of_budget:
                self._records.end(RunEnd(reason="budget"))
        is_over = self._sweep.is_cancelled() or not self._sweep.pending()
        self._sweep.save_summary()  # Otherwise each invocation would read every trial again.
        if is_over:
            self._records.end(RunEnd(reason="over"))
        if not self._records.ending() or any(map(self._needs_cleaning_up, self._context.ledger.launches())):
            return False
        if is_over and self._sweep.spec.config.search.storage:
            delete_secret(self._context.aws, self._context.stack, self._sweep.metadata.id)
        return True

    def _wanted_instances(self) -> int:
        return 1 if self._sweep.is_probing() else self._plan.budget.instances

    def _needs_cleaning_up(self, launch: Launch) -> bool:
        return not launch.end or (launch.may_have_a_volume and self._timing.now() < launch.order.volume_gone_by)


def _is_settled(launch: Launch) -> bool:
    """Whether an instance has its volume, and is not on its way out."""
    return bool(launch.attached) and not (launch.exit or launch.stopped)


if __name__ == "__main__":
    handle(Aws.connect(), sys.argv[1])
