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
    def __init__(self, number: int, runner: TrialRunner, searcher: Searcher, earlier: Trial | None) -> None:
        self._runner, self._searcher, self._sweep = runner, searcher, runner.sweep
        if earlier is None:
            with lanes.turn():  # Samplers use torch, and change the warning filters that a watched step relies on.
                recipe, params = searcher.propose(number)
            group, threads = self._sweep.spec.plan[number].group, torch.get_num_threads()
            earlier = Trial(
                number=number,
                group=group,
                params=params,
                recipe=self._sweep.resolve(recipe),
                started=time.time(),
                threads=threads,
            )
            self._sweep.save(earlier)
        self._trial = earlier.model_copy(deep=True)

    def work(self) -> None:
        trial, config = self._trial, self._sweep.spec.config
        while trial.state == "running":
            repeat = len(trial.best_epochs)
            name, seed = self._name(), self._runner.seed(repeat)
            run = self._runner.fit(name, trial.recipe, seed, should_prune=self._prune, on_saved=self._publish)
            self._note(run)
            if run.progress.diverged:
                return self._end("diverged", "the loss is not finite. Lower optimizer.lr.", name)
            trial.best_epochs.append(run.best_epoch)
            if repeat == 0:
                trial.weights_sha256 = weights_sha256(run.best_weights)
            if repeat == 0 and run.done:
                self._sweep.store.put(keys.weights(trial.number), as_safetensors(run.best_weights))
                self._sweep.store.put(keys.logits(trial.number), as_safetensors({"val": run.best_logits}))
            if not run.done or len(trial.best_epochs) == config.search.repeats:
                return self._end("complete" if run.done else "pruned", None, name)
            self._sweep.save(trial)
            self._runner.checkpoints(name).clear()
        return None

    def fail(self, error: str) -> None:
        self._end("failed", error, self._name())

    def _name(self) -> str:
        return f"trial-{self._trial.number}-{len(self._trial.best_epochs)}"

    def _prune(self, run: Trainer) -> bool:
        curve = run.progress.curve
        return not self._trial.best_epochs and self._searcher.should_prune(
            self._trial.number, len(curve), curve[-1]["merit"]
        )

    def _publish(self, run: Trainer) -> None:
        self._note(run)
        self._sweep.save(self._trial)

    def _note(self, run: Trainer) -> None:
        trial, sign = self._trial, self._sweep.metadata.objective.sign
        curve = [Epoch(**epoch, val_score=sign * epoch["merit"]) for epoch in run.progress.curve]
        trial.curves = [*trial.curves[: len(trial.best_epochs)], curve]
        if curve:
            indices = [*trial.best_epochs, run.best_epoch]
            best = [epochs[index] for epochs, index in zip(trial.curves, indices, strict=True)]
            trial.score, trial.val_loss = fmean(e.val_score for e in best), fmean(e.val_loss for e in best)

    def _end(self, state: TrialState, error: str | None, checkpoints: str) -> None:
        trial = self._trial
        trial.state, trial.error, trial.ended = state, error, time.time()
        if error:
            trial.score = trial.val_loss = trial.weights_sha256 = None
        self._sweep.save(trial)
        self._searcher.tell({trial.number: trial}, self._sweep.metadata.objective.sign)
        self._runner.checkpoints(checkpoints).clear()
        print(f"trial {trial.number} {state}: {error or trial.score} {describe(trial.params)}", flush=True)
