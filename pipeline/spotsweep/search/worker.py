"""The one worker loop: claim a task, work on it from its checkpoint, store what came of it, and tell the study."""

from collections.abc import Callable
from contextlib import suppress

import torch

from spotsweep.data.dataset import Dataset
from spotsweep.search.blame import Failed
from spotsweep.search.claims import MAX_CRASHES, Claims
from spotsweep.search.final import FinalTask
from spotsweep.search.fitting import Fitter, Paused, images_of
from spotsweep.search.job import Job
from spotsweep.search.strategy import open_strategy
from spotsweep.search.tasks import Task, TaskQueue
from spotsweep.search.trial import TrialTask
from spotsweep.store import FolderStore
from spotsweep.sweep import Sweep
from spotsweep.training import lanes
from spotsweep.training.run import Bench
from spotsweep.watchdog import Watchdog


class Worker:
    """One process's share of a sweep. Each of its lanes calls `work`, and they share the images."""

    def __init__(
        self, job: Job, owner: str, device: torch.device, should_stop: Callable[[], bool], watchdog: Watchdog
    ) -> None:
        self._job = job
        self._should_stop = should_stop
        self._watchdog = watchdog
        self.sweep = Sweep(job.open_store())
        self._strategy = open_strategy(self.sweep, job.storage_url)
        self._queue = TaskQueue(job, owner, self.sweep, self._strategy, should_stop)
        self._dataset = Dataset(self.sweep.header.data, job.data)
        train, val = (images_of(self._dataset, split, device) for split in ("train", "val"))
        self._bench = Bench(self._dataset.summary.shape, train, val, job.scratch / "files", job.scratch)

    def work(self) -> None:
        """Until told to stop, or until all that is left belongs to other machines."""
        for task in self._queue:
            runner = self._runner(task)
            try:
                self._check_crashes(task)
                with suppress(Paused):
                    runner.work()
            except Failed as error:
                runner.fail(str(error))

    def _runner(self, task: Task) -> TrialTask | FinalTask:
        fitter = Fitter(
            sweep=self.sweep,
            bench=self._bench,
            disk=FolderStore(self._job.disk),
            watchdog=self._watchdog,
            should_stop=lambda: self._should_stop() or (task.is_trial and self._job.is_wrapping_up()),
            is_trial=task.is_trial,
            allows_graphs=self.sweep.spec.allows_graphs and not task.is_suspect,
        )
        if not isinstance(task.subject, int):
            return FinalTask(task.subject, fitter, self._dataset)
        earlier = self.sweep.trials().get(task.subject) if task.standing.attempts else None
        return TrialTask(task.subject, fitter, self._strategy, earlier)

    def _check_crashes(self, task: Task) -> None:
        """In a lane, the first crash does not count: a neighbour, or the graph, may have caused it."""
        crashed = task.standing.crashed[1:] if lanes.current_stream() else task.standing.crashed
        if len(crashed) >= MAX_CRASHES:
            how = Claims(self.sweep.store).how_ended(crashed[-1])
            raise Failed(f"its worker crashed {MAX_CRASHES} times: {how}")
        if task.is_suspect and lanes.current_stream():
            print(f"{task.name} was in a process that crashed, and now runs alone and eagerly.", flush=True)
