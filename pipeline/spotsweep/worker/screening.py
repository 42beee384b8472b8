"""Dropping the weaker backbones of `search.probe_backbones` on a subsample, before all their features are computed."""

import time

import numpy as np

from spotsweep.spec.resolve import ResolvedRecipe
from spotsweep.state.records import Epoch, Trial
from spotsweep.training.device import free_gpu_memory
from spotsweep.training.linear import ENOUGH_HELD_OUT
from spotsweep.training.network import Network
from spotsweep.training.probe import LinearProbe
from spotsweep.worker.runner import Paused, TrialRunner

MIN_IMAGES = 200
IMAGES_PER_CLASS = 5
MAX_SURVIVORS = 2
LOSS_RATIO = 1.15  # A backbone survives if its loss is within this factor of the best one's,
LOSS_SLACK = 0.02  # plus this much, which counts when both are nearly flawless.


def subsample(runner: TrialRunner) -> np.ndarray:
    """Return enough of the first training rows to show each class. In the order of their hashes, they are random."""
    labels = np.array(runner.sweep.task.strata(runner.sweep.manifest.labels[: runner.context.train_count]))
    return np.arange(min(max(MIN_IMAGES, rows_to_show_each_class(labels)), ENOUGH_HELD_OUT, len(labels)))


def rows_to_show_each_class(labels: np.ndarray) -> int:
    """Return the length of the shortest prefix that has IMAGES_PER_CLASS of each class, or all of a rarer one."""
    return 1 + max(int(np.flatnonzero(labels == label)[:IMAGES_PER_CLASS][-1]) for label in np.unique(labels))


def screen(recipe: ResolvedRecipe, runner: TrialRunner) -> Epoch:
    """Cross-validate a probe on the subsample. If told to stop first, raise Paused."""
    began = time.monotonic()
    context = runner.context
    rows = subsample(runner)
    with runner.computing():
        free_gpu_memory()
        network = Network(recipe, context.shape, context.files, runner.seed(0)).to(context.images.device)
        probe = LinearProbe(network, context)
        fit = probe.fit(rows, runner.is_stopping)
    if fit is None:
        raise Paused
    objective_value = runner.objective_on(recipe, rows)(fit.held_out_logits.numpy())
    with runner.computing():
        train_loss = context.mean_loss(probe.logits(rows), rows).item()
    return Epoch(
        train_loss=train_loss,
        val_loss=context.mean_loss(fit.held_out_logits, rows).item(),
        val_score=runner.sweep.metadata.objective.sign * objective_value,
        lr=0,
        seconds=time.monotonic() - began,
        time=time.time(),
    )


def has_lost(screening: Epoch, runner: TrialRunner, trials: list[Trial]) -> bool:
    """Whether other backbones did so much better on the subsample that this one is not worth the remaining images."""
    if len(subsample(runner)) == runner.context.train_count:
        return False
    losses = [trial.screening.val_loss for trial in trials if trial.screening and not trial.error]
    ahead = sum(loss < screening.val_loss for loss in losses)
    return ahead >= MAX_SURVIVORS or screening.val_loss > LOSS_RATIO * min(losses) + LOSS_SLACK
