"""Driving a run to its end from its last checkpoint, for trials and finals alike."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from spotsweep.data.dataset import Dataset
from spotsweep.errors import blaming_the_machine
from spotsweep.hashing import stable_seed
from spotsweep.scoring.decision import Scorer
from spotsweep.spec.resolve import ResolvedRecipe
from spotsweep.state.sweep import Sweep
from spotsweep.store import Store
from spotsweep.training import lanes
from spotsweep.training.checkpoint import pack
from spotsweep.training.device import free_gpu_memory
from spotsweep.training.images import Images
from spotsweep.training.trainer import Trainer, TrainingContext
from spotsweep.watchdog import Watchdog
from spotsweep.worker.checkpoints import Checkpoints
from spotsweep.worker.faults import blaming_the_recipe


class Paused(Exception):
    """The run was asked to stop, and has saved its place."""


def images_of(dataset: Dataset, split: str, device: torch.device) -> Images:
    with blaming_the_machine():
        pixels, labels = dataset.array("images", split), dataset.array("labels", split)
    return Images(pixels, labels, device)


@dataclass(frozen=True, kw_only=True)
class TrialRunner:
    """What one task trains with."""

    sweep: Sweep
    context: TrainingContext
    disk: Store
    watchdog: Watchdog
    should_stop: Callable[[], bool]
    is_trial: bool
    allows_graphs: bool

    def scorer_for(self, recipe: ResolvedRecipe) -> Scorer:
        header = self.sweep.metadata
        return Scorer(header.objective, header.data.counts["train"], recipe.balance, self.context.val.labels)

    def checkpoints(self, name: str) -> Checkpoints:
        return Checkpoints(name, self.disk, self.sweep.store)

    def seed(self, repeat: int) -> int:
        """It is the same for every trial, so that trials differ by their settings alone."""
        return stable_seed(self.sweep.spec.config.seed, "repeat", repeat)

    @contextmanager
    def computing(self) -> Iterator[None]:
        """For all that runs the model or touches the device. Reads and writes of the store stay outside it."""
        with lanes.turn(), self.watchdog.watching(is_trial=self.is_trial), blaming_the_recipe():
            yield

    def fit(
        self,
        name: str,
        recipe: ResolvedRecipe,
        seed: int,
        *,
        rows: np.ndarray | None = None,
        should_prune: Callable[[Trainer], bool] = lambda _: False,
        on_saved: Callable[[Trainer], None] = lambda _: None,
    ) -> Trainer:
        """The run, once it is done or pruned."""
        checkpoints = self.checkpoints(name)
        run = self._resume(name, recipe, seed, rows)

        def should_pause() -> bool:
            with blaming_the_machine():
                return self.should_stop() or checkpoints.due()

        while True:
            with self.computing():
                ended_epoch = run.run_epoch(should_pause)
            if run.done or (ended_epoch and should_prune(run)):
                return run
            if (stopping := self.should_stop()) or checkpoints.due(at_epoch_end=ended_epoch):
                checkpoints.save(run.position, partial(self._packed, run), everywhere=stopping)
                on_saved(run)
            if stopping:
                raise Paused

    def _resume(self, name: str, recipe: ResolvedRecipe, seed: int, rows: np.ndarray | None) -> Trainer:
        def log(news: str) -> None:
            print(f"{name} {news}", flush=True)

        if not self.allows_graphs:
            recipe = recipe.model_copy(update={"train": recipe.train.model_copy(update={"cuda_graph": False})})
        state = self.checkpoints(name).load()
        with self.computing():
            free_gpu_memory()
            run = Trainer(recipe, self.context, seed, self.scorer_for(recipe).objective_value, rows, log)
            if state:
                run.load_state_dict(state)
                log(f"resumes at step {run.position}.")
        return run

    def _packed(self, run: Trainer) -> bytes:
        with self.computing():
            return pack(run.state_dict())
