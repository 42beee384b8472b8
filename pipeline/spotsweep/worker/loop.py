"""The one worker loop: claim a task, work on it from its checkpoint, store what came of it, and tell the study."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache

import numpy as np
import torch

from spotsweep.data.dataset import Dataset
from spotsweep.data.folds import assign_folds
from spotsweep.search.searcher import open_searcher
from spotsweep.state import keys
from spotsweep.state.claims import MAX_CRASHES, Claims
from spotsweep.state.sweep import Sweep
from spotsweep.store import FolderStore
from spotsweep.training import lanes
from spotsweep.training.context import TrainingContext
from spotsweep.watchdog import Watchdog
from spotsweep.worker.config import WorkerConfig
from spotsweep.worker.faults import Failed
from spotsweep.worker.final import FinalTask
from spotsweep.worker.runner import Paused, TrialRunner, images_of
from spotsweep.worker.tasks import Task, TaskQueue
from spotsweep.worker.trial import TrialTask


class Worker:
    """One process's share of a sweep. Each of its lanes calls `work`, and they share the images."""

    def __init__(
        self,
        config: WorkerConfig,
        owner: str,
        device: torch.device,
        should_stop: Callable[[], bool],
        watchdog: Watchdog,
    ) -> None:
        self._config = config
        self._should_stop = should_stop
        self._watchdog = watchdog
        self.sweep = Sweep(config.open_store())
        self._searcher = open_searcher(self.sweep, config.storage_url)
        self._queue = TaskQueue(config, owner, self.sweep, self._searcher, should_stop)
        self._dataset = Dataset(self.sweep.metadata.data, config.data)
        self._context = TrainingContext(
            task=self.sweep.task,
            shape=self._dataset.summary.shape,
            images=images_of(self._dataset, ("train", "val"), device),
            train_count=self._dataset.summary.sizes["train"],
            folds=cache(lambda count: np.array(assign_folds(self.sweep.manifest, count, self.sweep.task.strata))),
            files=config.scratch / keys.FILES,
            scratch=config.scratch,
            feature_store=config.feature_store,
        )

    def work(self) -> None:
        """Work on tasks until told to stop, or until all that are left belong to other machines."""
        for task in self._queue:
            opened = self._open(task)
            try:
                self._check_crashes(task)
                with suppress(Paused):
                    opened.work()
            except Failed as error:
                opened.fail(str(error))

    def _open(self, task: Task) -> TrialTask | FinalTask:
        runner = TrialRunner(
            sweep=self.sweep,
            context=self._context,
            disk=FolderStore(self._config.disk),
            watchdog=self._watchdog,
            should_stop=lambda: self._should_stop() or (task.is_trial and self._config.is_wrapping_up()),
            is_trial=task.is_trial,
            allows_graphs=self.sweep.spec.allows_graphs and not task.is_suspect,
        )
        if not isinstance(task.subject, int):
            return FinalTask(task.subject, runner, self._dataset)
        may_have_begun = task.status.attempts or self.sweep.spec.is_probe(task.subject)
        earlier = self.sweep.trials().get(task.subject) if may_have_begun else None
        return TrialTask(task.subject, runner, self._searcher, earlier)

    def _check_crashes(self, task: Task) -> None:
        """Fail a task that has crashed its worker too often.

        In a lane, the first crash does not count: another lane's trial, or the CUDA graph, may have caused it.
        """
        crashed = task.status.crashed[1:] if lanes.current_stream() else task.status.crashed
        if len(crashed) >= MAX_CRASHES:
            how = Claims(self.sweep.store).how_ended(crashed[-1])
            raise Failed(f"its worker crashed {MAX_CRASHES} times: {how}")
        if task.is_suspect and lanes.current_stream():
            print(f"{task.name} was in a process that crashed, and now runs alone and eagerly.", flush=True)
