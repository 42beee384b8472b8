"""A worker process, from its start to its last word to the pool."""

import gc
import os
import signal
import sys
import threading
import time
import traceback
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from typing import Literal

from spotsweep.errors import DeviceFault, OutOfMemory, explain
from spotsweep.watchdog import Watchdog
from spotsweep.worker.config import WorkerConfig
from spotsweep.worker.resources import MAX_LANES, gpu_lanes, keep_freed_memory


@dataclass(frozen=True)
class Placement:
    """Where a worker process trains."""

    device: str
    threads: int
    lanes: int = 1  # The most trials at once. Only a CUDA device takes more than one.


@dataclass(frozen=True)
class Outcome:
    """Why a worker process ends. One that ends without sending this has crashed, whatever its exit code."""

    kind: Literal["drained", "crashed", "out of memory", "machine fault"]
    message: str = ""


def run_worker(
    job: WorkerConfig, owner: str, placement: Placement, watchdog: Watchdog, parent: int, pool: Connection
) -> None:
    """It stops at SIGTERM, or when its parent has gone. It never returns, since other lanes may be stuck."""
    stopping = threading.Event()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches us through the pool.
    signal.signal(signal.SIGTERM, lambda *_: stopping.set())
    threading.Thread(target=_follow_parent, args=(parent, stopping, job.grace_seconds), daemon=True).start()
    try:
        _work(job, owner, placement, watchdog, stopping)
        # If the signal came from outside, the pool must replace us and free our claims.
        outcome = Outcome("crashed", "it was sent SIGTERM") if stopping.is_set() else Outcome("drained")
    except DeviceFault as fault:
        outcome = Outcome("out of memory" if isinstance(fault, OutOfMemory) else "crashed", str(fault)[:2000])
    except Exception as error:
        traceback.print_exc()
        outcome = Outcome("machine fault", explain(error)[:2000])
    try:
        pool.send(outcome)
        sys.stdout.flush()
    finally:
        os._exit(0)


def _work(job: WorkerConfig, owner: str, placement: Placement, watchdog: Watchdog, stopping: threading.Event) -> None:
    import torch  # Only now: a pool that spawns its workers has no use for it.

    from spotsweep.training.device import claim_device
    from spotsweep.training.lanes import run_in_lanes
    from spotsweep.training.streams import CudaStream
    from spotsweep.worker.loop import Worker

    gc.freeze()  # Collections then skip the millions of objects that imports made.
    keep_freed_memory()
    device = claim_device(placement.device, placement.threads)
    worker = Worker(job, owner, device, stopping.is_set, watchdog)
    if device.type != "cuda":
        return worker.work()
    torch.cuda.synchronize()  # The images were copied on the default stream.
    count = min(placement.lanes, MAX_LANES)
    if not worker.sweep.spec.config.search.workers:
        count = min(count, gpu_lanes(worker.sweep.metadata.data.size, torch.cuda.mem_get_info(device)[0]))
    return run_in_lanes(worker.work, count, partial(CudaStream, device))


def _follow_parent(parent: int, stopping: threading.Event, grace_seconds: float) -> None:
    """An orphan that was stuck in a trial would hold the GPU, and the folder's lock, for ever."""
    while os.getppid() == parent:
        time.sleep(0.1)
    stopping.set()
    time.sleep(grace_seconds)
    os._exit(1)
