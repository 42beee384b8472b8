"""report.html: one file that needs no network and runs no script."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from spotsweep.evaluation import figures, score_charts, search_charts
from spotsweep.evaluation.evaluate import Evaluation
from spotsweep.evaluation.importance import importances, varied_keys
from spotsweep.evaluation.next_sweep import NextSweep
from spotsweep.evaluation.templating import render
from spotsweep.spec.space import Range, axes
from spotsweep.state.records import Trial
from spotsweep.state.result import SweepResult

MISTAKES_SHOWN = 16


@dataclass(frozen=True)
class Mistake:
    """A mistake is a test image that the served model got wrong."""

    pixels: np.ndarray | None  # The finals keep the thumbnails of their own worst mistakes, which may be others.
    path: str
    label: str | float
    answer: list[Any]  # The predicted label, and then its confidence or its interval.


def render_report(evaluation: Evaluation, result: SweepResult, best_yaml: str, next_sweep: NextSweep) -> str:
    sweep = evaluation.sweep
    trials = evaluation.trials.values()
    objective = sweep.metadata.objective
    scored = _scored_trials(evaluation)
    diverged = [trial for trial in trials if trial.state == "diverged"]
    searched = [trial for trial in scored + diverged if not sweep.spec.is_probe(trial.number)]
    varied = varied_keys(searched, sweep.spec.swept)
    return render(
        f"{evaluation.task.name}/report.html.j2",
        evaluation=evaluation,
        test=evaluation.test,
        colours=figures,
        score_charts=score_charts,
        search_charts=search_charts,
        config=sweep.spec.config,
        result=result,
        winner=evaluation.winner.final.trial,
        metric=evaluation.objective.metric,
        ranked_by=objective.metric,
        scored=scored,
        searched=searched,
        varied=varied,
        importances=importances(searched, varied, objective.sign, evaluation.validation_noise) if varied else None,
        uniform={key for key, axis in axes(sweep.spec.space) if isinstance(axis, Range) and axis.kind != "log"},
        states=Counter("unfinished" if trial.state == "running" else trial.state for trial in trials),
        training_seconds=sum(trial.seconds for trial in trials),
        busy_seconds=busy_seconds(trials),
        warning=evaluation.task.too_few_images(evaluation.objective),
        mistakes=_worst_mistakes(evaluation),
        best_yaml=best_yaml,
        next_sweep=next_sweep,
    )


def _scored_trials(evaluation: Evaluation) -> list[Trial]:
    """Return the complete and the pruned trials. The winner comes first, because the charts expect it there."""
    sweep = evaluation.sweep
    winner = evaluation.winner.final.trial
    scored = sweep.ranked(evaluation.trials, "complete") + sweep.ranked(evaluation.trials, "pruned")
    return sorted(scored, key=lambda trial: trial.number != winner.number)


def busy_seconds(trials: Iterable[Trial]) -> float:
    """Return the wall-clock time during which any trial was training. The pauses between runs are left out."""
    epochs = chain.from_iterable(curve for trial in trials for curve in trial.curves)
    total = 0.0
    counted_until = 0.0
    for start, end in sorted((epoch.time - epoch.seconds, epoch.time) for epoch in epochs):
        total += max(0, end - max(start, counted_until))
        counted_until = max(counted_until, end)
    return total


def _worst_mistakes(evaluation: Evaluation) -> list[Mistake]:
    test = evaluation.test
    thumbnails: dict[int, np.ndarray] = {}
    for member in evaluation.served:
        thumbnails.update(zip(member.outputs["mistake_rows"].tolist(), member.outputs["mistakes"], strict=True))
    rows = test.worst_rows(MISTAKES_SHOWN)
    mistakes = []
    for row, answer in zip(rows, test.rule.answers(test.outputs[rows]), strict=True):
        in_manifest = evaluation.data.rows("test").start + row
        label = evaluation.task.show(evaluation.sweep.manifest.labels[in_manifest])
        mistakes.append(Mistake(thumbnails.get(row), evaluation.paths[in_manifest], label, answer))
    return mistakes
