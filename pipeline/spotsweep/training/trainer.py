"""Training one network, epoch by epoch, in a way that can pause after any step and resume exactly."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from spotsweep.hashing import stable_seed
from spotsweep.spec.references import is_file_reference
from spotsweep.spec.resolve import ResolvedRecipe
from spotsweep.training import lanes
from spotsweep.training.context import Split, TrainingContext
from spotsweep.training.device import seed_device, seed_python
from spotsweep.training.early_stopping import best_epoch, has_stalled, leads_beyond_noise
from spotsweep.training.epoch import EpochPlan, plan_epoch
from spotsweep.training.features import FeatureCache, Features, can_reuse_features
from spotsweep.training.graph import GraphedStep
from spotsweep.training.images import Images, slice_batches, to_float
from spotsweep.training.network import Network
from spotsweep.training.optimizers import lr_factor, warmup_steps
from spotsweep.training.probe import LinearProbe, can_probe
from spotsweep.training.progress import TrainingProgress, epoch_record
from spotsweep.training.step import TrainStep
from spotsweep.watchdog import heartbeat

MAX_PROBE_IMAGES = 20_000  # Enough for a start.
SEED_MULTIPLIER = 0x9E3779B1  # Multiplicative hashing spreads the seeds of consecutive steps apart.


class Trainer:
    """Trains a recipe's network, and remembers the weights of its best epoch.

    `objective` scores validation logits, higher being better.
    """

    def __init__(
        self,
        recipe: ResolvedRecipe,
        context: TrainingContext,
        split: Split,
        seed: int,
        objective: Callable[[np.ndarray], float],
        log: Callable[[str], None] = print,
    ) -> None:
        self._recipe = recipe
        self._context = context
        self._seed = seed
        self._objective = objective
        self._log = log
        self._split = split
        self._device = context.images.device
        self._has_user_code = is_file_reference(recipe.model.name) or is_file_reference(recipe.optimizer.name)
        self._seed_generators(seed)
        self.network = Network(recipe, context.shape, context.files, seed).to(self._device)
        self._train_features, self._val_features = self._frozen_features()

        size = recipe.train.batch_size
        batch_slices = slice_batches(len(self._split.train), context.shape.chunk if size == "full" else size)
        self._plan = EpochPlan(self._train_features or context.images, batch_slices)
        self._step_sizes = [len(self._split.train)] if size == "full" else self._plan.batch_sizes
        self._steps = len(self._step_sizes)
        self._train_step = TrainStep(self.network, self._plan, context, log)

        self.progress = TrainingProgress()
        self.best_weights: dict[str, Tensor] = {}  # Those of `best_epoch`.
        self.best_logits = torch.empty(0)  # That epoch's validation logits.
        self._last_counts_as_best = split.epochs is not None

    @property
    def position(self) -> int:
        """The number of steps taken so far, over all epochs."""
        return len(self.progress.curve) * self._steps + self.progress.step

    @property
    def best_epoch(self) -> int:
        """The best epoch's index. Once training is done, that is the last, unless another leads beyond noise."""
        curve = self.progress.curve
        return len(curve) - 1 if self._last_counts_as_best else best_epoch(curve)

    @property
    def done(self) -> bool:
        """Whether training has diverged, run all its epochs or stopped early."""
        curve = self.progress.curve
        train = self._recipe.train
        if self.progress.diverged or len(curve) >= (self._split.epochs or train.epochs):
            return True
        if self._split.epochs:
            return False
        warmup = warmup_steps(self._recipe.optimizer, self._steps * train.epochs)
        warmup_epochs = math.ceil(warmup / self._steps)
        return train.patience is not None and has_stalled(curve, train.patience, warmup_epochs)

    def run_epoch(self, should_pause: Callable[[], bool]) -> bool:
        """Train until the epoch ends or `should_pause` says so. Return False if it has paused or diverged."""
        progress = self.progress
        began = time.monotonic()
        if self.position == 0 and not self._start_from_probe(should_pause):
            progress.seconds += time.monotonic() - began
            return False
        loss = self.train_steps(should_pause)
        lanes.wait_for_device()
        progress.loss = loss.item()
        progress.diverged = not math.isfinite(progress.loss)
        progress.seconds += time.monotonic() - began
        if progress.diverged or progress.step < self._steps:
            return False
        return self._validate()

    def train_steps(self, should_pause: Callable[[], bool]) -> Tensor:
        """Take steps without reading anything back from the device, and return the epoch's summed loss so far."""
        self.network.train()
        if self._graphed:
            self._graphed.check_attributes()
        batch_sizes = self._load_epoch()
        self._train_step.loss.fill_(self.progress.loss)
        while self.progress.step < self._steps:
            step_seed = (self._seed + self.position + 1) * SEED_MULTIPLIER % 2**32
            self._seed_generators(step_seed)
            self._take_step(batch_sizes)
            self.progress.step += 1
            heartbeat()
            lanes.count_step()
            if should_pause():
                break
        return self._train_step.loss

    def state_dict(self) -> dict[str, Any]:
        """Return all that is needed to resume. Its keys are stored in checkpoints, so they must not change."""
        return {
            "progress": asdict(self.progress),
            "network": self.network.trainable_part().state_dict(),
            "stepper": self._train_step.update.state_dict(),
            "kept": self.best_weights,
            "kept_logits": self.best_logits,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.progress = TrainingProgress(**state["progress"])
        self.best_weights = state["kept"]
        self.best_logits = state["kept_logits"]
        self.network.trainable_part().load_state_dict(state["network"])
        self._train_step.update.load_state_dict(state["stepper"])

    def _frozen_features(self) -> tuple[Features | None, Tensor | None]:
        """Return the backbone's features of the training and validation images, if they can be reused."""
        if not can_reuse_features(self.network, self._context):
            return None, None
        cache = FeatureCache(self.network, self._context)
        train = Features(cache, int(self._split.train.max()) + 1, self._recipe.augment, self._device)
        return train, cache.get(self._split.val).to(self._device)

    def _start_from_probe(self, should_pause: Callable[[], bool]) -> bool:
        """Fit the classifier as a probe if the recipe asks for that. Return False if `should_pause` came first."""
        if not self._recipe.model.probe:
            return True
        if not can_probe(self.network):
            self._log("starts from a random classifier, because a probe needs one linear layer.")
            return True
        rows = self._split.train[:MAX_PROBE_IMAGES]
        return LinearProbe(self.network, self._context).fit(rows, should_pause) is not None

    @cached_property
    def _graphed(self) -> GraphedStep | None:
        """The step on a batch of the usual size as a CUDA graph, where the recipe and the device allow one."""
        train = self._recipe.train
        update = self._train_step.update
        size = self._plan.batch_size
        stream = lanes.current_stream()
        if not (stream and train.cuda_graph and update.is_capturable and train.batch_size != "full"):
            return None
        step = partial(self._train_step.step, batch_sizes=[size], count=size)
        return GraphedStep(step, stream, [*self.network.modules(), *update.optimizers], self._log)

    def _take_step(self, batch_sizes: Iterator[int]) -> None:
        if self._recipe.train.batch_size == "full":
            self._train_step.step(batch_sizes, len(self._split.train))
            return
        size = next(batch_sizes)
        if size == self._plan.batch_size and self._graphed:
            self._graphed()
        else:
            self._train_step.step([size], size)

    def _load_epoch(self) -> Iterator[int]:
        epoch = len(self.progress.curve)
        seed = stable_seed(self._seed, "epoch", epoch)
        rows, augment_params = plan_epoch(self._recipe, self._context, self._split.train, seed)
        if self._train_features:
            rows = self._train_features.rows_of(rows, augment_params)
        lr_factors = [self._lr_factor(epoch * self._steps + step) for step in range(self._steps)]
        return self._plan.load(rows, augment_params, np.repeat(lr_factors, self._step_sizes), self.progress.step)

    def _seed_generators(self, seed: int) -> None:
        seed_device(self._device, seed)
        if self._has_user_code:
            seed_python(seed)

    def _lr_factor(self, position: int) -> float:
        return lr_factor(self._recipe.optimizer, position, self._steps * self._recipe.train.epochs)

    @torch.no_grad()
    def _validate(self) -> bool:
        """Score the epoch that has just ended and add it to the curve. Return False if the network has diverged."""
        progress = self.progress
        images = self._context.images
        rows = self._split.val
        began = time.monotonic()
        if self._val_features is not None:
            logits = self.network.eval().classifier()(self._val_features).cpu()
        else:
            logits = predict(self.network, images, rows)
        val_loss = self._context.mean_loss(logits, rows).item()
        if not (logits.isfinite().all() and math.isfinite(val_loss)):
            progress.diverged = True
            return False
        epoch = epoch_record(
            train_loss=progress.loss / len(self._split.train),
            val_loss=val_loss,
            objective_value=self._objective(logits.numpy()),
            lr=self._recipe.optimizer.lr * self._lr_factor(self.position - 1),
            seconds=progress.seconds + time.monotonic() - began,
        )
        self.progress = TrainingProgress(curve=[*progress.curve, epoch])
        self._update_best(logits)
        return True

    def _update_best(self, logits: Tensor) -> None:
        """Copy the weights if the epoch that gave these validation logits, the latest, is now the best."""
        latest = len(self.progress.curve) - 1
        if self.done and self.best_epoch < latest:
            self._last_counts_as_best = not leads_beyond_noise(
                self.best_logits.numpy(), logits.numpy(), self._objective
            )
        if self.best_epoch == latest:
            self.best_weights = self.network.trained_weights()
            self.best_logits = logits


@torch.no_grad()
def predict(network: Network, images: Images, rows: np.ndarray) -> Tensor:
    """Return the float32 logits of these rows, computed without noise or augmentation."""
    network.eval()
    batch_slices = images.chunks(len(rows))
    # Written in place: small results kept between large buffers fragment the heap by gigabytes.
    logits = torch.empty(len(rows), network.shape.classes, device=images.device)
    for batch, pixels in zip(batch_slices, images.batches(rows, batch_slices), strict=True):
        logits[batch] = network(to_float(pixels))
        heartbeat()
    lanes.wait_for_device()
    return logits.cpu()
