"""Filling a machine with workers, and replacing those that crash."""

import gc
import itertools
import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, Literal

import torch._dynamo  # noqa: F401  Every optimizer imports it. Here that happens once, before the fork.

from spotsweep.errors import SweepError, explain
from spotsweep.search.claims import MAX_CRASHES, Claims
from spotsweep.search.host import cores, cpu_workers, keep_freed_memory
from spotsweep.search.job import Job
from spotsweep.search.worker import Worker
from spotsweep.store import FolderStore, copy_folder
from spotsweep.sweep import Sweep
from spotsweep.training.device import claim_device, devices

POLL_SECONDS = 0.2

Ending = Literal["drained", "stopped", "deadline"]


def run_machine(job: Job, should_stop: Callable[[], bool]) -> Ending:
    """Call it from a process with one thread: it forks."""
    sweep = Sweep(job.open_store())
    job.scratch.mkdir(parents=True, exist_ok=True)
    copy_folder(sweep.store, FolderStore(job.scratch), "files")
    pool = Pool(job, sweep)
    try:
        while pool.tend():
            if should_stop():
                return "stopped"
    finally:
        pool.stop()
    return "deadline" if time.time() >= job.wrap_up_at else "drained"


class Pool:
    def __init__(self, job: Job, sweep: Sweep) -> None:
        config = sweep.spec.config
        available = devices("cuda" if job.needs_gpu and config.train.device == "auto" else config.train.device)
        room = cpu_workers(sweep.header.data.size) if available == ["cpu"] else len(available)
        count = min(config.search.workers or room, len(sweep.spec.plan))
        self._threads = config.search.threads or max(1, cores() // count)
        self._job, self._claims, self._serials = job, Claims(sweep.store), itertools.count()
        self._context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
        self._errors, self._error_sink = self._context.Pipe(duplex=False)
        self._running: dict[BaseProcess, str] = {}
        self._sweep, self._idle_crashes = sweep, 0
        gc.freeze()  # Collections then skip the millions of objects that imports made, and leave their pages shared.
        gc.enable()
        for device in itertools.islice(itertools.cycle(available), count):
            self._start(device)

    def _start(self, device: str) -> None:
        owner = f"{self._job.machine}.{next(self._serials)}"
        arguments = (self._job, owner, device, self._threads, os.getpid(), self._error_sink)
        process = self._context.Process(target=_work, args=arguments, name=owner)
        process.start()
        self._running[process] = device

    def tend(self) -> bool:
        """Wait a moment and deal with workers that have ended. False when none is left."""
        wait([process.sentinel for process in self._running], POLL_SECONDS)
        ended = [process for process in self._running if process.exitcode is not None]
        if self._errors.poll():
            raise SweepError(self._errors.recv())
        for process in ended:
            device = self._running.pop(process)
            if process.exitcode:
                self._report_crash(process.name, process.exitcode)
                self._start(device)
        return bool(self._running)

    def _report_crash(self, owner: str, code: int) -> None:
        how = "Killed, perhaps for lack of memory" if code == -signal.SIGKILL else f"exit code {code}"
        print(f"worker {owner} crashed: {how}", flush=True)
        holders = [standing.holder for standing in self._claims.survey(self._sweep.pending()).values()]
        self._idle_crashes += owner not in holders
        self._claims.declare_ended(owner, how)
        if self._idle_crashes > MAX_CRASHES * (len(self._running) + 1):
            raise SweepError(f"Workers keep crashing outside any trial: {how}.")

    def stop(self) -> None:
        deadline = time.monotonic() + self._job.grace_seconds
        for process in self._running:
            process.terminate()
        for process in self._running:
            process.join(max(0, deadline - time.monotonic()))
            process.kill()
            process.join()


def _work(job: Job, owner: str, device: str, threads: int, parent: int, errors: Connection) -> None:
    stops: list[int] = []
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches us through the machine.
    signal.signal(signal.SIGTERM, lambda number, _: stops.append(number))
    keep_freed_memory()
    try:
        Worker(job, owner, claim_device(device, threads), lambda: bool(stops) or os.getppid() != parent).work()
    except Exception as error:  # Not a trial's: the disk, the store or the device has failed.
        errors.send(explain(error)[:2000])
        traceback.print_exc()
    else:
        if stops:  # If the signal came from outside, the machine must replace us and free our claim.
            sys.exit(128 + signal.SIGTERM)
