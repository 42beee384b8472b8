"""Training one trial, and keeping its record."""

import time
from statistics import fmean

import torch

from spotsweep.formatting import describe
from spotsweep.search.searcher import Searcher
from spotsweep.state import keys
from spotsweep.state.records import Epoch, Trial, TrialState
from spotsweep.training import lanes
from spotsweep.training.checkpoint import as_safetensors, weights_sha256
from spotsweep.training.trainer import Trainer
from spotsweep.worker.runner import TrialRunner


class TrialTask:
    """Trains each repeat of one trial. `earlier` is the record that an earlier attempt left, if there is one."""

    def __init__(self, number: int, runner: TrialRunner, searcher: Searcher, earlier: Trial | None) -> None:
        self._runner = runner
        self._searcher = searcher
        self._sweep = runner.sweep
        trial = self._propose(number) if earlier is None else earlier
        self._trial = trial.model_copy(deep=True)

    def work(self) -> None:
        trial = self._trial
        while trial.state == "running":
            repeat = len(trial.best_epochs)
            name = self._checkpoint_name()
            seed = self._runner.seed(repeat)
            trainer = self._runner.fit(
                name, trial.recipe, seed, should_prune=self._should_prune, on_saved=self._publish
            )
            self._record_curve(trainer)
            if trainer.progress.diverged:
                self._end("diverged", "the loss is not finite. Lower optimizer.lr.", name)
                return
            trial.best_epochs.append(trainer.best_epoch)
            if repeat == 0:
                self._record_weights(trainer)
            if not trainer.done or len(trial.best_epochs) == self._sweep.spec.config.search.repeats:
                self._end("complete" if trainer.done else "pruned", None, name)
                return
            self._sweep.save(trial)
            self._runner.checkpoints(name).clear()

    def fail(self, error: str) -> None:
        self._end("failed", error, self._checkpoint_name())

    def _propose(self, number: int) -> Trial:
        """Ask the searcher for the trial's recipe, and save the trial's first record."""
        with lanes.turn():  # Samplers use torch, and change the warning filters that a watched step relies on.
            recipe, params = self._searcher.propose(number)
        trial = Trial(
            number=number,
            group=self._sweep.spec.plan[number].group,
            params=params,
            recipe=self._sweep.resolve(recipe),
            started=time.time(),
            threads=torch.get_num_threads(),
        )
        self._sweep.save(trial)
        return trial

    def _checkpoint_name(self) -> str:
        return f"trial-{self._trial.number}-{len(self._trial.best_epochs)}"

    def _should_prune(self, trainer: Trainer) -> bool:
        if self._trial.best_epochs:  # Only the first repeat can be pruned.
            return False
        curve = trainer.progress.curve
        return self._searcher.should_prune(self._trial.number, len(curve), curve[-1]["merit"])

    def _publish(self, trainer: Trainer) -> None:
        self._record_curve(trainer)
        self._sweep.save(self._trial)

    def _record_curve(self, trainer: Trainer) -> None:
        """Put this repeat's curve in the trial's record, and score the trial by the mean of its best epochs."""
        trial = self._trial
        sign = self._sweep.metadata.objective.sign
        curve = [Epoch(**epoch, val_score=sign * epoch["merit"]) for epoch in trainer.progress.curve]
        trial.curves = [*trial.curves[: len(trial.best_epochs)], curve]
        if curve:
            indices = [*trial.best_epochs, trainer.best_epoch]
            best = [epochs[index] for epochs, index in zip(trial.curves, indices, strict=True)]
            trial.score = fmean(epoch.val_score for epoch in best)
            trial.val_loss = fmean(epoch.val_loss for epoch in best)

    def _record_weights(self, trainer: Trainer) -> None:
        """Record the hash of the best weights. Unless the trial was pruned, store them and their logits too."""
        trial = self._trial
        trial.weights_sha256 = weights_sha256(trainer.best_weights)
        if trainer.done:
            self._sweep.store.put(keys.weights(trial.number), as_safetensors(trainer.best_weights))
            self._sweep.store.put(keys.logits(trial.number), as_safetensors({"val": trainer.best_logits}))

    def _end(self, state: TrialState, error: str | None, checkpoint_name: str) -> None:
        trial = self._trial
        trial.state = state
        trial.error = error
        trial.ended = time.time()
        if error:
            trial.score = trial.val_loss = trial.weights_sha256 = None
        self._sweep.save(trial)
        self._searcher.tell({trial.number: trial}, self._sweep.metadata.objective.sign)
        self._runner.checkpoints(checkpoint_name).clear()
        print(f"trial {trial.number} {state}: {error or trial.score} {describe(trial.params)}", flush=True)
