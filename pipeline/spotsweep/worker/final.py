"""Testing a chosen network. It saves all that the report needs, so that the report needs no GPU and no images."""

import statistics
from contextlib import suppress
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from spotsweep.data.dataset import Dataset
from spotsweep.hashing import stable_seed
from spotsweep.state import keys
from spotsweep.state.records import Final, FinalKind, FinalOutcome, Profile
from spotsweep.store import read
from spotsweep.training import augment
from spotsweep.training.checkpoint import as_safetensors
from spotsweep.training.context import Split
from spotsweep.training.curvature import curvature
from spotsweep.training.device import free_gpu_memory
from spotsweep.training.export import latency_ms, onnx_predictor, to_onnx
from spotsweep.training.network import Network
from spotsweep.training.probe import LinearProbe
from spotsweep.training.trainer import predict
from spotsweep.worker.faults import Failed
from spotsweep.worker.runner import TrialRunner, images_of

MAX_MISTAKES = 48
AUGMENTED_EXAMPLES = 16
THUMBNAIL_SIDE = 96
MIN_TRAIN_SAMPLE = 200  # The sample of training images is as large as the validation split, but at least this.


class FinalTask:
    """Tests the winner, a retrain or an ensemble member, having trained it if need be; or profiles an architecture."""

    def __init__(self, final: Final, runner: TrialRunner, dataset: Dataset) -> None:
        self._final = final
        self._runner = runner
        self._dataset = dataset
        self._context = runner.context
        self._store = runner.sweep.store

    def work(self) -> None:
        if self._final.kind == FinalKind.PROFILE:
            self._measure_architecture()
        else:
            self._test()

    def _measure_architecture(self) -> None:
        network = self._new_network()
        with self._runner.computing():
            profile = _profile(network, to_onnx(network))
        self._end(FinalOutcome(state="complete", profile=profile))

    def _test(self) -> None:
        network = self._trained_network()
        if network is None and self._final.kind == FinalKind.WINNER:
            raise Failed("its loss was not finite when it was trained again. Set evaluate.refit: false.")
        if network is None:
            self._end(FinalOutcome(state="diverged"))
            return
        outcome = FinalOutcome(state="complete")
        if self._final.kind == FinalKind.WINNER:
            # Not every layer has a second derivative, and it takes far more memory than the first.
            with suppress(Failed), self._runner.computing(), suppress(torch.OutOfMemoryError):
                outcome.curvature = self._curvature(network)
        onnx = None if self._final.kind == FinalKind.RETRAIN else self._save_model(network, outcome)
        val_logits = self._out_of_sample_logits()
        with self._runner.computing():
            outputs = self._outputs(network.to(self._context.images.device), onnx, val_logits)
        self._store.put(keys.final_outputs(self._final.name), as_safetensors(outputs))
        self._end(outcome)

    def fail(self, error: str) -> None:
        self._end(FinalOutcome(state="failed", error=error))

    def _end(self, outcome: FinalOutcome) -> None:
        self._store.put(keys.final_outcome(self._final.name), outcome.model_dump_json().encode())
        self._runner.checkpoints(self._final.name).clear()

    def _new_network(self) -> Network:
        context = self._context
        with self._runner.computing():
            free_gpu_memory()
            network = Network(self._final.trial.recipe, context.shape, context.files, self._runner.seed(0))
            return network.to(context.images.device)

    def _trained_network(self) -> Network | None:
        """Return the network with its best weights, or None if its training diverged."""
        final = self._final
        if final.kind == FinalKind.WINNER and not final.refit:
            best_weights = load(read(self._store, keys.weights(final.trial.number)))
            network = self._new_network()
        else:
            seed = self._seed()
            trainer = self._runner.fit(final.name, final.trial.recipe, self._split(seed), seed)
            if trainer.progress.diverged:
                return None
            network = trainer.network
            best_weights = trainer.best_weights
        with self._runner.computing():
            network.trainable_part().load_state_dict(best_weights)
        return network

    def _seed(self) -> int:
        final = self._final
        if final.kind == FinalKind.WINNER:
            return self._runner.seed(0)
        return stable_seed(self._runner.sweep.spec.config.seed, final.kind, final.index)

    def _split(self, seed: int) -> Split:
        """A refit trains for as many epochs as were best in the search. An ensemble member gets a bootstrap sample."""
        final = self._final
        count = len(self._context.images) if final.refit else self._context.train_count
        rows = np.arange(count)
        if final.kind == FinalKind.ENSEMBLE_MEMBER:
            rows = np.random.default_rng(seed).integers(count, size=count)
        first_repeat = final.trial.best_epochs[: self._runner.sweep.spec.config.search.folds or 1]
        epochs = statistics.median_high(first_repeat) + 1 if final.refit else None
        return Split(rows, self._context.holdout.val, epochs)

    def _out_of_sample_logits(self) -> Tensor | None:
        """Return the trial's own validation logits, where they must stand in for the network's.

        They must if the network has trained on validation images, and if the sweep is scored on all its folds.
        """
        final = self._final
        has_folds = self._runner.sweep.spec.config.search.folds and final.kind != FinalKind.RETRAIN
        return load(read(self._store, keys.logits(final.trial.number)))["val"] if final.refit or has_folds else None

    def _outputs(self, network: Network, onnx: bytes | None, val_logits: Tensor | None) -> dict[str, Tensor]:
        """Return each split's logits, and thumbnails of the worst test mistakes and of augmented training images."""
        context = self._context
        holdout = context.holdout
        # On a CPU the export is up to twice as quick as torch.
        run = onnx_predictor(onnx) if onnx and context.images.device.type == "cpu" else partial(predict, network)
        if val_logits is None:
            val_logits = run(context.images, holdout.val)
        train_sample = holdout.train[: max(len(holdout.val), MIN_TRAIN_SAMPLE)]
        if network.recipe.model.is_probe_only:  # Its features are on disk already.
            train_logits = LinearProbe(network, context).logits(train_sample)
        else:
            train_logits = run(context.images, train_sample)
        test = images_of(self._dataset, ("test",), context.images.device)
        logits = {"train": train_logits, "val": val_logits, "test": run(test, np.arange(len(test)))}
        mistake_rows = self._worst_mistakes(val_logits.numpy(), logits["test"].numpy(), test.labels)
        return logits | {
            "mistake_rows": torch.from_numpy(mistake_rows),
            "mistakes": _thumbnails(test.take(mistake_rows).cpu()),
            "augmented": _thumbnails(self._augmented_examples(network)),
        }

    def _worst_mistakes(self, val_logits: np.ndarray, test_logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Return the test rows that the report would show for this network. There is always at least one."""
        sweep = self._runner.sweep
        objective = sweep.served_objective
        val_targets = self._context.images.labels[-len(val_logits) :]
        balance = self._final.trial.recipe.balance
        rule = sweep.task.fit_rule(objective, val_logits, val_targets, balance, for_selection=False)
        rows = sweep.task.scores(objective, rule, test_logits, targets, np.arange(len(targets))).worst_rows(
            MAX_MISTAKES
        )
        return rows if len(rows) else np.zeros(1, int)

    def _augmented_examples(self, network: Network) -> Tensor:
        train = self._context.images
        count = min(AUGMENTED_EXAMPLES, self._context.train_count)
        arrays = augment.draw_params(network.recipe.augment, count, self._context.shape.size, seed=0)
        params = {kind: torch.from_numpy(values) for kind, values in arrays.items()}
        return augment.apply(train.take(np.arange(count)).cpu(), params)

    def _curvature(self, network: Network) -> dict[str, float | None]:
        """Measure it on few images, since each goes through the network about a hundred times."""
        train = self._context.images
        rows = np.arange(min(self._context.train_count, max(2, network.shape.chunk // 8)))
        with sdpa_kernel(SDPBackend.MATH):  # The fast attention kernels have no second derivative.
            logits = network.eval()(train.take(rows))
            loss = self._context.mean_loss(logits, rows)
            parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
            return curvature(loss, parameters) | {"images": len(rows)}

    def _save_model(self, network: Network, outcome: FinalOutcome) -> bytes | None:
        """Store the weights, and store and return the ONNX export. If the export fails, the outcome gets the reason."""
        with self._runner.computing():
            weights = as_safetensors(network.model.state_dict())
        self._store.put(keys.final_weights(self._final.name), weights)
        try:
            with self._runner.computing():
                onnx = to_onnx(network)
                outcome.profile = _profile(network, onnx)
        except Failed as error:
            outcome.export_error = str(error)
            return None
        self._store.put(keys.final_onnx(self._final.name), onnx)
        return onnx


def _profile(network: Network, onnx: bytes) -> Profile:
    parameters = sum(parameter.numel() for parameter in network.parameters())
    return Profile(parameters=parameters, file_bytes=len(onnx), latency_ms=latency_ms(onnx, network.shape))


def _thumbnails(images: Tensor) -> Tensor:
    scale = THUMBNAIL_SIDE / max(images.shape[2:])
    if scale < 1:
        images = F.interpolate(images, [max(1, round(side * scale)) for side in images.shape[2:]], mode="area")
    return (images * 255).round().byte().permute(0, 2, 3, 1)
