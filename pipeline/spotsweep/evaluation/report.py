"""report.html: one file that needs no network and runs no script."""

import base64
import io
import math
from collections import Counter
from typing import Any

import jinja2
import numpy as np
from PIL import Image

from spotsweep.evaluation import charts
from spotsweep.evaluation.evaluate import Evaluation
from spotsweep.evaluation.verdict import verdict
from spotsweep.formatting import brief, describe, duration
from spotsweep.scoring import metrics
from spotsweep.search.importance import importances
from spotsweep.spec.space import Range, axes
from spotsweep.state.result import SweepResult

MISTAKES = 16


def render_report(evaluation: Evaluation, result: SweepResult, best_yaml: str) -> str:
    sweep, winner, trials = evaluation.sweep, evaluation.winner.final.trial, evaluation.trials
    scored = sweep.ranked(trials, "complete") + sweep.ranked(trials, "pruned")
    scored.sort(key=lambda trial: trial.number != winner.number)  # The charts take the first for the winner.
    keys = dict.fromkeys(key for trial in scored for key in trial.params)
    varied = [key for key in keys if len({repr(trial.params.get(key)) for trial in scored}) > 1]
    fit_metric = "balanced_accuracy" if evaluation.data.is_imbalanced else "accuracy"
    fit = {split: evaluation.score(split, fit_metric) for split in ("train", "val")}
    val_counts = np.array([count for count in evaluation.data.counts["val"] if count])
    # A mean over classes is as noisy as a plain accuracy on this many images.
    val_images = len(val_counts) ** 2 / (1 / val_counts).sum() if evaluation.data.is_imbalanced else val_counts.sum()

    loader = jinja2.PackageLoader(__package__, ".")
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters.update(brief=brief, describe=describe, duration=duration, svg=_svg, png=_png, share=_share)
    return environment.get_template("report.html.j2").render(
        e=evaluation,
        charts=charts,
        config=sweep.spec.config,
        result=result,
        winner=winner,
        scored=scored,
        ranked_by=sweep.metadata.objective.metric,
        states=Counter(trial.state for trial in trials.values()),
        training_seconds=sum(trial.seconds for trial in trials.values()),
        elapsed_seconds=max(trial.ended or trial.started for trial in trials.values()) - sweep.metadata.created,
        warning=evaluation.objective.too_few_images(evaluation.data),
        varied=varied,
        uniform={key for key, axis in axes(sweep.spec.space) if isinstance(axis, Range) and axis.kind != "log"},
        importance=importances(scored, varied, sweep.metadata.objective.sign),
        rates=evaluation.counts.rates(),
        aucs=metrics.aucs(evaluation.labels["test"], evaluation.rule.correct(evaluation.logits["test"])),
        fit=fit,
        fit_metric=fit_metric,
        verdict=verdict(fit["train"], fit["val"], val_images, winner.recipe),
        mistakes=_mistakes(evaluation),
        best_yaml=best_yaml,
    )


def _mistakes(evaluation: Evaluation) -> list[dict[str, Any]]:
    classes, labels, decisions = evaluation.data.classes, evaluation.labels["test"], evaluation.decisions
    names = evaluation.sweep.manifest.names[evaluation.data.rows("test")]
    pictures = {
        row: picture
        for each in evaluation.served
        for row, picture in zip(each.outputs["mistake_rows"].tolist(), each.outputs["mistakes"], strict=True)
    }
    mistakes = [
        {
            "picture": picture,
            "name": names[row],
            "truth": classes[labels[row]],
            "answer": classes[decisions[row]],
            "confidence": evaluation.probabilities[row, decisions[row]],
        }
        for row, picture in pictures.items()
        if decisions[row] != labels[row]
    ]
    return sorted(mistakes, key=lambda mistake: -mistake["confidence"])[:MISTAKES]


def _svg(text: str) -> str:
    return "data:image/svg+xml;base64," + base64.b64encode(text.encode()).decode()


def _png(pixels: np.ndarray) -> str:
    Image.fromarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels).save(file := io.BytesIO(), "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


def _share(value: float, metric: str = "") -> str:
    if math.isnan(value):
        return "undefined"
    return f"{value:.4f}" if metric in ("auc", "loss") else f"{value:.1%}"
