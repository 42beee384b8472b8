"""The data that networks are trained on."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from spotsweep.spec.data_spec import DataSpec
from spotsweep.tasks.base import Task
from spotsweep.training.images import Images
from spotsweep.training.losses import LOSSES, Loss


@dataclass(frozen=True)
class Split:
    """The rows of a context's images that one network is trained on, and those that it is validated on."""

    train: np.ndarray
    val: np.ndarray
    epochs: int | None = None  # Given when `val` is trained on too, and so cannot choose the best epoch.


@dataclass(frozen=True)
class TrainingContext:
    """What all the trainers of a worker share."""

    task: Task
    shape: DataSpec
    images: Images  # The training split's, then the validation split's.
    train_count: int
    folds: Callable[[int], np.ndarray]  # Gives each image's fold, out of so many.
    files: Path  # The user's code and pretrained weights.
    scratch: Path
    feature_store: Path | None = None  # Where features outlive the sweep, on a machine that does.

    @property
    def holdout(self) -> Split:
        """The data's own training and validation splits."""
        return Split(np.arange(self.train_count), np.arange(self.train_count, len(self.images)))

    def loss(self, name: str | None = None) -> Loss:
        """Return the loss that `train.loss` names. Validation names none, and so compares all trials by the task's."""
        return LOSSES[name or self.task.loss]

    def mean_loss(self, outputs: Tensor, rows: np.ndarray) -> Tensor:
        return self.loss()(outputs, torch.from_numpy(self.images.labels[rows]).to(outputs.device))

    def fold(self, index: int, count: int) -> Split:
        is_held_out = self.folds(count) == index
        return Split(np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out))
