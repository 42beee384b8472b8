"""report.html: one file that needs no network and runs no script."""

import base64
import io
import math
from collections import Counter
from dataclasses import dataclass

import jinja2
import numpy as np
from PIL import Image

from spotsweep.evaluation import charts
from spotsweep.evaluation.evaluate import Evaluation
from spotsweep.evaluation.verdict import verdict
from spotsweep.formatting import brief, compact, describe, duration
from spotsweep.scoring import metrics
from spotsweep.scoring.objective import validation_counts
from spotsweep.search.importance import importances
from spotsweep.spec.space import Range, axes
from spotsweep.state.records import Trial
from spotsweep.state.result import SweepResult

MISTAKES_SHOWN = 16


@dataclass(frozen=True)
class Mistake:
    """A mistake is a test image that the served model classified wrongly."""

    pixels: np.ndarray
    name: str
    label: str
    predicted: str
    confidence: float


def render_report(evaluation: Evaluation, result: SweepResult, best_yaml: str) -> str:
    sweep = evaluation.sweep
    trials = evaluation.trials.values()
    winner = evaluation.winner.final.trial
    scored = _scored_trials(evaluation)
    varied = _varied_keys(scored)
    fit_metric = "balanced_accuracy" if evaluation.data.is_imbalanced else "accuracy"
    fit = {split: evaluation.score(split, fit_metric) for split in ("train", "val")}
    return _template().render(
        evaluation=evaluation,
        charts=charts,
        config=sweep.spec.config,
        result=result,
        winner=winner,
        scored=scored,
        ranked_by=sweep.metadata.objective.metric,
        states=Counter(trial.state for trial in trials),
        training_seconds=sum(trial.seconds for trial in trials),
        elapsed_seconds=max(trial.ended or trial.started for trial in trials) - sweep.metadata.created,
        warning=evaluation.objective.too_few_images(evaluation.data),
        varied=varied,
        has_curves=not all(trial.recipe.model.is_probe_only for trial in scored),
        uniform={key for key, axis in axes(sweep.spec.space) if isinstance(axis, Range) and axis.kind != "log"},
        importance=importances(
            [trial for trial in scored if not trial.screening], varied, sweep.metadata.objective.sign
        ),
        rates=evaluation.counts.rates(),
        aucs=metrics.aucs(evaluation.labels["test"], evaluation.rule.calibrated_logits(evaluation.logits["test"])),
        fit=fit,
        fit_metric=fit_metric,
        verdict=verdict(fit["train"], fit["val"], _effective_val_images(evaluation), winner.recipe),
        mistakes=_most_confident_mistakes(evaluation),
        best_yaml=best_yaml,
    )


def _template() -> jinja2.Template:
    loader = jinja2.PackageLoader(__package__, ".")
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters.update(brief=brief, describe=describe, duration=duration, svg=_svg, png=_png, score=_score)
    environment.filters["compact"] = compact
    return environment.get_template("report.html.j2")


def _scored_trials(evaluation: Evaluation) -> list[Trial]:
    """Return the complete and the pruned trials. The winner comes first, because the charts expect it there."""
    sweep = evaluation.sweep
    winner = evaluation.winner.final.trial
    scored = sweep.ranked(evaluation.trials, "complete") + sweep.ranked(evaluation.trials, "pruned")
    return sorted(scored, key=lambda trial: trial.number != winner.number)


def _varied_keys(trials: list[Trial]) -> list[str]:
    """Return the hyperparameters that do not have the same value in all of the trials."""
    keys = dict.fromkeys(key for trial in trials for key in trial.params)
    return [key for key in keys if len({repr(trial.params.get(key)) for trial in trials}) > 1]


def _effective_val_images(evaluation: Evaluation) -> float:
    """Return the number of images on which a plain accuracy is as noisy as the validation score that shows the fit."""
    by_class = validation_counts(evaluation.data, evaluation.objective.is_cross_validated)
    counts = np.array([count for count in by_class if count])
    if evaluation.data.is_imbalanced:  # The score is then a mean over classes.
        return len(counts) ** 2 / (1 / counts).sum()
    return counts.sum()


def _most_confident_mistakes(evaluation: Evaluation) -> list[Mistake]:
    classes = evaluation.data.classes
    names = evaluation.sweep.manifest.names[evaluation.data.rows("test")]
    images: dict[int, np.ndarray] = {}
    for member in evaluation.served:
        images.update(zip(member.outputs["mistake_rows"].tolist(), member.outputs["mistakes"], strict=True))
    mistakes = []
    for row, pixels in images.items():
        label = evaluation.labels["test"][row]
        predicted = evaluation.decisions[row]
        if predicted != label:
            confidence = evaluation.probabilities[row, predicted]
            mistakes.append(Mistake(pixels, names[row], classes[label], classes[predicted], confidence))
    return sorted(mistakes, key=lambda mistake: -mistake.confidence)[:MISTAKES_SHOWN]


def _svg(text: str) -> str:
    return "data:image/svg+xml;base64," + base64.b64encode(text.encode()).decode()


def _png(pixels: np.ndarray) -> str:
    image = Image.fromarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels)
    file = io.BytesIO()
    image.save(file, "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


def _score(value: float, metric: str = "") -> str:
    """Format AUC and loss as decimals, and every other score as a percentage."""
    if math.isnan(value):
        return "undefined"
    return f"{value:.4f}" if metric in ("auc", "loss") else f"{value:.1%}"
