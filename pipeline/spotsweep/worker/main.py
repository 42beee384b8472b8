"""Filling a machine with workers."""

import gc
import sys
from collections import Counter
from collections.abc import Callable
from itertools import cycle, islice
from typing import Literal

import torch._dynamo  # noqa: F401  Every optimizer imports it. Here that happens once, before the fork.

import spotsweep.worker.loop  # noqa: F401  Likewise.
from spotsweep.state import keys
from spotsweep.state.sweep import Sweep
from spotsweep.store import FolderStore, copy_folder
from spotsweep.training.device import devices
from spotsweep.worker.config import WorkerConfig
from spotsweep.worker.pool import Pool, share_of_tasks
from spotsweep.worker.process import Placement
from spotsweep.worker.resources import cores, cpu_workers

Ending = Literal["drained", "stopped", "deadline"]


def run_machine(config: WorkerConfig, should_stop: Callable[[], bool]) -> Ending:
    """Run this machine's workers, and return why they ended. This forks, so call it from a process with one thread."""
    sweep = Sweep(config.open_store())
    config.scratch.mkdir(parents=True, exist_ok=True)
    copy_folder(sweep.store, FolderStore(config.scratch), keys.FILES)
    wanted = sweep.spec.config.train.device
    available = devices("cuda" if config.needs_gpu and wanted == "auto" else wanted)
    gc.freeze()  # Collections then leave the pages of what was imported shared between the workers.
    gc.enable()
    pool = Pool(config, sweep, "fork" if sys.platform == "linux" else "spawn")
    placements = place_workers(sweep, available, config.machine_count)
    if not pool.run(placements, should_stop):
        return "stopped"
    return "deadline" if config.is_wrapping_up() else "drained"


def place_workers(sweep: Sweep, available: list[str], machine_count: int) -> list[Placement]:
    """Plan one process for each GPU, whose lanes share its trials, or on other devices one process for each trial."""
    search = sweep.spec.config.search
    if available[0].startswith("cuda"):
        trials_at_once = search.workers or share_of_tasks(sweep, machine_count)
        lanes_per_gpu = Counter(islice(cycle(available), trials_at_once))
        workers = list(lanes_per_gpu.items())
    else:
        # Probes run one at a time, so they need all the cores in one process.
        room = cpu_workers(sweep.metadata.data.size) if available == ["cpu"] and not sweep.spec.backbones else 1
        count = min(search.workers or room, len(sweep.spec.plan))
        workers = [(available[0], 1)] * count
    threads = search.threads or max(1, cores() // len(workers))
    return [Placement(device, threads, lanes) for device, lanes in workers]
