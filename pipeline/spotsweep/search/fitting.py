"""Driving a run to its end from its last checkpoint, for trials and finals alike."""

import errno
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch

from spotsweep.data.dataset import Dataset
from spotsweep.errors import DISK_FULL, explain
from spotsweep.evaluation.decision import Judge
from spotsweep.search.checkpoints import Checkpoints
from spotsweep.spec.recipe import Recipe
from spotsweep.store import Store
from spotsweep.sweep import Sweep
from spotsweep.training.images import Images
from spotsweep.training.run import Bench, Run


class Paused(Exception):
    """The run was asked to stop, and has saved its place."""


class Failed(Exception):
    """The recipe or the user's code is at fault, rather than the machine or the store."""


class OutOfMemory(Failed):
    pass


@contextmanager
def blaming_the_recipe() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        advice = "Lower train.batch_size or data.image_size, or use a larger GPU."
        raise OutOfMemory(f"out of GPU memory. {advice}") from None
    except (Exception, SystemExit) as error:
        if isinstance(error, OSError) and error.errno in (*DISK_FULL, errno.EIO):
            raise
        traceback.print_exc()
        raise Failed(explain(error)) from None


def images_of(dataset: Dataset, split: str, device: torch.device) -> Images:
    return Images(dataset.array("images", split), dataset.array("labels", split), device)


@dataclass(frozen=True)
class Fitter:
    sweep: Sweep
    bench: Bench
    disk: Store

    def judge(self, recipe: Recipe) -> Judge:
        header = self.sweep.header
        return Judge(header.objective, header.data.counts["train"], recipe.balance, self.bench.val.labels)

    def checkpoints(self, name: str) -> Checkpoints:
        return Checkpoints(name, self.disk, self.sweep.store)

    def fit(
        self,
        name: str,
        recipe: Recipe,
        seed: int,
        should_stop: Callable[[], bool],
        *,
        rows: np.ndarray | None = None,
        should_prune: Callable[[Run], bool] = lambda _: False,
        on_saved: Callable[[Run], None] = lambda _: None,
    ) -> Run:
        """The run, once it is done or pruned."""
        judge, checkpoints = self.judge(recipe), self.checkpoints(name)
        state = checkpoints.load()
        with blaming_the_recipe():
            run = Run(recipe, self.bench, seed, judge.merit, rows)
            if state:
                run.load_state_dict(state)
                print(f"{name} resumes at step {run.position}.", flush=True)
        while True:
            with blaming_the_recipe():
                ended_epoch = run.advance(lambda: should_stop() or checkpoints.due())
            if run.done or (ended_epoch and should_prune(run)):
                return run
            if (stopping := should_stop()) or checkpoints.due(at_epoch_end=ended_epoch):
                checkpoints.save(run.position, run.state_dict(), everywhere=stopping)
                on_saved(run)
            if stopping:
                raise Paused
