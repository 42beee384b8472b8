"""Testing a chosen network. It saves all that the report needs, so that the report needs no GPU and no images."""

from contextlib import suppress

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from spotsweep.data.dataset import Dataset
from spotsweep.hashing import stable_seed
from spotsweep.state import keys
from spotsweep.state.records import Final, FinalKind, FinalOutcome
from spotsweep.store import read
from spotsweep.training import augment
from spotsweep.training.checkpoint import as_safetensors
from spotsweep.training.curvature import curvature
from spotsweep.training.device import free_gpu_memory
from spotsweep.training.export import to_onnx
from spotsweep.training.network import Network
from spotsweep.training.trainer import Trainer, predict
from spotsweep.worker.faults import Failed
from spotsweep.worker.runner import TrialRunner, images_of

MAX_MISTAKES = 48
AUGMENTED_EXAMPLES = 16
THUMBNAIL_SIDE = 96
MIN_TRAIN_SAMPLE = 200  # The sample of training images is as large as the validation split, but at least this.


class FinalTask:
    """Tests the winner, a retrain or an ensemble member. All but the winner are trained first."""

    def __init__(self, final: Final, runner: TrialRunner, dataset: Dataset) -> None:
        self._final = final
        self._runner = runner
        self._dataset = dataset
        self._context = runner.context
        self._store = runner.sweep.store

    def work(self) -> None:
        network = self._network()
        if network is None:
            self._end(FinalOutcome(state="diverged"))
            return
        outcome = FinalOutcome(state="complete")
        with self._runner.computing():
            outputs = self._outputs(network)
        self._store.put(keys.final_outputs(self._final.name), as_safetensors(outputs))
        if self._final.kind == FinalKind.WINNER:
            # Not every layer has a second derivative, and it takes far more memory than the first.
            with suppress(Failed), self._runner.computing(), suppress(torch.OutOfMemoryError):
                outcome.curvature = self._curvature(network)
        if self._final.kind != FinalKind.RETRAIN:
            self._save_model(network, outcome)
        self._end(outcome)

    def fail(self, error: str) -> None:
        self._end(FinalOutcome(state="failed", error=error))

    def _end(self, outcome: FinalOutcome) -> None:
        self._store.put(keys.final_outcome(self._final.name), outcome.model_dump_json().encode())
        self._runner.checkpoints(self._final.name).clear()

    def _network(self) -> Network | None:
        """Return the network with its best weights, or None if its training diverged."""
        final = self._final
        context = self._context
        if final.kind == FinalKind.WINNER:
            best_weights = load(read(self._store, keys.weights(final.trial.number)))
            with self._runner.computing():
                free_gpu_memory()
                network = Network(final.trial.recipe, context.shape, context.files, self._runner.seed(0))
                network.to(context.train.device)
        else:
            trainer = self._train()
            if trainer.progress.diverged:
                return None
            network = trainer.network
            best_weights = trainer.best_weights
        with self._runner.computing():
            network.trainable_part().load_state_dict(best_weights)
        return network

    def _train(self) -> Trainer:
        """Train the recipe from a new seed. An ensemble member trains on a bootstrap sample of the images."""
        final = self._final
        seed = stable_seed(self._runner.sweep.spec.config.seed, final.kind, final.index)
        rows = None
        if final.kind == FinalKind.ENSEMBLE_MEMBER:
            count = len(self._context.train)
            rows = np.random.default_rng(seed).integers(count, size=count)
        return self._runner.fit(final.name, final.trial.recipe, seed, rows=rows)

    def _outputs(self, network: Network) -> dict[str, Tensor]:
        """Return each split's logits, and thumbnails of the worst test mistakes and of augmented training images."""
        train = self._context.train
        val = self._context.val
        test = images_of(self._dataset, "test", train.device)
        train_sample = min(len(train), max(len(val), MIN_TRAIN_SAMPLE))
        logits = {
            "train": predict(network, train, np.arange(train_sample)),
            "val": predict(network, val, np.arange(len(val))),
            "test": predict(network, test, np.arange(len(test))),
        }
        rule = self._runner.scorer_for(network.recipe).rule(logits["val"].numpy())
        mistake_rows = _worst_mistakes(logits["test"].numpy() + rule.bias, test.labels)
        return logits | {
            "mistake_rows": torch.from_numpy(mistake_rows),
            "mistakes": _thumbnails(test.take(mistake_rows).cpu()),
            "augmented": _thumbnails(self._augmented_examples(network)),
        }

    def _augmented_examples(self, network: Network) -> Tensor:
        train = self._context.train
        count = min(AUGMENTED_EXAMPLES, len(train))
        arrays = augment.draw_params(network.recipe.augment, count, self._context.shape.size, seed=0)
        params = {kind: torch.from_numpy(values) for kind, values in arrays.items()}
        return augment.apply(train.take(np.arange(count)).cpu(), params)

    def _curvature(self, network: Network) -> dict[str, float | None]:
        train = self._context.train
        rows = np.arange(min(len(train), max(2, network.shape.chunk // 8)))  # Few, as each takes a hundred passes.
        with sdpa_kernel(SDPBackend.MATH):  # The fast attention kernels have no second derivative.
            logits = network.eval()(train.take(rows))
            loss = F.cross_entropy(logits, torch.from_numpy(train.labels[rows]).to(train.device))
            parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
            return curvature(loss, parameters) | {"images": len(rows)}

    def _save_model(self, network: Network, outcome: FinalOutcome) -> None:
        """Store the weights and the ONNX export. If the export fails, the outcome gets the reason."""
        with self._runner.computing():
            weights = as_safetensors(network.model.state_dict())
        self._store.put(keys.final_weights(self._final.name), weights)
        try:
            with self._runner.computing():
                onnx = to_onnx(network)
            self._store.put(keys.final_onnx(self._final.name), onnx)
        except Failed as error:
            outcome.export_error = str(error)


def _worst_mistakes(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the rows in which a wrong class leads the right one by the most. There is always at least one row."""
    lead = logits.max(1) - logits[np.arange(len(labels)), labels]
    count = min(MAX_MISTAKES, max(1, np.count_nonzero(lead)))
    return np.argsort(-lead)[:count]


def _thumbnails(images: Tensor) -> Tensor:
    scale = THUMBNAIL_SIDE / max(images.shape[2:])
    if scale < 1:
        images = F.interpolate(images, [max(1, round(side * scale)) for side in images.shape[2:]], mode="area")
    return (images * 255).round().byte().permute(0, 2, 3, 1)
