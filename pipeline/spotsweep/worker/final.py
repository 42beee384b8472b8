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
from spotsweep.training.trainer import predict
from spotsweep.worker.faults import Failed
from spotsweep.worker.runner import TrialRunner, images_of

MISTAKES = 48
AUGMENTED = 16
THUMBNAIL_SIDE = 96
TRAIN_SAMPLE = 200  # At least; otherwise as many as validation has.


class FinalTask:
    def __init__(self, final: Final, runner: TrialRunner, dataset: Dataset) -> None:
        self._final, self._runner, self._dataset, self._context = final, runner, dataset, runner.context
        self._store = runner.sweep.store

    def work(self) -> None:
        if (network := self._network()) is None:
            return self._end(FinalOutcome(state="diverged"))
        outcome = FinalOutcome(state="complete")
        with self._runner.computing():
            outputs = self._outputs(network)
        self._store.put(keys.final_outputs(self._final.name), as_safetensors(outputs))
        if self._final.kind == FinalKind.WINNER:
            # Not every layer has a second derivative, and it takes far more memory than the first.
            with suppress(Failed), self._runner.computing(), suppress(torch.OutOfMemoryError):
                outcome.curvature = self._curvature(network)
        if self._final.kind != FinalKind.RETRAIN:
            with self._runner.computing():
                weights = as_safetensors(network.model.state_dict())
            self._store.put(keys.final_weights(self._final.name), weights)
            try:
                with self._runner.computing():
                    onnx = to_onnx(network)
                self._store.put(keys.final_onnx(self._final.name), onnx)
            except Failed as error:
                outcome.export_error = str(error)
        return self._end(outcome)

    def fail(self, error: str) -> None:
        self._end(FinalOutcome(state="failed", error=error))

    def _end(self, outcome: FinalOutcome) -> None:
        self._store.put(keys.final_outcome(self._final.name), outcome.model_dump_json().encode())
        self._runner.checkpoints(self._final.name).clear()

    def _network(self) -> Network | None:
        final, context, sweep = self._final, self._context, self._runner.sweep
        if final.kind == FinalKind.WINNER:
            best_weights = load(read(sweep.store, keys.weights(final.trial.number)))
            with self._runner.computing():
                free_gpu_memory()
                network = Network(final.trial.recipe, context.shape, context.files, self._runner.seed(0))
                network.to(context.train.device)
        else:
            seed, count = stable_seed(sweep.spec.config.seed, final.kind, final.index), len(context.train)
            rows = (
                np.random.default_rng(seed).integers(count, size=count)
                if final.kind == FinalKind.ENSEMBLE_MEMBER
                else None
            )
            run = self._runner.fit(final.name, final.trial.recipe, seed, rows=rows)
            if run.progress.diverged:
                return None
            network, best_weights = run.network, run.best_weights
        with self._runner.computing():
            network.trained().load_state_dict(best_weights)
        return network

    def _outputs(self, network: Network) -> dict[str, Tensor]:
        train, val = self._context.train, self._context.val
        test = images_of(self._dataset, "test", train.device)
        counts = {"train": min(len(train), max(len(val), TRAIN_SAMPLE)), "val": len(val), "test": len(test)}
        splits = {"train": train, "val": val, "test": test}
        outputs = {name: predict(network, images, np.arange(counts[name])) for name, images in splits.items()}

        decided = outputs["test"].numpy() + self._runner.scorer_for(network.recipe).rule(outputs["val"].numpy()).bias
        lead = decided.max(1) - decided[np.arange(len(test)), test.labels]
        worst = np.argsort(-lead)[: min(MISTAKES, max(1, np.count_nonzero(lead)))]
        count = min(AUGMENTED, len(train))
        drawn = augment.draw_params(network.recipe.augment, count, self._context.shape.size, seed=0)
        params = {kind: torch.from_numpy(values) for kind, values in drawn.items()}
        return outputs | {
            "mistake_rows": torch.from_numpy(worst),
            "mistakes": _thumbnails(test.take(worst).cpu()),
            "augmented": _thumbnails(augment.apply(train.take(np.arange(count)).cpu(), params)),
        }

    def _curvature(self, network: Network) -> dict[str, float | None]:
        train = self._context.train
        rows = np.arange(min(len(train), max(8, network.shape.chunk // 4)))
        with sdpa_kernel(SDPBackend.MATH):  # The fast attention kernels have no second derivative.
            logits = network.eval()(train.take(rows))
            loss = F.cross_entropy(logits, torch.from_numpy(train.labels[rows]).to(train.device))
            return curvature(loss, [p for p in network.parameters() if p.requires_grad]) | {"images": len(rows)}


def _thumbnails(images: Tensor) -> Tensor:
    if (scale := THUMBNAIL_SIDE / max(images.shape[2:])) < 1:
        images = F.interpolate(images, [max(1, round(side * scale)) for side in images.shape[2:]], mode="area")
    return (images * 255).round().byte().permute(0, 2, 3, 1)
