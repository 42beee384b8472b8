"""Which task a worker process takes next, and when."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from spotsweep.search.searcher import Searcher
from spotsweep.state.claims import Claims, ClaimStatus, machine_of
from spotsweep.state.records import Final
from spotsweep.state.sweep import Sweep
from spotsweep.worker.config import WorkerConfig

MAX_IDLE_SECONDS = 2.0
SURVEY_SHARE = 0.02  # Of the time. Reading the state of a long sweep can cost more than a short trial does.


@dataclass(frozen=True)
class Task:
    name: str
    subject: int | Final  # A trial's number, or a final.
    status: ClaimStatus

    @property
    def is_trial(self) -> bool:
        return isinstance(self.subject, int)

    @property
    def is_suspect(self) -> bool:
        """It was in a process that crashed, so it must have its next one to itself."""
        return bool(self.status.crashed)


class TaskQueue:
    """Claims tasks for all the lanes of a process. One lane looks at a time, and the idle others wait behind it."""

    def __init__(
        self, job: WorkerConfig, owner: str, sweep: Sweep, searcher: Searcher, should_stop: Callable[[], bool]
    ) -> None:
        self._job = job
        self._owner = owner
        self._sweep = sweep
        self._searcher = searcher
        self._should_stop = should_stop
        self._claims = Claims(sweep.store)
        self._looking = threading.Lock()
        self._one_has_ended = threading.Event()
        self._running: dict[str, Task] = {}
        self._pending: dict[str, int | Final] = {}  # This and the next three are as the last survey found them.
        self._free: deque[Task] = deque()
        self._machine_has_work = False
        self._fresh_until = 0.0

    def __iter__(self) -> Iterator[Task]:
        """Claimed tasks, until told to stop or until all that is left belongs to other machines."""
        while task := self._next():
            yield task
            del self._running[task.name]
            self._one_has_ended.set()

    def _next(self) -> Task | None:
        with self._looking:
            idle_since = time.monotonic()
            while not self._should_stop():
                self._one_has_ended.clear()
                is_fresh = time.monotonic() < self._fresh_until and not self._job.is_wrapping_up()
                if task := (is_fresh and self._claim()) or self._survey_and_claim():
                    return task
                if self._machine_has_work:  # A sibling may crash, or end the last trial and leave finals to share.
                    self._one_has_ended.wait(min(0.05 + (time.monotonic() - idle_since) / 20, MAX_IDLE_SECONDS))
                elif self._pending_now().keys() == self._pending.keys():
                    break
        return None

    def _pending_now(self) -> dict[str, int | Final]:
        return self._sweep.pending(wrapping_up=self._job.is_wrapping_up())

    def _survey_and_claim(self) -> Task | None:
        began = time.thread_time()
        self._pending = self._pending_now()
        trials = self._sweep.trials()
        self._searcher.tell(trials, self._sweep.metadata.objective.sign)
        self._sweep.prune_logits(trials)
        statuses = self._claims.survey(self._pending)
        self._free = deque(Task(name, self._pending[name], each) for name, each in statuses.items() if not each.holder)
        holders = {machine_of(each.holder or self._owner) for each in statuses.values()}
        self._machine_has_work = self._job.machine in holders
        self._fresh_until = time.monotonic() + (time.thread_time() - began) / SURVEY_SHARE
        return self._claim()

    def _claim(self) -> Task | None:
        while self._free and self._may_begin(self._free[0]):
            task = self._free.popleft()
            if self._claims.take(task.name, task.status, self._owner) and not self._has_ended(task):
                self._running[task.name] = task
                return task
        return None

    def _may_begin(self, task: Task) -> bool:
        if not (others := list(self._running.values())):
            return True
        if any(each.is_suspect for each in (task, *others)):
            return False
        if not isinstance(task.subject, int) or task.status.attempts or self._sweep.spec.config.search.workers:
            return True
        unfinished = [subject for subject in self._pending.values() if isinstance(subject, int)]
        return self._searcher.knows_enough(task.subject, unfinished)

    def _has_ended(self, task: Task) -> bool:
        """Its last owner may have finished it, and ended, between our two looks."""
        return bool(task.status.attempts) and task.name not in self._sweep.pending(wrapping_up=not task.is_trial)
