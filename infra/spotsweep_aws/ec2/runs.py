"""What the controllers of a run tell each other: the user's computer, and the stack's Lambda function.

The records are under `supervisors/` in the sweep folder. None of them guards the budget, which is the ledger's job.
"""

import uuid
from typing import Literal, Self

from pydantic import BaseModel, Field

from spotsweep_aws.account import Timing
from spotsweep_aws.ec2.context import Silence
from spotsweep_aws.ec2.ledger import LedgerStore

LATEST = "supervisors/run.json"
RUN_PREFIX = "run-"
MISSED_CHECK_INS = 2.5  # After so many, a controller is taken to be gone.

Controller = Literal["computer", "function"]


class Run(BaseModel):
    """One `spotsweep run` of a sweep. It takes the place of the run before it."""

    format: Literal[1] = 1
    name: str = Field(default_factory=lambda: RUN_PREFIX + uuid.uuid4().hex[:16])  # Also that of its schedule.
    began: float
    host: str
    estimate: str = ""  # What the user was told about its time and cost.


class CheckIn(BaseModel):
    """A controller's sign of life."""

    at: float
    is_supervising: bool = True  # Otherwise it leaves that to the other controller.
    error: str = ""  # Why its last step failed.
    silences: dict[int, Silence] = {}  # All that the function remembers from one invocation to the next.

    def is_recent(self, timing: Timing) -> bool:
        return timing.now() < self.at + MISSED_CHECK_INS * timing.check_in


class RunEnd(BaseModel):
    """Why the function launches nothing more in a run. If the user has `stopped` it, its instances end too."""

    reason: Literal["over", "budget", "stopped", "failed"]
    message: str = ""


class RunRecords:
    """Reads and writes the records of one run."""

    def __init__(self, store: LedgerStore, run: Run) -> None:
        self._store = store
        self.run = run

    @classmethod
    def begin(cls, store: LedgerStore, run: Run) -> Self:
        store.put(LATEST, run.model_dump_json().encode())
        return cls(store, run)

    @classmethod
    def latest(cls, store: LedgerStore) -> Self | None:
        data = store.get(LATEST)
        return cls(store, Run.model_validate_json(data)) if data else None

    def is_latest(self) -> bool:
        latest = self.latest(self._store)
        return latest is not None and latest.run.name == self.run.name

    def check_in(self, controller: Controller, check_in: CheckIn) -> None:
        self._store.put(self._key(controller), check_in.model_dump_json().encode())

    def last_check_in(self, controller: Controller) -> CheckIn | None:
        data = self._store.get(self._key(controller))
        return CheckIn.model_validate_json(data) if data else None

    def is_computer_supervising(self, timing: Timing) -> bool:
        last = self.last_check_in("computer")
        return last is not None and last.is_supervising and last.is_recent(timing)

    def end(self, end: RunEnd) -> None:
        """Record why the run has ended, unless the other controller has done so first."""
        self._store.create(self._key("end"), end.model_dump_json().encode())

    def ending(self) -> RunEnd | None:
        data = self._store.get(self._key("end"))
        return RunEnd.model_validate_json(data) if data else None

    def _key(self, record: str) -> str:
        return f"supervisors/{self.run.name}/{record}.json"
