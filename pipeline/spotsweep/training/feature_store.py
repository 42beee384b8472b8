"""A pretrained backbone's features, kept by each image's pixels so that later sweeps and audits can reuse them."""

import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from spotsweep.errors import SweepError, blaming_the_machine
from spotsweep.hashing import digest, image_hash
from spotsweep.training.checkpoint import weights_sha256
from spotsweep.training.images import inference_batch_size, to_float
from spotsweep.training.network import Network

BUSY_SECONDS = 60


@torch.no_grad()
def extract_features(network: Network, images: Tensor, half: torch.dtype | None) -> Tensor:
    """Return the inputs of the network's classifier, on the CPU. The backbone runs in `half`, if that is given."""
    seen: list[Tensor] = []
    with (
        network.classifier().register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])),
        torch.autocast("cuda" if images.is_cuda else "cpu", half, enabled=bool(half)),
    ):
        network.eval()(images)
    return seen[0].float().cpu().contiguous()


class FeatureStore:
    """Keeps one backbone's features in a database in `folder`.

    Kernels round differently at each batch size. So every batch is padded to `batch_size`, and an image's features do
    not depend on what was stored before.
    """

    def __init__(self, network: Network, folder: Path, device: torch.device, half: torch.dtype | None) -> None:
        self.batch_size = inference_batch_size(network.shape.size, device)
        self._network = network
        self._folder = folder
        self._device = device
        self._half = half

    def get(
        self, count: int, pixels_of: Callable[[int], np.ndarray], progress: Callable[[int, int], None] = lambda *_: None
    ) -> Tensor:
        """Return the features of images 0 to `count` - 1, having computed those that are not stored."""
        hashes = [image_hash(pixels_of(index)) for index in range(count)]
        features = self._read(hashes)
        missing = list({name: index for index, name in enumerate(hashes) if name not in features}.values())
        for start in range(0, len(missing), self.batch_size):
            batch = missing[start : start + self.batch_size]
            rows = self._compute([pixels_of(index) for index in batch])
            computed = {hashes[index]: row.tobytes() for index, row in zip(batch, rows, strict=True)}
            with self._database() as database:
                database.executemany("INSERT OR IGNORE INTO features VALUES (?, ?)", computed.items())
            features |= computed
            progress(start + len(batch), len(missing))
        return torch.from_numpy(np.stack([np.frombuffer(features[name], np.float32) for name in hashes]))

    def _read(self, hashes: list[str]) -> dict[str, bytes]:
        found: dict[str, bytes] = {}
        with self._database() as database:
            for name in hashes:
                found.update(database.execute("SELECT image, data FROM features WHERE image = ?", [name]).fetchall())
        return found

    def _compute(self, images: list[np.ndarray]) -> np.ndarray:
        padded = np.stack(images + images[:1] * (self.batch_size - len(images)))
        batch = to_float(torch.from_numpy(padded).to(self._device))
        return extract_features(self._network, batch, self._half)[: len(images)].numpy()

    @cached_property
    def _path(self) -> Path:
        """The database's file, which is named after all that the features depend on besides the pixels."""
        model = self._network.recipe.model
        classifier = set(map(id, self._network.classifier().parameters()))
        weights = self._network.model.state_dict(keep_vars=True)
        backbone = {name: tensor.detach().cpu() for name, tensor in weights.items() if id(tensor) not in classifier}
        kernels = (torch.__version__, self._device.type, self._half, torch.get_num_threads(), self.batch_size)
        return self._folder / f"{digest(model.name, model.args, weights_sha256(backbone), kernels)}.db"

    @contextmanager
    def _database(self) -> Iterator[sqlite3.Connection]:
        path = self._path
        with blaming_the_machine():
            try:
                with closing(sqlite3.connect(path, BUSY_SECONDS)) as database, database:
                    database.execute("CREATE TABLE IF NOT EXISTS features (image PRIMARY KEY, data)")
                    yield database
            except sqlite3.DatabaseError as error:
                advice = "Free some space, or delete this cache file, and run again."
                raise SweepError(f"{path}: {error}. {advice}") from None
