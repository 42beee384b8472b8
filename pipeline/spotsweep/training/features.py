"""A pretrained backbone's features, computed once for all the trials and workers on a machine."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save
from torch import Tensor, nn

from spotsweep.errors import blaming_the_machine
from spotsweep.filesystem import holding
from spotsweep.hashing import digest
from spotsweep.spec.recipe import Augment
from spotsweep.store import FolderStore
from spotsweep.training.augment import AugmentParams
from spotsweep.training.context import TrainingContext
from spotsweep.training.feature_store import FeatureStore, extract_features
from spotsweep.training.network import Network
from spotsweep.watchdog import heartbeat

MAX_VALUES = 2**28  # A gibibyte.

View = tuple[int, ...]  # The axes along which an image is flipped.


class FeatureCache:
    """Keeps the inputs of a network's classifier on disk, in chunks. The backbone must have its pretrained weights.

    `half` is the 16-bit type in which the backbone runs, if it does not run in float32.
    """

    def __init__(self, network: Network, context: TrainingContext, half: torch.dtype | None = None) -> None:
        self._network = network
        self._images = context.images
        self._half = half
        self._chunks = context.images.chunks(len(context.images))
        self._store = None
        if context.feature_store:
            self._store = FeatureStore(network, context.feature_store, context.images.device, half)
        model = network.recipe.model
        device = context.images.device.type
        settings = digest(model.name, model.args, device, half, torch.get_num_threads(), self._chunks[0].stop)
        self.folder = context.scratch / f"features-{settings}"
        with blaming_the_machine():
            self.folder.mkdir(exist_ok=True)

    def fill(self, rows: np.ndarray, view: View = (), should_pause: Callable[[], bool] = lambda: False) -> bool:
        """Compute what is missing for these rows, and return True, unless `should_pause` cuts that short.

        It first takes the chunks that no other worker is busy with, and then waits for the rest.
        """
        for wait in (False, True):
            for path, chunk in self._files(rows, view).items():
                if path.exists():
                    continue
                with suppress(BlockingIOError), holding(path.with_suffix(".lock"), wait=wait):
                    if not path.exists():
                        save_tensors(path, {"": self._extract(chunk, view)})
                heartbeat()
                if should_pause():
                    return False
        return True

    def get(self, rows: np.ndarray, view: View = ()) -> Tensor:
        """Return the features of these rows, on the CPU."""
        self.fill(rows, view)
        files = self._files(rows, view)
        with blaming_the_machine():
            table = torch.cat([load_file(path)[""] for path in files])
        loaded_rows = np.concatenate([np.arange(chunk.start, chunk.stop) for chunk in files.values()])
        return table[np.searchsorted(loaded_rows, rows)]

    def chunks_on_disk(self) -> int:
        return sum(1 for _ in self.folder.glob("*.features"))

    def _files(self, rows: np.ndarray, view: View) -> dict[Path, slice]:
        indices = np.unique(np.searchsorted([chunk.stop for chunk in self._chunks], rows, side="right"))
        return {self.folder / f"{view}-{index}.features": self._chunks[index] for index in indices}

    def _extract(self, chunk: slice, view: View) -> Tensor:
        rows = np.arange(chunk.start, chunk.stop)
        if self._store and not view and len(rows) == self._store.batch_size:
            (batch,) = self._images.batches(rows, [slice(None)])
            pixels = batch.cpu().numpy()
            return self._store.get(len(rows), lambda index: pixels[index])
        return extract_features(self._network, self._images.take(rows).flip(view), self._half)


def save_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    with blaming_the_machine():
        FolderStore(path.parent).put(path.name, save(tensors))


def can_reuse_features(network: Network, context: TrainingContext) -> bool:
    """Whether the backbone sees each image in at most four ways, and a dense layer alone follows it."""
    augment = network.recipe.augment
    regularize = network.recipe.regularize
    only_flips = augment == Augment(flip=augment.flip, vflip=augment.vflip)
    if not (network.frozen and only_flips) or regularize.input_dropout or regularize.input_noise:
        return False
    classifier = network.classifier()
    return isinstance(classifier, nn.Linear) and 4 * len(context.images) * classifier.in_features <= MAX_VALUES


class Features:
    """Holds the features of the first `count` images, and stands in for `Images` when only the classifier is run."""

    def __init__(self, cache: FeatureCache, count: int, flips: Augment, device: torch.device) -> None:
        self.device = device
        self._count = count
        # Every image in the first view, then in the second, and so on.
        self._table = torch.cat([cache.get(np.arange(count), view) for view in _views(flips)]).to(device)

    def rows_of(self, images: np.ndarray, params: AugmentParams) -> np.ndarray:
        """Return the table's rows for these images, each flipped as its augmentation parameters say."""
        view = params.get("flip", 0) + 2 * params.get("vflip", 0)
        return view * self._count + images

    def gather(self, rows: Tensor) -> Tensor:
        return self._table.index_select(0, rows)


def _views(flips: Augment) -> list[View]:
    if flips.vflip:
        return [(), (3,), (2,), (2, 3)]
    return [(), (3,)] if flips.flip else [()]
