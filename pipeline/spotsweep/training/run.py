"""Training one network, epoch by epoch, in a way that can pause after any step and resume exactly."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from spotsweep.hashing import stable_seed
from spotsweep.spec.recipe import Augment, Recipe
from spotsweep.spec.references import is_file_reference
from spotsweep.spec.shape import Shape
from spotsweep.training import lanes
from spotsweep.training.device import seed_device, seed_python
from spotsweep.training.epoch import EpochPlan, plan_epoch
from spotsweep.training.features import Features, can_reuse_features
from spotsweep.training.graph import GraphedStep
from spotsweep.training.images import Images, cut, to_float
from spotsweep.training.network import Network
from spotsweep.training.optimizers import lr_factor, warmup_steps
from spotsweep.training.stepper import Stepper
from spotsweep.training.stopping import best_epoch, has_stalled, leads_beyond_noise
from spotsweep.watchdog import heartbeat

SMALL_DATA = 5_000


@dataclass(frozen=True)
class Bench:
    """What all the runs of a worker share."""

    shape: Shape
    train: Images
    val: Images
    files: Path  # The user's code and pretrained weights.
    scratch: Path


@dataclass
class Progress:
    step: int = 0  # Within the epoch.
    loss: float = 0.0  # Summed over the epoch so far.
    seconds: float = 0.0
    curve: list[dict[str, float]] = field(default_factory=list)
    diverged: bool = False


class Run:
    """`merit` scores validation logits, higher being better. `rows` picks the training images."""

    def __init__(
        self,
        recipe: Recipe,
        bench: Bench,
        seed: int,
        merit: Callable[[np.ndarray], float],
        rows: np.ndarray | None = None,
        log: Callable[[str], None] = print,
    ) -> None:
        self._recipe, self._bench, self._seed, self._merit = recipe, bench, seed, merit
        self._rows = np.arange(len(bench.train)) if rows is None else rows
        self._device = bench.train.device
        self._has_user_code = is_file_reference(recipe.model.name) or is_file_reference(recipe.optimizer.name)
        self._seed_generators(seed)
        self.network = Network(recipe, bench.shape, bench.files, seed).to(self._device)
        self._train_features = self._val_features = None
        if can_reuse_features(self.network, bench.train):
            self._train_features = Features(self.network, bench.train, recipe.augment, bench.scratch / "features-train")
            self._val_features = Features(self.network, bench.val, Augment(), bench.scratch / "features-val")

        size = recipe.train.batch_size or (32 if recipe.model.is_pretrained or len(self._rows) < SMALL_DATA else 128)
        batch_slices = cut(len(self._rows), bench.shape.chunk if size == "full" else size)
        self._plan = EpochPlan(self._train_features or bench.train, batch_slices)
        self._step_sizes = [len(self._rows)] if size == "full" else self._plan.batch_sizes
        self._steps = len(self._step_sizes)
        self._stepper = Stepper(self.network, self._plan, bench.files, log)
        self._log = log

        self.progress = Progress()
        self.kept: dict[str, Tensor] = {}  # The best epoch's weights; in the end, the last's if it is as good.
        self.kept_logits = torch.empty(0)  # And its validation logits.
        self._keeps_last = False

    @cached_property
    def _graphed(self) -> GraphedStep | None:
        """The step on a batch of the usual size as a CUDA graph, where the recipe and the device allow one."""
        train, update, size = self._recipe.train, self._stepper.update, self._plan.batch_size
        stream = lanes.current_stream()
        if not (stream and train.cuda_graph and update.is_capturable and train.batch_size != "full"):
            return None
        step = partial(self._stepper.step, [size], size)
        return GraphedStep(step, stream, [*self.network.modules(), *update.optimizers], self._log)

    @property
    def position(self) -> int:
        return len(self.progress.curve) * self._steps + self.progress.step

    @property
    def best(self) -> int:
        """The kept epoch's index."""
        curve = self.progress.curve
        return len(curve) - 1 if self._keeps_last else best_epoch(curve)

    @property
    def done(self) -> bool:
        curve, train = self.progress.curve, self._recipe.train
        if self.progress.diverged or len(curve) >= train.epochs:
            return True
        warmup_epochs = math.ceil(warmup_steps(self._recipe.optimizer, self._steps * train.epochs) / self._steps)
        return train.patience is not None and has_stalled(curve, train.patience, warmup_epochs)

    def advance(self, should_pause: Callable[[], bool]) -> bool:
        """Train until the epoch ends, and return True, or until asked to pause."""
        progress, began = self.progress, time.monotonic()
        loss = self.descend(should_pause)
        lanes.drain()
        progress.loss = loss.item()
        progress.diverged = not math.isfinite(progress.loss)
        progress.seconds += time.monotonic() - began
        if progress.diverged or progress.step < self._steps:
            return False
        return self._validate()

    def descend(self, should_pause: Callable[[], bool]) -> Tensor:
        """Take steps without reading anything back from the device. Returns the epoch's summed loss so far."""
        self.network.train()
        if self._graphed:
            self._graphed.check_attributes()
        batches = self._load_epoch()
        self._stepper.loss.fill_(self.progress.loss)
        while self.progress.step < self._steps:
            self._seed_generators((self._seed + self.position + 1) * 0x9E3779B1 % 2**32)
            self._take_step(batches)
            self.progress.step += 1
            heartbeat()
            lanes.count_step()
            if should_pause():
                break
        return self._stepper.loss

    def _take_step(self, batches: Iterator[int]) -> None:
        if self._recipe.train.batch_size == "full":
            self._stepper.step(batches, len(self._rows))
        elif (size := next(batches)) == self._plan.batch_size and self._graphed:
            self._graphed()
        else:
            self._stepper.step([size], size)

    def _load_epoch(self) -> Iterator[int]:
        epoch = len(self.progress.curve)
        seed = stable_seed(self._seed, "epoch", epoch)
        rows, draws = plan_epoch(self._recipe, self._bench.shape, self._bench.train.labels, self._rows, seed)
        if self._train_features:
            rows = self._train_features.rows_of(rows, draws)
        lr_factors = [self._lr_factor(epoch * self._steps + step) for step in range(self._steps)]
        return self._plan.load(rows, draws, np.repeat(lr_factors, self._step_sizes), self.progress.step)

    def _seed_generators(self, seed: int) -> None:
        seed_device(self._device, seed)
        if self._has_user_code:
            seed_python(seed)

    def _lr_factor(self, position: int) -> float:
        return lr_factor(self._recipe.optimizer, position, self._steps * self._recipe.train.epochs)

    @torch.no_grad()
    def _validate(self) -> bool:
        progress, val, began = self.progress, self._bench.val, time.monotonic()
        if self._val_features:
            logits = self.network.eval().classifier()(self._val_features.table).cpu()
        else:
            logits = predict(self.network, val, np.arange(len(val)))
        val_loss = F.cross_entropy(logits, torch.from_numpy(val.labels)).item()
        if not (logits.isfinite().all() and math.isfinite(val_loss)):
            progress.diverged = True
            return False
        epoch = {
            "train_loss": progress.loss / len(self._rows),
            "val_loss": val_loss,
            "merit": self._merit(logits.numpy()),
            "lr": self._recipe.lr * self._lr_factor(self.position - 1),
            "seconds": progress.seconds + time.monotonic() - began,
            "time": time.time(),
        }
        self.progress = Progress(curve=[*progress.curve, epoch])
        if self.done and self.best < len(progress.curve):
            self._keeps_last = not leads_beyond_noise(self.kept_logits.numpy(), logits.numpy(), self._merit)
        if self.best == len(progress.curve):
            self.kept = {key: value.to("cpu", copy=True) for key, value in self.network.trained().state_dict().items()}
            self.kept_logits = logits
        return True

    def state_dict(self) -> dict[str, Any]:
        return {
            "progress": asdict(self.progress),
            "network": self.network.trained().state_dict(),
            "stepper": self._stepper.update.state_dict(),
            "kept": self.kept,
            "kept_logits": self.kept_logits,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.progress, self.kept, self.kept_logits = Progress(**state["progress"]), state["kept"], state["kept_logits"]
        self.network.trained().load_state_dict(state["network"])
        self._stepper.update.load_state_dict(state["stepper"])


@torch.no_grad()
def predict(network: Network, images: Images, rows: np.ndarray) -> Tensor:
    """Logits in float32, without noise or augmentation."""
    network.eval()
    cuts = images.chunks(len(rows))
    # Written in place: small results kept between large buffers fragment the heap by gigabytes.
    logits = torch.empty(len(rows), network.shape.classes, device=images.device)
    for part, pixels in zip(cuts, images.batches(rows, cuts), strict=True):
        logits[part] = network(to_float(pixels))
        heartbeat()
    lanes.drain()
    return logits.cpu()
