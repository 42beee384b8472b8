"""An epoch's batches: drawn from its seed alone, and laid out on the device."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from spotsweep.spec.recipe import Recipe
from spotsweep.training import augment
from spotsweep.training.context import TrainingContext
from spotsweep.training.features import Features
from spotsweep.training.images import Images
from spotsweep.training.weight_update import lr_dtype


def plan_epoch(
    recipe: Recipe, context: TrainingContext, rows: np.ndarray, seed: int
) -> tuple[np.ndarray, augment.AugmentParams]:
    """Return the order in which `rows` are visited, and each visit's label, weight and augmentation parameters."""
    random = np.random.default_rng(seed)
    labels = context.images.labels
    if recipe.balance != "none":
        class_weights = balancing_weights(labels[rows], context.shape.classes)
    if recipe.balance == "oversample":
        order = random.choice(rows, len(rows), p=class_weights[labels[rows]] / len(rows))
    else:
        order = random.permutation(rows)
    params = augment.draw_params(recipe.augment, len(order), context.shape.size, seed) | {"label": labels[order]}
    if recipe.balance == "weights":
        params["weight"] = class_weights[labels[order]].astype(np.float32)
    if recipe.regularize.label_noise:
        params["label"] = context.task.random_targets(random, params["label"], recipe.regularize.label_noise)
    return order, params


def balancing_weights(labels: np.ndarray, classes: int) -> np.ndarray:
    """Return a weight for each class that gives all the same total. The mean weight of an image is 1."""
    counts = np.bincount(labels, minlength=classes)
    return len(labels) / (np.count_nonzero(counts) * counts.clip(min=1))


class EpochPlan:
    """Holds what each image of an epoch is trained with, as tensors on the device, and a cursor at the next batch.

    A step reads its batch from these and moves the cursor, so a replayed graph needs nothing from the host. A graph
    knows tensors by their address, so they are refilled for each epoch and never replaced.
    """

    def __init__(self, inputs: Images | Features, batch_slices: list[slice]) -> None:
        self.device = inputs.device
        self.batch_sizes = [batch.stop - batch.start for batch in batch_slices]
        self.batch_size = self.batch_sizes[0]  # All but the last batch have it.
        self.lr_factor = 0.0  # At the cursor, for an optimizer that takes its learning rate from the host.
        self._inputs = inputs
        self._batch_slices = batch_slices
        self._columns: dict[str, Tensor] = {}
        self._cursor = torch.arange(max(self.batch_sizes), device=self.device)
        self._streamed: Tensor | None = None

    def load(
        self, rows: np.ndarray, params: augment.AugmentParams, lr_factors: np.ndarray, first_batch: int
    ) -> Iterator[int]:
        """Lay an epoch out. Each item of the iterator gets one batch ready for `next_batch`, and is its size."""
        columns = {name: torch.from_numpy(values) for name, values in (params | {"row": rows}).items()}
        columns["lr_factor"] = torch.from_numpy(lr_factors).to(lr_dtype(self.device))
        for name, values in columns.items():
            if name not in self._columns:
                self._columns[name] = torch.empty_like(values, device=self.device)
            self._columns[name].copy_(values)
        remaining = self._batch_slices[first_batch:]
        start = remaining[0].start
        torch.arange(start, start + len(self._cursor), out=self._cursor)
        return self._stage(rows, lr_factors, remaining)

    def next_batch(self, size: int) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the inputs at the cursor, with their labels and augmentation parameters, and move the cursor on."""
        positions = self._cursor[:size]
        params = {name: values.index_select(0, positions) for name, values in self._columns.items()}
        rows = params.pop("row")
        self._cursor += size
        inputs = self._inputs.gather(rows) if self._streamed is None else self._streamed[:size]
        return inputs, params

    def _stage(self, rows: np.ndarray, lr_factors: np.ndarray, batch_slices: list[slice]) -> Iterator[int]:
        arriving = None
        if isinstance(self._inputs, Images) and not self._inputs.is_resident:
            arriving = self._inputs.batches(rows, batch_slices)
        for batch in batch_slices:
            if arriving:
                self._receive(next(arriving))
            self.lr_factor = float(lr_factors[batch.start])
            yield batch.stop - batch.start

    def _receive(self, pixels: Tensor) -> None:
        if self._streamed is None:
            self._streamed = pixels.new_empty(len(self._cursor), *pixels.shape[1:])
        self._streamed[: len(pixels)].copy_(pixels)
