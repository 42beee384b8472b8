"""The stack's Lambda function: a second controller, which supervises a sweep while the user's computer does not.

A schedule invokes it each minute, and it deletes that schedule once nothing is left to do. It takes the same steps on
the same ledger as the flow does. It may import only the libraries that `package.py` packs.
"""

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

from pydantic import BaseModel

from spotsweep.errors import explain
from spotsweep.state.sweep import Sweep
from spotsweep.store import Store
from spotsweep_aws.account import Aws
from spotsweep_aws.ec2.context import LaunchContext
from spotsweep_aws.ec2.launch_request import LaunchPlan
from spotsweep_aws.ec2.ledger import Launch
from spotsweep_aws.ec2.runs import CheckIn, Run, RunEnd, RunRecords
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
    run: Run
    stack: Stack
    plan: LaunchPlan


def handle(aws: Aws, event_json: str) -> None:
    event = Event.model_validate_json(event_json)
    invoke(aws, S3Store(event.folder, aws), event)


def invoke(aws: Aws, store: Store, event: Event) -> None:
    """Supervise the sweep until its instances need nothing more for now, or the next invocation is nearly due."""
    timing = aws.timing
    until = timing.now() + timing.check_in - timing.poll
    invocation = Invocation(aws, store, event)
    while not invocation.step() and timing.now() < until:
        timing.sleep(timing.poll)


class Invocation:
    """Takes steps in all of a sweep's slots. What it remembers between them only saves calls."""

    def __init__(self, aws: Aws, store: Store, event: Event) -> None:
        self._aws = aws
        self._timing = aws.timing
        self._store = store
        self._event = event
        self._records = RunRecords(store, event.run)
        self._supervisors: dict[tuple[int, bool], InstanceSupervisor] = {}  # By slot, and whether it may launch.
        self._error: Exception | None = None  # The last one in the latest step.

    @cached_property
    def _sweep(self) -> Sweep:
        return Sweep(self._store)

    @cached_property
    def _context(self) -> LaunchContext:
        context = launch_context(self._sweep, self._aws, self._event.stack, print)
        context.ledger.load_snapshot()
        if last := self._records.last_check_in("function"):
            context.silences.update(last.silences)
        return context

    def step(self) -> bool:
        """Do what can be done now. Return True if the rest can wait for the next invocation, which costs less."""
        self._error = None
        can_wait = False
        with self._noting_errors():
            can_wait = self._step()
        return not is_transient(self._error) if self._error else can_wait

    def _step(self) -> bool:
        records = self._records
        if not records.is_latest():
            self._retire()
            return True
        ending = records.ending()
        if not ending and records.is_computer_supervising(self._timing):
            records.check_in("function", CheckIn(at=self._timing.now(), is_supervising=False))
            return True
        is_done = False
        with self._noting_errors():
            is_done = self._stop() if ending and ending.reason == "stopped" else self._supervise(ending)
        error = explain(self._error) if self._error else ""
        records.check_in("function", CheckIn(at=self._timing.now(), error=error, silences=self._context.silences))
        if is_done:
            self._retire()
        return is_done or all(launch.end or _is_settled(launch) for launch in self._context.ledger.launches())

    def _retire(self) -> None:
        delete_schedule(self._aws, self._event.stack, self._event.run.name)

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

    def _supervisor(self, slot: int, *, may_launch: bool) -> InstanceSupervisor:
        supervisor = InstanceSupervisor(self._context, slot, self._event.plan if may_launch else None)
        return self._supervisors.setdefault((slot, may_launch), supervisor)

    def _stop(self) -> bool:
        """Terminate any instance that was launched while the user stopped the run. Volumes wait for a resume."""
        slots = self._context.ledger.slots_in_use(volumes=False)
        launches = [self._supervisor(slot, may_launch=False).stop() for slot in slots]
        return all(launch is None or launch.stopped for launch in launches)

    def _supervise(self, ending: RunEnd | None) -> bool:
        wanted = 0 if ending else self._wanted_instances()
        for slot in sorted({*range(wanted), *self._context.ledger.slots_in_use()}):
            supervisor = self._supervisor(slot, may_launch=slot < wanted)
            with self._noting_errors():
                supervisor.try_step()
            if supervisor.out_of_budget:
                self._records.end(RunEnd(reason="budget"))
        is_over = self._sweep.is_cancelled() or not self._sweep.pending()
        self._sweep.save_summary()  # Otherwise each invocation would read every trial, and every launch, again.
        self._context.ledger.save_snapshot()
        if is_over:
            self._records.end(RunEnd(reason="over"))
        if not self._records.ending() or any(map(self._needs_cleaning_up, self._context.ledger.launches())):
            return False
        if is_over and self._sweep.spec.config.search.storage:
            delete_secret(self._aws, self._event.stack, self._sweep.metadata.id)
        return True

    def _wanted_instances(self) -> int:
        return 1 if self._sweep.is_probing() else self._event.plan.budget.instances

    def _needs_cleaning_up(self, launch: Launch) -> bool:
        return not launch.end or (launch.may_have_a_volume and self._timing.now() < launch.order.volume_gone_by)


def _is_settled(launch: Launch) -> bool:
    """Whether an instance has its volume, and is not on its way out."""
    return bool(launch.attached) and not (launch.exit or launch.stopped)


if __name__ == "__main__":
    handle(Aws.connect(), sys.argv[1])
