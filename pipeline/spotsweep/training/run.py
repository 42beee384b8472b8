"""Training one network, epoch by epoch, in a way that can pause after any step and resume exactly."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from spotsweep.hashing import stable_seed
from spotsweep.spec.recipe import Augment, Recipe
from spotsweep.spec.shape import Shape
from spotsweep.training.device import seed_device
from spotsweep.training.epoch import plan_epoch
from spotsweep.training.features import Features, can_reuse_features
from spotsweep.training.images import Images, cut, to_float
from spotsweep.training.network import Network
from spotsweep.training.optimizers import lr_factor
from spotsweep.training.stepper import Chunk, Stepper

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
    ) -> None:
        self._recipe, self._bench, self._seed, self._merit = recipe, bench, seed, merit
        self._rows, self._device = np.arange(len(bench.train)) if rows is None else rows, bench.train.device
        seed_device(self._device, seed)
        self.network = Network(recipe, bench.shape, bench.files).to(self._device)
        self._stepper = Stepper(self.network, self._device, bench.files)
        self._features = None
        if can_reuse_features(self.network, bench.train):
            self._features = (
                Features(self.network, bench.train, recipe.augment, bench.scratch / "features-train"),
                Features(self.network, bench.val, Augment(), bench.scratch / "features-val"),
            )
        size = recipe.train.batch_size or (32 if recipe.model.is_pretrained or len(self._rows) < SMALL_DATA else 128)
        self._cuts = cut(len(self._rows), bench.shape.chunk if size == "full" else size)
        self._steps = 1 if size == "full" else len(self._cuts)
        self.progress = Progress()
        self.kept: dict[str, Tensor] = {}  # The best epoch's weights.
        self.kept_logits = torch.empty(0)  # And its validation logits.

    @property
    def position(self) -> int:
        return len(self.progress.curve) * self._steps + self.progress.step

    @property
    def best(self) -> int:
        """The kept epoch's index. The loss decides between equal scores, which a small validation split often gives."""
        merits = [(epoch["merit"], -epoch["val_loss"]) for epoch in self.progress.curve]
        return merits.index(max(merits))

    @property
    def done(self) -> bool:
        merits, train = [epoch["merit"] for epoch in self.progress.curve], self._recipe.train
        stale = len(merits) - 1 - int(np.argmax(merits)) if merits else 0
        impatient = train.patience is not None and stale > train.patience
        return self.progress.diverged or len(merits) >= train.epochs or impatient

    def advance(self, should_pause: Callable[[], bool]) -> bool:
        """Train until the epoch ends, and return True, or until asked to pause."""
        progress, began = self.progress, time.monotonic()
        progress.loss = self.descend(should_pause).item()
        progress.diverged = not math.isfinite(progress.loss)
        progress.seconds += time.monotonic() - began
        if progress.diverged or progress.step < self._steps:
            return False
        return self._validate()

    def descend(self, should_pause: Callable[[], bool]) -> Tensor:
        """Take steps without reading anything back from the device. Returns the epoch's summed loss so far."""
        self.network.train()
        loss, chunks = torch.tensor(self.progress.loss, device=self._device), self._chunks()
        each = len(self._cuts) // self._steps
        while self.progress.step < self._steps:
            seed_device(self._device, (self._seed + self.position + 1) * 0x9E3779B1 % 2**32)
            cuts = self._cuts[self.progress.step * each : (self.progress.step + 1) * each]
            count = cuts[-1].stop - cuts[0].start
            loss += self._stepper.step(islice(chunks, each), count, self._lr_factor(self.position))
            self.progress.step += 1
            if should_pause():
                break
        return loss

    def _lr_factor(self, position: int) -> float:
        return lr_factor(self._recipe.optimizer, position, self._steps * self._recipe.train.epochs)

    def _chunks(self) -> Iterator[Chunk]:
        seed = stable_seed(self._seed, "epoch", len(self.progress.curve))
        order, draws = plan_epoch(self._recipe, self._bench.shape, self._bench.train.labels, self._rows, seed)
        cuts = self._cuts[self.progress.step :]
        if self._features:
            inputs = self._features[0].batches(order, cuts, draws.get("flip", 0) + 2 * draws.get("vflip", 0))
        else:
            inputs = self._bench.train.batches(order, cuts)
        drawn = {kind: torch.from_numpy(values).to(self._device) for kind, values in draws.items()}
        for part, batch in zip(cuts, inputs, strict=True):
            yield batch, {kind: values[part] for kind, values in drawn.items()}

    @torch.no_grad()
    def _validate(self) -> bool:
        progress, val, began = self.progress, self._bench.val, time.monotonic()
        if self._features:
            (features,) = self._features[1].batches(np.arange(len(val)), [slice(None)])
            logits = self.network.eval().classifier()(features).cpu()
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
        if self.best == len(progress.curve):
            self.kept = {key: value.to("cpu", copy=True) for key, value in self.network.trained().state_dict().items()}
            self.kept_logits = logits
        return True

    def state_dict(self) -> dict[str, Any]:
        return {
            "progress": asdict(self.progress),
            "network": self.network.trained().state_dict(),
            "stepper": self._stepper.state_dict(),
            "kept": self.kept,
            "kept_logits": self.kept_logits,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.progress, self.kept, self.kept_logits = Progress(**state["progress"]), state["kept"], state["kept_logits"]
        self.network.trained().load_state_dict(state["network"])
        self._stepper.load_state_dict(state["stepper"])


@torch.no_grad()
def predict(network: Network, images: Images, rows: np.ndarray) -> Tensor:
    """Logits in float32, without noise or augmentation."""
    network.eval()
    cuts = cut(len(rows), network.shape.chunk)
    # Written in place: small results kept between large buffers fragment the heap by gigabytes.
    logits = torch.empty(len(rows), network.shape.classes, device=images.device)
    for part, pixels in zip(cuts, images.batches(rows, cuts), strict=True):
        logits[part] = network(to_float(pixels))
    return logits.cpu()
