"""Supervising a machine's worker processes: replacing those that crash, and killing those that stall."""

import itertools
import math
import multiprocessing
import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

from spotsweep.errors import MachineFault
from spotsweep.formatting import duration
from spotsweep.state.claims import MAX_CRASHES, Claims
from spotsweep.state.sweep import Sweep
from spotsweep.watchdog import Watchdog
from spotsweep.worker.config import WorkerConfig
from spotsweep.worker.process import Outcome, Placement, run_worker
from spotsweep.worker.resources import MAX_LANES

POLL_SECONDS = 0.2
OVERRUN_SECONDS = 10  # How long a trial may be silent once its time is up, before it is killed.


def share_of_tasks(sweep: Sweep, machines_or_gpus: int) -> int:
    """Return the most tasks that one machine or GPU should take at once. If it took more, others would stand idle."""
    tasks = max(sweep.most_tasks_at_once(), sweep.spec.config.evaluate.bagging or 1)
    return math.ceil(tasks / machines_or_gpus)


@dataclass(frozen=True)
class WorkerProcess:
    """The pool's handle on one worker process."""

    owner: str
    placement: Placement
    process: BaseProcess
    watchdog: Watchdog
    outcomes: Connection

    def kill(self) -> None:
        self.process.kill()
        self.process.join()

    def outcome(self) -> Outcome:
        """Return why the process ended. Call this only once it has."""
        with suppress(EOFError):
            if self.outcomes.poll():
                return self.outcomes.recv()
        if self.process.exitcode == -signal.SIGKILL:
            return Outcome("crashed", "killed, perhaps for lack of memory")
        return Outcome("crashed", f"exit code {self.process.exitcode}")


class Pool:
    """Starts a machine's worker processes and supervises them until they end."""

    def __init__(self, config: WorkerConfig, sweep: Sweep, start_method: str) -> None:
        self._config = config
        self._sweep = sweep
        self._search = sweep.spec.config.search
        self._claims = Claims(sweep.store)
        self._context: Any = multiprocessing.get_context(start_method)
        self._serials = itertools.count()
        self._workers: list[WorkerProcess] = []
        self._crashes_without_a_task = 0

    def run(self, placements: list[Placement], should_stop: Callable[[], bool]) -> bool:
        """Keep a worker at each placement. Return True once no work is left, or False if told to stop before that."""
        try:
            for placement in placements:
                self._start(placement)
            while self._workers and not should_stop():
                self._supervise()
            return not self._workers
        finally:
            self._stop()

    def _start(self, placement: Placement) -> None:
        owner = f"{self._config.machine}.{next(self._serials)}"
        watchdog = Watchdog(MAX_LANES)
        outcomes, sender = self._context.Pipe(duplex=False)
        arguments = (self._config, owner, placement, watchdog, os.getpid(), sender)
        with sender:
            process = self._context.Process(target=run_worker, args=arguments, name=owner)
            process.start()
        self._workers.append(WorkerProcess(owner, placement, process, watchdog, outcomes))

    def _supervise(self) -> None:
        began = time.monotonic()
        wait([worker.process.sentinel for worker in self._workers], POLL_SECONDS)
        waited = min(time.monotonic() - began, 2 * POLL_SECONDS)  # A laptop's sleep must not count as a stall.
        stall_seconds = 60 * self._search.stall_minutes
        for worker in list(self._workers):
            worker.watchdog.tick(waited)
            if worker.process.exitcode is not None:
                self._retire(worker, worker.outcome())
            elif worker.watchdog.silence() > stall_seconds:
                worker.kill()
                message = f"no progress for {duration(stall_seconds)} (search.stall_minutes)"
                self._retire(worker, Outcome("crashed", message))
            elif self._config.is_wrapping_up() and worker.watchdog.silence(trials_only=True) > OVERRUN_SECONDS:
                self._kill_overrunning(worker)

    def _retire(self, worker: WorkerProcess, outcome: Outcome) -> None:
        """Remove a worker that has ended. If it crashed, release its claims and start another.

        If several lanes ran out of memory together, the new worker gets half as many.
        """
        self._workers.remove(worker)
        if outcome.kind == "drained":
            return
        if outcome.kind == "machine fault":
            raise MachineFault(outcome.message)
        print(f"worker {worker.owner} crashed: {outcome.message}", flush=True)
        pending = self._sweep.pending() | self._sweep.pending(finals_only=True)
        held = sum(status.holder == worker.owner for status in self._claims.survey(pending).values())
        self._claims.declare_crashed(worker.owner, outcome.message)
        if not held:
            self._crashes_without_a_task += 1
        if self._crashes_without_a_task > MAX_CRASHES * (len(self._workers) + 1):  # So many for each worker.
            raise MachineFault(f"Workers keep crashing while they run no trial: {outcome.message}")
        was_crowded = outcome.kind == "out of memory" and held > 1 and not self._search.workers
        self._start(replace(worker.placement, lanes=held // 2) if was_crowded else worker.placement)

    def _kill_overrunning(self, worker: WorkerProcess) -> None:
        """Replace a worker whose trial did not pause in time, so that a new worker can test the best trial.

        The trial may only be slow, so this does not count as a crash.
        """
        worker.kill()
        self._workers.remove(worker)
        print(f"worker {worker.owner} was killed, because its time is up and a trial did not pause.", flush=True)
        self._claims.declare_stopped(worker.owner)
        self._start(worker.placement)

    def _stop(self) -> None:
        deadline = time.monotonic() + self._config.grace_seconds
        for worker in self._workers:
            worker.process.terminate()
        for worker in self._workers:
            worker.process.join(max(0, deadline - time.monotonic()))
            worker.kill()
