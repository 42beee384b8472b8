"""A frozen backbone's features, computed once for all the trials and workers on a machine."""

from contextlib import suppress
from itertools import product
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
from spotsweep.training.images import Images
from spotsweep.training.network import Network
from spotsweep.watchdog import heartbeat

MAX_VALUES = 2**28  # A gibibyte.

View = tuple[int, ...]  # The axes along which an image is flipped.


def can_reuse_features(network: Network, images: Images) -> bool:
    """Whether the backbone sees each image in at most four ways, and a dense layer alone follows it."""
    augment = network.recipe.augment
    regularize = network.recipe.regularize
    only_flips = augment == Augment(flip=augment.flip, vflip=augment.vflip)
    if not (network.frozen and only_flips) or regularize.input_dropout or regularize.input_noise:
        return False
    classifier = network.classifier()
    return isinstance(classifier, nn.Linear) and 4 * len(images) * classifier.in_features <= MAX_VALUES


class Features:
    """Holds the backbone's output for every image, and stands in for `Images` when only the classifier is run."""

    def __init__(self, network: Network, images: Images, flips: Augment, folder: Path) -> None:
        model = network.recipe.model
        chunks = images.chunks(len(images))
        settings = digest(model.name, model.args, images.device.type, torch.get_num_threads(), chunks[0].stop)
        folder = folder.with_name(f"{folder.name}-{settings}")
        with blaming_the_machine():
            folder.mkdir(exist_ok=True)
        files = {folder / f"{view}-{chunk.start}": (view, chunk) for view, chunk in product(_views(flips), chunks)}
        _extract_missing(network, images, files)
        with blaming_the_machine():
            parts = [load_file(path)[""] for path in files]
        self.device = images.device
        self.table = torch.cat(parts).to(self.device)  # Every image in the first view, then in the second, and so on.
        self._count = len(images)

    def rows_of(self, images: np.ndarray, params: AugmentParams) -> np.ndarray:
        """Return the table's rows for these images, each flipped as its augmentation parameters say."""
        view = params.get("flip", 0) + 2 * params.get("vflip", 0)
        return view * self._count + images

    def gather(self, rows: Tensor) -> Tensor:
        return self.table.index_select(0, rows)


def _views(flips: Augment) -> list[View]:
    if flips.vflip:
        return [(), (3,), (2,), (2, 3)]
    return [(), (3,)] if flips.flip else [()]


def _extract_missing(network: Network, images: Images, files: dict[Path, tuple[View, slice]]) -> None:
    """Write the files that do not exist yet: first those that no other worker is busy with, then the rest."""
    for wait in (False, True):
        for path, (view, chunk) in files.items():
            with suppress(BlockingIOError), holding(path.with_suffix(".lock"), wait=wait):
                if not path.exists():
                    _save(_extract(network, images, view, chunk), path)
            heartbeat()


@torch.no_grad()
def _extract(network: Network, images: Images, view: View, chunk: slice) -> Tensor:
    seen: list[Tensor] = []
    with network.classifier().register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
        network.eval()
        rows = np.arange(chunk.start, chunk.stop)
        network(images.take(rows).flip(view))
    return seen[0].cpu().contiguous()


def _save(features: Tensor, path: Path) -> None:
    with blaming_the_machine():
        FolderStore(path.parent).put(path.name, save({"": features}))
