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


def share_of_tasks(sweep: Sweep, sharers: int) -> int:
    """The most tasks that one machine or GPU should take at once. If it took more, others would stand idle."""
    tasks = max(len(sweep.pending()), sweep.spec.config.evaluate.bagging or 1)
    return math.ceil(tasks / sharers)


@dataclass(frozen=True)
class Member:
    owner: str
    placement: Placement
    process: BaseProcess
    watchdog: Watchdog
    outcomes: Connection

    def kill(self) -> None:
        self.process.kill()
        self.process.join()

    def outcome(self) -> Outcome:
        """Of a process that has ended."""
        with suppress(EOFError):
            if self.outcomes.poll():
                return self.outcomes.recv()
        if self.process.exitcode == -signal.SIGKILL:
            return Outcome("crashed", "killed, perhaps for lack of memory")
        return Outcome("crashed", f"exit code {self.process.exitcode}")


class Pool:
    def __init__(self, job: WorkerConfig, sweep: Sweep, start_method: str) -> None:
        self._job = job
        self._sweep = sweep
        self._search = sweep.spec.config.search
        self._claims = Claims(sweep.store)
        self._context: Any = multiprocessing.get_context(start_method)
        self._serials = itertools.count()
        self._members: list[Member] = []
        self._idle_crashes = 0

    def run(self, placements: list[Placement], should_stop: Callable[[], bool]) -> bool:
        """Keep a worker at each placement until no work is left, and return True, or until told to stop."""
        try:
            for placement in placements:
                self._start(placement)
            while self._members and not should_stop():
                self._tend()
            return not self._members
        finally:
            self._stop()

    def _start(self, placement: Placement) -> None:
        owner = f"{self._job.machine}.{next(self._serials)}"
        watchdog = Watchdog(MAX_LANES)
        outcomes, sender = self._context.Pipe(duplex=False)
        arguments = (self._job, owner, placement, watchdog, os.getpid(), sender)
        with sender:
            process = self._context.Process(target=run_worker, args=arguments, name=owner)
            process.start()
        self._members.append(Member(owner, placement, process, watchdog, outcomes))

    def _tend(self) -> None:
        began = time.monotonic()
        wait([member.process.sentinel for member in self._members], POLL_SECONDS)
        waited = min(time.monotonic() - began, 2 * POLL_SECONDS)  # Any longer, and we were suspended.
        for member in list(self._members):
            member.watchdog.tick(waited)
            if member.process.exitcode is not None:
                self._retire(member, member.outcome())
            elif member.watchdog.silence() > (limit := 60 * self._search.stall_minutes):
                member.kill()
                self._retire(member, Outcome("crashed", f"no progress for {duration(limit)} (search.stall_minutes)"))
            elif self._job.is_wrapping_up() and member.watchdog.silence(trials_only=True) > OVERRUN_SECONDS:
                self._cut_short(member)

    def _retire(self, member: Member, outcome: Outcome) -> None:
        self._members.remove(member)
        if outcome.kind == "drained":
            return
        if outcome.kind == "machine fault":
            raise MachineFault(outcome.message)
        print(f"worker {member.owner} crashed: {outcome.message}", flush=True)
        pending = self._sweep.pending() | self._sweep.pending(wrapping_up=True)
        held = sum(status.holder == member.owner for status in self._claims.survey(pending).values())
        self._claims.declare_ended(member.owner, outcome.message)
        self._idle_crashes += not held
        if self._idle_crashes > MAX_CRASHES * (len(self._members) + 1):
            raise MachineFault(f"Workers keep crashing outside any trial: {outcome.message}")
        was_crowded = outcome.kind == "out of memory" and held > 1 and not self._search.workers
        self._start(replace(member.placement, lanes=held // 2) if was_crowded else member.placement)

    def _cut_short(self, member: Member) -> None:
        """Its trial may only be slow, so this is no crash. A new worker can then test the best trial."""
        member.kill()
        self._members.remove(member)
        print(f"worker {member.owner} was killed, because its time is up and a trial did not pause.", flush=True)
        self._claims.declare_stopped(member.owner)
        self._start(member.placement)

    def _stop(self) -> None:
        deadline = time.monotonic() + self._job.grace_seconds
        for member in self._members:
            member.process.terminate()
        for member in self._members:
            member.process.join(max(0, deadline - time.monotonic()))
            member.kill()
