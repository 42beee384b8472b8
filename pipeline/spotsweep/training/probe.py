"""Linear probes: fitting a pretrained network's classifier on its frozen features."""

import time
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn

from spotsweep.errors import BadInput, blaming_the_machine
from spotsweep.hashing import digest, image_hash
from spotsweep.spec.resolve import ResolvedRecipe
from spotsweep.training.context import Split, TrainingContext
from spotsweep.training.device import half_precision
from spotsweep.training.epoch import balancing_weights
from spotsweep.training.features import FeatureCache, save_tensors
from spotsweep.training.linear import LinearFit, Targets, fit_linear
from spotsweep.training.network import Network
from spotsweep.training.progress import TrainingProgress, epoch_record

PENALTY_FOLDS = 5
MAX_VALUES = 2**27  # Of the features, and of the logits. With more, the probe is fitted on a sample.


def can_probe(network: Network) -> bool:
    return isinstance(network.classifier(), nn.Linear)


def linear_classifier(network: Network) -> nn.Linear:
    classifier = network.classifier()
    if not isinstance(classifier, nn.Linear):
        name = network.recipe.model.name
        raise BadInput(f"model.probe: the classifier of {name} is not one linear layer. Choose another model.")
    return classifier


class LinearProbe:
    """Fits and runs the classifier of a network whose backbone still has its pretrained weights."""

    def __init__(self, network: Network, context: TrainingContext) -> None:
        is_mixed = network.recipe.train.precision == "mixed"
        half = half_precision(context.images.device, network.suits_cpu_bfloat16) if is_mixed else None
        self.features = FeatureCache(network, context, half)
        self._classifier = linear_classifier(network)
        self._context = context
        self._is_balanced = network.recipe.balance != "none"
        self._loss_name = network.recipe.train.loss

    def fit(self, rows: np.ndarray, should_pause: Callable[[], bool]) -> LinearFit | None:
        """Fit the classifier on these rows. Return None if `should_pause` came before their features were ready."""
        rows = rows[: MAX_VALUES // max(self._classifier.weight.shape)]  # They are in the order of their hashes.
        if not self.features.fill(rows, should_pause=should_pause):
            return None
        fit = self._solution(rows)
        self._classifier.load_state_dict({"weight": fit.weight, "bias": fit.bias})
        return fit

    @torch.no_grad()
    def logits(self, rows: np.ndarray) -> Tensor:
        return F.linear(self.features.get(rows), self._classifier.weight.cpu(), self._classifier.bias.cpu())

    def _solution(self, rows: np.ndarray) -> LinearFit:
        """Every trial that fine-tunes this backbone starts from the same solution, so it is kept on disk."""
        path = self.features.folder / f"{digest(image_hash(rows), self._is_balanced, self._loss_name)}.probe"
        if not path.exists():
            save_tensors(path, asdict(self._solve(rows)))
        with blaming_the_machine():
            return LinearFit(**load_file(path))

    def _solve(self, rows: np.ndarray) -> LinearFit:
        labels = self._context.images.labels[rows]
        classes = self._context.shape.classes
        weights = balancing_weights(labels, classes)[labels] if self._is_balanced else np.ones(len(rows))
        targets = Targets(
            torch.tensor(labels), torch.tensor(weights).float(), classes, self._context.loss(self._loss_name)
        )
        with blaming_the_machine():
            _, folds = np.unique(self._context.folds(PENALTY_FOLDS)[rows], return_inverse=True)
        return fit_linear(self.features.get(rows), targets, torch.tensor(folds))


class ProbeTrainer:
    """Stands in for `Trainer` when the probe is all the training. It takes one epoch, and needs no checkpoint."""

    best_epoch = 0

    def __init__(
        self,
        recipe: ResolvedRecipe,
        context: TrainingContext,
        split: Split,
        seed: int,
        objective: Callable[[np.ndarray], float],
    ) -> None:
        self.network = Network(recipe, context.shape, context.files, seed).to(context.images.device)
        self.progress = TrainingProgress()
        self.best_weights: dict[str, Tensor] = {}
        self.best_logits = torch.empty(0)
        self._probe = LinearProbe(self.network, context)
        self._context = context
        self._split = split
        self._objective = objective

    @property
    def position(self) -> int:
        """A number that grows as the work gets on."""
        return self._probe.features.chunks_on_disk()

    @property
    def done(self) -> bool:
        return bool(self.progress.curve)

    def run_epoch(self, should_pause: Callable[[], bool]) -> bool:
        """Fit and validate the probe, and return True, unless `should_pause` cuts that short."""
        began = time.monotonic()
        train, val = self._split.train, self._split.val
        is_ready = self._probe.fit(train, should_pause) and self._probe.features.fill(val, should_pause=should_pause)
        self.progress.seconds += time.monotonic() - began
        if not is_ready:
            return False
        sample = train[: len(val)]
        self.best_logits = self._probe.logits(val)
        self.best_weights = self.network.trained_weights()
        record = epoch_record(
            train_loss=self._context.mean_loss(self._probe.logits(sample), sample).item(),
            val_loss=self._context.mean_loss(self.best_logits, val).item(),
            objective_value=self._objective(self.best_logits.numpy()),
            lr=0,
            seconds=self.progress.seconds,
        )
        self.progress.curve.append(record)
        return True

    def state_dict(self) -> dict[str, Any]:
        return {"seconds": self.progress.seconds}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.progress.seconds = state["seconds"]
