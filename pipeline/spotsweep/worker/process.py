"""A worker process, from its start to the outcome that it sends to the pool."""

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

MAX_MESSAGE_LENGTH = 2000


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
    config: WorkerConfig, owner: str, placement: Placement, watchdog: Watchdog, parent: int, pool: Connection
) -> None:
    """Work until no task is left, SIGTERM comes or the parent has gone.

    This exits the process instead of returning, since other lanes may be stuck.
    """
    stopping = threading.Event()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches us through the pool.
    signal.signal(signal.SIGTERM, lambda *_: stopping.set())
    threading.Thread(target=_follow_parent, args=(parent, stopping, config.grace_seconds), daemon=True).start()
    try:
        _work(config, owner, placement, watchdog, stopping)
        # If the signal did not come from the pool, the pool must replace us and free our claims.
        outcome = Outcome("crashed", "it was sent SIGTERM") if stopping.is_set() else Outcome("drained")
    except DeviceFault as fault:
        message = str(fault)[:MAX_MESSAGE_LENGTH]
        outcome = Outcome("out of memory" if isinstance(fault, OutOfMemory) else "crashed", message)
    except Exception as error:
        traceback.print_exc()
        outcome = Outcome("machine fault", explain(error)[:MAX_MESSAGE_LENGTH])
    try:
        pool.send(outcome)
        sys.stdout.flush()
    finally:
        os._exit(0)


def _work(
    config: WorkerConfig, owner: str, placement: Placement, watchdog: Watchdog, stopping: threading.Event
) -> None:
    import torch  # Only now: a pool that spawns its workers has no use for it.

    from spotsweep.training.device import claim_device
    from spotsweep.training.lanes import run_in_lanes
    from spotsweep.training.streams import CudaStream
    from spotsweep.worker.loop import Worker

    gc.freeze()  # Collections then skip the millions of objects that imports made.
    keep_freed_memory()
    device = claim_device(placement.device, placement.threads)
    worker = Worker(config, owner, device, stopping.is_set, watchdog)
    if device.type != "cuda":
        worker.work()
        return
    torch.cuda.synchronize()  # The images were copied on the default stream.
    count = min(placement.lanes, MAX_LANES)
    if not worker.sweep.spec.config.search.workers:
        image_size = worker.sweep.metadata.data.size
        free_bytes, _ = torch.cuda.mem_get_info(device)
        count = min(count, gpu_lanes(image_size, free_bytes))
    run_in_lanes(worker.work, count, partial(CudaStream, device))


def _follow_parent(parent: int, stopping: threading.Event, grace_seconds: float) -> None:
    """Exit once the parent has gone. An orphan stuck in a trial would hold the GPU and the folder's lock for ever."""
    while os.getppid() == parent:
        time.sleep(0.1)
    stopping.set()
    time.sleep(grace_seconds)
    os._exit(1)
