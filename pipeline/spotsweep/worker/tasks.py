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
# A survey reads the trials and their claims. In a long sweep that can cost more than a short trial, so surveys may
# take only this share of the time.
SURVEY_SHARE = 0.02


@dataclass(frozen=True)
class Task:
    """A trial or a final, with the status that its claims had when it was surveyed."""

    name: str
    subject: int | Final  # A trial's number, or a final.
    status: ClaimStatus

    @property
    def is_trial(self) -> bool:
        return isinstance(self.subject, int)

    @property
    def is_suspect(self) -> bool:
        """Whether the task was in a process that crashed, in which case it must have its next process to itself."""
        return bool(self.status.crashed)


class TaskQueue:
    """Claims tasks for all the lanes of a process. One lane claims at a time, and the idle others wait behind it."""

    def __init__(
        self, config: WorkerConfig, owner: str, sweep: Sweep, searcher: Searcher, should_stop: Callable[[], bool]
    ) -> None:
        self._config = config
        self._owner = owner
        self._sweep = sweep
        self._searcher = searcher
        self._should_stop = should_stop
        self._claims = Claims(sweep.store)
        self._claiming = threading.Lock()
        self._task_ended = threading.Event()
        self._running: dict[str, Task] = {}
        self._pending: dict[str, int | Final] = {}  # This and the next three are as the last survey found them.
        self._free: deque[Task] = deque()
        self._machine_has_work = False
        self._fresh_until = 0.0

    def __iter__(self) -> Iterator[Task]:
        """Yield claimed tasks until told to stop, or until all that are left belong to other machines."""
        while task := self._next():
            yield task
            del self._running[task.name]
            self._task_ended.set()

    def _next(self) -> Task | None:
        with self._claiming:
            idle_since = time.monotonic()
            while not self._should_stop():
                self._task_ended.clear()
                is_fresh = time.monotonic() < self._fresh_until and not self._config.is_wrapping_up()
                if is_fresh and (task := self._claim()):
                    return task
                self._survey()
                if task := self._claim():
                    return task
                if self._machine_has_work:  # A sibling may crash, or end the last trial and leave finals to share.
                    idle_seconds = time.monotonic() - idle_since
                    self._task_ended.wait(min(0.05 + idle_seconds / 20, MAX_IDLE_SECONDS))
                elif self._pending_now().keys() == self._pending.keys():
                    break
        return None

    def _pending_now(self) -> dict[str, int | Final]:
        return self._sweep.pending(finals_only=self._config.is_wrapping_up())

    def _survey(self) -> None:
        """Read which tasks are pending and which of them are free, and tell the searcher of the latest results."""
        began = time.thread_time()
        self._pending = self._pending_now()
        trials = self._sweep.trials()
        self._searcher.tell(trials, self._sweep.metadata.objective.sign)
        self._sweep.prune_logits(trials)
        statuses = self._claims.survey(self._pending)
        self._free = deque(
            Task(name, self._pending[name], status) for name, status in statuses.items() if not status.holder
        )
        # A free task counts as this machine's work.
        holders = {machine_of(status.holder or self._owner) for status in statuses.values()}
        self._machine_has_work = self._config.machine in holders
        self._fresh_until = time.monotonic() + (time.thread_time() - began) / SURVEY_SHARE

    def _claim(self) -> Task | None:
        while self._free and self._may_begin(self._free[0]):
            task = self._free.popleft()
            if self._claims.take(task.name, task.status, self._owner) and not self._has_ended(task):
                self._running[task.name] = task
                return task
        return None

    def _may_begin(self, task: Task) -> bool:
        """Whether the task may run beside those that this process is running."""
        others = list(self._running.values())
        if not others:
            return True
        if task.is_suspect or any(other.is_suspect for other in others):
            return False
        # Finals and retries need no sampler, and a user who set the number of workers wants them all busy.
        if not isinstance(task.subject, int) or task.status.attempts or self._sweep.spec.config.search.workers:
            return True
        unfinished = [subject for subject in self._pending.values() if isinstance(subject, int)]
        return self._searcher.has_enough_results(task.subject, unfinished)

    def _has_ended(self, task: Task) -> bool:
        """Whether the task is over: its last owner may have finished it, and exited, between the survey's reads."""
        return bool(task.status.attempts) and task.name not in self._sweep.pending(finals_only=not task.is_trial)
