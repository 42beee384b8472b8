"""Training one trial, and keeping its record."""

import time
from statistics import fmean

import torch

from spotsweep.records import Epoch, State, Trial
from spotsweep.search.fitting import Fitter
from spotsweep.search.strategy import Strategy
from spotsweep.training import lanes
from spotsweep.training.checkpoint import as_safetensors, weights_sha256
from spotsweep.training.run import Run
from spotsweep.wording import describe


class TrialTask:
    def __init__(self, number: int, fitter: Fitter, strategy: Strategy, earlier: Trial | None) -> None:
        self._fitter, self._strategy, self._sweep = fitter, strategy, fitter.sweep
        if earlier is None:
            with lanes.turn():  # Samplers use torch, and change the warning filters that a watched step relies on.
                recipe, params = strategy.propose(number)
            group, threads = self._sweep.spec.plan[number].group, torch.get_num_threads()
            earlier = Trial(
                number=number, group=group, params=params, recipe=recipe, started=time.time(), threads=threads
            )
            self._sweep.save(earlier)
        self._trial = earlier.model_copy(deep=True)

    def work(self) -> None:
        trial, config = self._trial, self._sweep.spec.config
        while trial.state == "running":
            repeat = len(trial.kept)
            name, seed = self._name(), self._fitter.seed(repeat)
            run = self._fitter.fit(name, trial.recipe, seed, should_prune=self._prune, on_saved=self._publish)
            self._note(run)
            if run.progress.diverged:
                return self._end("diverged", "the loss is not finite. Lower optimizer.lr.", name)
            trial.kept.append(run.best)
            if repeat == 0:
                trial.weights_sha256 = weights_sha256(run.kept)
            if repeat == 0 and run.done:
                self._sweep.store.put(f"weights/{trial.number:05}.safetensors", as_safetensors(run.kept))
                self._sweep.store.put(f"logits/{trial.number:05}.safetensors", as_safetensors({"val": run.kept_logits}))
            if not run.done or len(trial.kept) == config.search.repeats:
                return self._end("complete" if run.done else "pruned", None, name)
            self._sweep.save(trial)
            self._fitter.checkpoints(name).clear()
        return None

    def fail(self, error: str) -> None:
        self._end("failed", error, self._name())

    def _name(self) -> str:
        return f"trial-{self._trial.number}-{len(self._trial.kept)}"

    def _prune(self, run: Run) -> bool:
        curve = run.progress.curve
        return not self._trial.kept and self._strategy.should_prune(self._trial.number, len(curve), curve[-1]["merit"])

    def _publish(self, run: Run) -> None:
        self._note(run)
        self._sweep.save(self._trial)

    def _note(self, run: Run) -> None:
        trial, sign = self._trial, self._sweep.header.objective.sign
        curve = [Epoch(**epoch, val_score=sign * epoch["merit"]) for epoch in run.progress.curve]
        trial.curves = [*trial.curves[: len(trial.kept)], curve]
        if curve:
            indices = [*trial.kept, run.best]
            best = [epochs[index] for epochs, index in zip(trial.curves, indices, strict=True)]
            trial.score, trial.val_loss = fmean(e.val_score for e in best), fmean(e.val_loss for e in best)

    def _end(self, state: State, error: str | None, checkpoints: str) -> None:
        trial = self._trial
        trial.state, trial.error, trial.ended = state, error, time.time()
        if error:
            trial.score = trial.val_loss = trial.weights_sha256 = None
        self._sweep.save(trial)
        self._strategy.tell({trial.number: trial}, self._sweep.header.objective.sign)
        self._fitter.checkpoints(checkpoints).clear()
        print(f"trial {trial.number} {state}: {error or trial.score} {describe(trial.params)}", flush=True)
