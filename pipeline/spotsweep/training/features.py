"""A frozen backbone's features, computed once for all the trials and workers on a machine."""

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
from spotsweep.training.images import Images
from spotsweep.training.network import Network
from spotsweep.watchdog import heartbeat

MAX_VALUES = 2**28  # A gibibyte.


def can_reuse_features(network: Network, images: Images) -> bool:
    """Whether the backbone sees each image in at most four ways, and a dense layer alone follows it."""
    augment, regularize = network.recipe.augment, network.recipe.regularize
    only_flips = augment == Augment(flip=augment.flip, vflip=augment.vflip)
    if not (network.frozen and only_flips) or regularize.input_dropout or regularize.input_noise:
        return False
    classifier = network.classifier()
    return isinstance(classifier, nn.Linear) and 4 * len(images) * classifier.in_features <= MAX_VALUES


class Features:
    """Stands in for `Images` when only the classifier is run."""

    def __init__(self, network: Network, images: Images, flips: Augment, folder: Path) -> None:
        views = [(), (3,), (2,), (2, 3)][: 4 if flips.vflip else 2 if flips.flip else 1]
        model = network.recipe.model
        chunks = images.chunks(len(images))
        settings = digest(model.name, model.args, images.device.type, torch.get_num_threads(), chunks[0].stop)
        folder = folder.with_name(f"{folder.name}-{settings}")
        with blaming_the_machine():
            folder.mkdir(exist_ok=True)
        jobs = {folder / f"{view}-{chunk.start}": (view, chunk) for view in views for chunk in chunks}
        # First the chunks that no other worker is busy with, then the rest.
        for wait in (False, True):
            for path, (view, chunk) in jobs.items():
                with suppress(BlockingIOError), holding(path.with_suffix(".lock"), wait=wait):
                    if not path.exists():
                        _save(_extract(network, images, view, chunk), path)
                heartbeat()
        with blaming_the_machine():
            parts = [load_file(path)[""] for path in jobs]
        self.device = images.device
        self.table = torch.cat(parts).to(self.device)  # Every image in the first view, then in the second, and so on.
        self._count = len(images)

    def rows_of(self, images: np.ndarray, params: AugmentParams) -> np.ndarray:
        """The table's rows for these images, each flipped as was drawn for it."""
        return (params.get("flip", 0) + 2 * params.get("vflip", 0)) * self._count + images

    def gather(self, rows: Tensor) -> Tensor:
        return self.table.index_select(0, rows)


def _save(features: Tensor, path: Path) -> None:
    with blaming_the_machine():
        FolderStore(path.parent).put(path.name, save({"": features}))


@torch.no_grad()
def _extract(network: Network, images: Images, view: tuple[int, ...], chunk: slice) -> Tensor:
    seen: list[Tensor] = []
    with network.classifier().register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
        network.eval()(images.take(np.arange(chunk.start, chunk.stop)).flip(view))
    return seen[0].cpu().contiguous()
