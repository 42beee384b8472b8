"""Training one trial, and keeping its record."""

import time
from statistics import fmean
from typing import Any

import numpy as np
import torch
from safetensors.torch import load

from spotsweep.formatting import describe
from spotsweep.search.searcher import Searcher
from spotsweep.spec.recipe import Recipe
from spotsweep.state import keys
from spotsweep.state.records import Epoch, Trial, TrialState
from spotsweep.training import lanes
from spotsweep.training.checkpoint import as_safetensors, weights_sha256
from spotsweep.training.context import Split
from spotsweep.worker.faults import Failed
from spotsweep.worker.runner import AnyTrainer, TrialRunner, log_line
from spotsweep.worker.screening import has_lost, screen


class TrialTask:
    """Trains a trial's networks: one for each fold of each repeat.

    `earlier` is the record that an earlier task or attempt left, if there is one.
    """

    def __init__(self, number: int, runner: TrialRunner, searcher: Searcher, earlier: Trial | None) -> None:
        self._runner = runner
        self._searcher = searcher
        self._sweep = runner.sweep
        self._spec = runner.sweep.spec
        self._folds = self._spec.config.search.folds or 1
        trial = self._propose(number) if earlier is None else earlier
        self._trial = trial.model_copy(deep=True)

    def work(self) -> None:
        trial = self._trial
        if self._spec.is_probe(trial.number):
            if trial.screening is None:
                trial.screening = screen(trial.recipe, self._runner)
                self._sweep.save(trial)
                return  # Another task goes on with it, once every backbone has been screened.
            is_behind = has_lost(trial.screening, self._runner, list(self._sweep.trials().values()))
            if is_behind and not self._sweep.is_earlier_winner(trial):
                self._prune_on_screening(trial.screening)
        elif self._spec.backbones and not self._sweep.best_backbone():
            raise Failed("no backbone could be probed, so there is none to fine-tune.")
        while trial.state == "running":
            self._train_next_network()

    def fail(self, error: str) -> None:
        self._end("failed", error, self._checkpoint_name())

    def _propose(self, number: int) -> Trial:
        """Choose the trial's recipe, and save the trial's first record."""
        recipe, params = self._choose(number)
        if self._spec.backbones:
            params |= {"model.name": recipe.model.name, "model.freeze": recipe.model.freeze}
        trial = Trial(
            number=number,
            group=self._spec.plan[number].group,
            params=params,
            recipe=self._sweep.resolve(recipe),
            started=time.time(),
            threads=torch.get_num_threads(),
        )
        self._sweep.save(trial)
        return trial

    def _choose(self, number: int) -> tuple[Recipe, dict[str, Any]]:
        if self._spec.is_probe(number):
            return self._spec.probe_recipe(number), {}
        with lanes.turn():  # Samplers use torch, and change the warning filters that a watched step relies on.
            recipe, params = self._searcher.propose(number)
        backbone = self._sweep.best_backbone()
        return recipe.with_model(name=backbone) if backbone else recipe, dict(params)

    def _train_next_network(self) -> None:
        trial = self._trial
        index = len(trial.best_epochs)
        repeat, fold = divmod(index, self._folds)
        context = self._runner.context
        split = context.fold(fold, self._folds) if self._folds > 1 else context.holdout
        name = self._checkpoint_name()
        seed = self._runner.seed(repeat)
        title = self._title(repeat, fold)
        trainer = self._runner.fit(name, trial.recipe, split, seed, self._should_prune, self._publish, title)
        self._record_curve(trainer)
        if trainer.progress.diverged:
            self._end("diverged", "the loss is not finite. Lower optimizer.lr.", name)
            return
        trial.best_epochs.append(trainer.best_epoch)
        if index == 0:
            self._record_weights(trainer)
        if trainer.done:
            self._record_logits(trainer, split, repeat, is_last_fold=fold == self._folds - 1)
        if not trainer.done or len(trial.best_epochs) == self._spec.networks(trial.recipe):
            self._end("complete" if trainer.done else "pruned", None, name)
        else:
            self._sweep.save(trial)
            self._runner.checkpoints(name).clear()

    def _title(self, repeat: int, fold: int) -> str:
        """Name one of the trial's networks for the log."""
        words = [f"trial {self._trial.number}"]
        if self._spec.config.search.repeats > 1:
            words.append(f"repeat {repeat}")
        if self._folds > 1:
            words.append(f"fold {fold}")
        return " ".join(words)

    def _checkpoint_name(self) -> str:
        return f"trial-{self._trial.number}-{len(self._trial.best_epochs)}"

    def _should_prune(self, trainer: AnyTrainer) -> bool:
        if self._trial.best_epochs:  # Only the first network can be pruned.
            return False
        curve = trainer.progress.curve
        return self._searcher.should_prune(self._trial.number, len(curve), curve[-1]["merit"])

    def _prune_on_screening(self, screening: Epoch) -> None:
        trial = self._trial
        trial.curves = [[screening]]
        trial.best_epochs = [0]
        trial.score = screening.val_score
        trial.val_loss = screening.val_loss
        self._end("pruned", None, self._checkpoint_name())

    def _publish(self, trainer: AnyTrainer) -> None:
        self._record_curve(trainer)
        self._sweep.save(self._trial)

    def _record_curve(self, trainer: AnyTrainer) -> None:
        """Put this network's curve in the trial's record, and score the trial by the mean of its best epochs."""
        trial = self._trial
        sign = self._sweep.metadata.objective.sign
        curve = [Epoch(**epoch, val_score=sign * epoch["merit"]) for epoch in trainer.progress.curve]
        trial.curves = [*trial.curves[: len(trial.best_epochs)], curve]
        if curve:
            indices = [*trial.best_epochs, trainer.best_epoch]
            best = [epochs[index] for epochs, index in zip(trial.curves, indices, strict=True)]
            trial.score = fmean(epoch.val_score for epoch in best)
            trial.val_loss = fmean(epoch.val_loss for epoch in best)

    def _record_weights(self, trainer: AnyTrainer) -> None:
        """Record the hash of the best weights. Unless the trial was pruned, store them too."""
        trial = self._trial
        trial.weights_sha256 = weights_sha256(trainer.best_weights)
        if trainer.done:
            self._sweep.store.put(keys.weights(trial.number), as_safetensors(trainer.best_weights))

    def _record_logits(self, trainer: AnyTrainer, split: Split, repeat: int, is_last_fold: bool) -> None:
        """Add a network's validation logits to the stored ones. Once folds cover every image, score them as one."""
        trial = self._trial
        context = self._runner.context
        stored = self._sweep.store.get(keys.logits(trial.number))
        by_repeat = load(stored) if stored else {}
        name = f"val-{repeat}" if repeat else "val"
        if self._folds == 1:
            by_repeat[name] = trainer.best_logits
        else:
            logits = by_repeat.setdefault(name, torch.zeros(len(context.images), context.shape.classes))
            logits[split.val] = trainer.best_logits
        self._sweep.store.put(keys.logits(trial.number), as_safetensors(by_repeat))
        if self._folds > 1 and is_last_fold:
            objective = self._runner.objective_on(trial.recipe, np.arange(len(context.images)))
            mean = fmean(objective(logits.numpy()) for logits in by_repeat.values())
            trial.score = self._sweep.metadata.objective.sign * mean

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
        log_line(f"trial {trial.number} {state}: {error or trial.score} {describe(trial.params)}")
