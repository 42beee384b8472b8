"""Driving a trainer to its end from its last checkpoint, for trials and finals alike."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from spotsweep.data.dataset import Dataset
from spotsweep.errors import blaming_the_machine
from spotsweep.hashing import stable_seed
from spotsweep.spec.resolve import ResolvedRecipe
from spotsweep.state.sweep import Sweep
from spotsweep.store import Store
from spotsweep.training import lanes
from spotsweep.training.checkpoint import pack
from spotsweep.training.context import Split, TrainingContext
from spotsweep.training.device import free_gpu_memory
from spotsweep.training.images import Images
from spotsweep.training.probe import ProbeTrainer
from spotsweep.training.trainer import Trainer
from spotsweep.watchdog import Watchdog
from spotsweep.worker.checkpoints import Checkpoints
from spotsweep.worker.faults import blaming_the_recipe

AnyTrainer = Trainer | ProbeTrainer


class Paused(Exception):
    """Training was asked to stop, and has saved a checkpoint."""


def log_line(text: str) -> None:
    """Print a line to the machine's log in one write, so that the lines of several workers do not mix."""
    print(f"{text}\n", end="", flush=True)


def images_of(dataset: Dataset, splits: tuple[str, ...], device: torch.device) -> Images:
    with blaming_the_machine():
        pixels = dataset.array("images", *splits)
        labels = dataset.array("labels", *splits)
    return Images(pixels, labels, device)


@dataclass(frozen=True, kw_only=True)
class TrialRunner:
    """Trains the networks of one task, with checkpoints, under the watchdog and in its lane's turns."""

    sweep: Sweep
    context: TrainingContext
    disk: Store
    watchdog: Watchdog
    should_stop: Callable[[], bool]
    is_trial: bool
    allows_graphs: bool

    def objective_on(self, recipe: ResolvedRecipe, val_rows: np.ndarray) -> Callable[[np.ndarray], float]:
        """Return a function that gives the objective value of a network's outputs for these rows."""
        targets = self.context.images.labels[val_rows]
        objective = self.sweep.metadata.objective
        return partial(self.sweep.task.objective_value, objective, targets=targets, balance=recipe.balance)

    def is_stopping(self) -> bool:
        """Ask `should_stop` from within `computing`, where an error of the store would count as the recipe's."""
        with blaming_the_machine():
            return self.should_stop()

    def checkpoints(self, name: str) -> Checkpoints:
        return Checkpoints(name, self.disk, self.sweep.store)

    def seed(self, repeat: int) -> int:
        """Return a repeat's seed. It is the same for every trial, so that trials differ by their settings alone."""
        return stable_seed(self.sweep.spec.config.seed, "repeat", repeat)

    @contextmanager
    def computing(self) -> Iterator[None]:
        """Wrap all that runs the model or touches the device. Reads and writes of the store must not be wrapped."""
        with lanes.turn(), self.watchdog.watching(is_trial=self.is_trial), blaming_the_recipe():
            yield

    def fit(
        self,
        name: str,
        recipe: ResolvedRecipe,
        split: Split,
        seed: int,
        should_prune: Callable[[AnyTrainer], bool] = lambda _: False,
        on_saved: Callable[[AnyTrainer], None] = lambda _: None,
        title: str | None = None,
    ) -> AnyTrainer:
        """Train from the last checkpoint until the trainer is done or pruned. If told to stop, raise Paused.

        The log calls the network by its `title`, or else by the `name` of its checkpoints.
        """
        checkpoints = self.checkpoints(name)
        trainer = self._resume(name, recipe, split, seed)

        def should_pause() -> bool:
            return self.is_stopping() or checkpoints.due()

        while True:
            epochs_before = len(trainer.progress.curve)
            with self.computing():
                ended_epoch = trainer.run_epoch(should_pause)
            if len(trainer.progress.curve) > epochs_before:
                self._log_epoch(title or name, trainer)
            if trainer.done or (ended_epoch and should_prune(trainer)):
                return trainer
            stopping = self.should_stop()
            if stopping or checkpoints.due(at_epoch_end=ended_epoch):
                checkpoints.save(trainer.position, partial(self._packed, trainer), everywhere=stopping)
                on_saved(trainer)
            if stopping:
                raise Paused

    def _log_epoch(self, title: str, trainer: AnyTrainer) -> None:
        objective = self.sweep.metadata.objective
        curve = trainer.progress.curve
        epoch = curve[-1]
        values = {"train_loss": epoch["train_loss"], "val_loss": epoch["val_loss"]}
        values[f"val_{objective.metric}"] = objective.sign * epoch["merit"]
        measured = " ".join(f"{key}={value:.4f}" for key, value in values.items())
        log_line(f"{title} epoch {len(curve)}: {measured} lr={epoch['lr']:.3g} ({epoch['seconds']:.1f} s)")

    def _resume(self, name: str, recipe: ResolvedRecipe, split: Split, seed: int) -> AnyTrainer:
        def log(message: str) -> None:
            log_line(f"{name} {message}")

        if not self.allows_graphs:
            eager = recipe.train.model_copy(update={"cuda_graph": False})
            recipe = recipe.model_copy(update={"train": eager})
        state = self.checkpoints(name).load()
        with self.computing():
            free_gpu_memory()
            objective = self.objective_on(recipe, split.val)
            trainer: AnyTrainer
            if recipe.model.is_probe_only:
                trainer = ProbeTrainer(recipe, self.context, split, seed, objective)
            else:
                trainer = Trainer(recipe, self.context, split, seed, objective, log)
            if state:
                trainer.load_state_dict(state)
                log(f"resumes at step {trainer.position}.")
        return trainer

    def _packed(self, trainer: AnyTrainer) -> bytes:
        with self.computing():
            return pack(trainer.state_dict())
