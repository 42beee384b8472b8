"""The one worker loop: claim a task, work on it from its checkpoint, store what came of it, and tell the study."""

import gc
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import torch

from spotsweep.data.dataset import Dataset
from spotsweep.locks import holding
from spotsweep.records import Final
from spotsweep.search.claims import MAX_CRASHES, Claims, Standing, machine_of
from spotsweep.search.final import FinalTask
from spotsweep.search.fitting import Failed, Fitter, OutOfMemory, Paused, images_of
from spotsweep.search.job import Job
from spotsweep.search.strategy import open_strategy
from spotsweep.search.trial import TrialTask
from spotsweep.store import FolderStore
from spotsweep.sweep import Sweep
from spotsweep.training.run import Bench

MAX_IDLE_SECONDS = 2.0


class Worker:
    def __init__(self, job: Job, owner: str, device: torch.device, should_stop: Callable[[], bool]) -> None:
        self._job, self._owner, self._should_stop = job, owner, should_stop
        self._sweep = Sweep(job.open_store())
        self._claims, self._strategy = Claims(self._sweep.store), open_strategy(self._sweep, job.storage_url)
        self._dataset = Dataset(self._sweep.header.data, job.data)
        train, val = (images_of(self._dataset, split, device) for split in ("train", "val"))
        bench = Bench(self._dataset.summary.shape, train, val, job.scratch / "files", job.scratch)
        self._fitter = Fitter(self._sweep, bench, FolderStore(job.disk))
        self._device_lock = job.scratch / f"{device}.lock"

    def work(self) -> None:
        """Until told to stop, or until all that is left belongs to other machines."""
        idle_since = time.monotonic()
        while not self._should_stop():
            pending = self._sweep.pending(wrapping_up=self._is_wrapping_up())
            self._strategy.tell(self._sweep.trials(), self._sweep.header.objective.sign)
            standings = self._claims.survey(pending)
            free = (name for name, standing in standings.items() if not standing.holder)
            if name := next((name for name in free if self._claims.take(name, standings[name], self._owner)), None):
                with suppress(Paused):
                    self._do(name, pending[name], standings[name])
                idle_since = time.monotonic()
            elif any(machine_of(each.holder or self._owner) == self._job.machine for each in standings.values()):
                # A sibling may crash, or end the last trial and leave finals to share.
                time.sleep(min(0.05 + (time.monotonic() - idle_since) / 20, MAX_IDLE_SECONDS))
            elif self._sweep.pending(wrapping_up=self._is_wrapping_up()).keys() == pending.keys():
                return

    def _is_wrapping_up(self) -> bool:
        return time.time() >= self._job.wrap_up_at

    def _do(self, name: str, what: int | Final, standing: Standing) -> None:
        if standing.attempts and name not in self._sweep.pending(wrapping_up=isinstance(what, Final)):
            return None  # Its last owner finished it, and ended, between our two looks.

        def should_stop() -> bool:
            return self._should_stop() or (isinstance(what, int) and self._is_wrapping_up())

        task: TrialTask | FinalTask
        if isinstance(what, int):
            earlier = self._sweep.trials().get(what) if standing.attempts else None
            task = TrialTask(what, self._fitter, self._strategy, earlier)
        else:
            task = FinalTask(what, self._fitter, self._dataset)
        try:
            if len(standing.crashed) >= MAX_CRASHES:
                raise Failed(f"its worker crashed {MAX_CRASHES} times: {self._claims.how_ended(standing.crashed[-1])}")
            with suppress(OutOfMemory), _using(self._device_lock, shared=True):
                return task.work(should_stop)
            print(f"{name} ran out of GPU memory; trying again with the GPU to itself.", flush=True)
            with _using(self._device_lock, shared=False):
                return task.work(should_stop)
        except Failed as error:
            return task.fail(str(error))


@contextmanager
def _using(device_lock: Path, *, shared: bool) -> Iterator[None]:
    """Share a device, or have it alone. Whoever waits to have it alone holds the queue, so that its turn comes."""
    _free_gpu_memory()
    with ExitStack() as stack:
        with holding(device_lock.with_suffix(".queue")):
            stack.enter_context(holding(device_lock, shared=shared))
        stack.callback(_free_gpu_memory)
        yield


def _free_gpu_memory() -> None:
    if torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()
