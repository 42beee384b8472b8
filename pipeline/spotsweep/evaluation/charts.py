"""The report's figures, as SVG."""

import io
import math
import warnings
from collections.abc import Callable
from functools import wraps
from typing import Any, Concatenate, ParamSpec

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullFormatter
from sklearn.metrics import precision_recall_curve, roc_curve

from spotsweep.evaluation.evaluate import Evaluation
from spotsweep.formatting import brief
from spotsweep.scoring import metrics
from spotsweep.state.records import Trial

WINNER, OTHER, FAINT = "#c2410c", "#2563eb", "#94a3b8"
STYLE: Any = {
    "svg.fonttype": "none",  # The browser draws the text, and has every script.
    "svg.hashsalt": "spotsweep",
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}
NAMED_CLASSES = 20
CURVES = 60
P = ParamSpec("P")


def chart(draw: Callable[Concatenate[Axes, P], None]) -> Callable[P, str]:
    @wraps(draw)
    def render(*args: P.args, **kwargs: P.kwargs) -> str:
        with matplotlib.rc_context(STYLE), warnings.catch_warnings(action="ignore"):
            figure, text = Figure((4.6, 3.4)), io.StringIO()
            figure.subplots_adjust(0.16, 0.16, 0.96, 0.96)
            draw(figure.add_subplot(), *args, **kwargs)
            figure.savefig(text, format="svg", metadata={"Date": None})
        return text.getvalue()

    return render


def _text(value: object, limit: int = 14) -> str:
    """Short, and not to be read as mathematics."""
    text = "".join(filter(str.isprintable, brief(value)))
    return (text if len(text) <= limit else text[: limit - 1] + "…").replace("$", r"\$")


@chart
def effect(axes: Axes, key: str, trials: list[Trial], metric: str, is_uniform: bool) -> None:
    """`trials` come best first."""
    having = [trial for trial in trials if key in trial.params]
    values, scores = [trial.params[key] for trial in having], np.array([trial.score for trial in having])
    if all(type(value) in (int, float) for value in values) and len(set(values)) > 4:
        places = np.array(values, float)
        if not is_uniform and places.min() > 0 and places.max() / places.min() > 20:
            axes.set_xscale("log")
            axes.xaxis.set_major_formatter(lambda value, _: f"{value:g}")
            axes.xaxis.set_minor_formatter(NullFormatter())
    else:
        distinct = {repr(value): value for value in values}.values()
        levels = sorted(distinct, key=lambda value: (type(value) in (int, float) and value, str(value)))
        columns = np.array([levels.index(value) for value in values])
        places = columns + np.random.default_rng(0).uniform(-0.15, 0.15, len(values))
        medians = [np.median(scores[columns == column]) for column in range(len(levels))]
        axes.hlines(medians, np.arange(len(levels)) - 0.3, np.arange(len(levels)) + 0.3, "black", lw=1)
        axes.set_xticks(range(len(levels)), [_text(level, max(6, 56 // len(levels))) for level in levels], fontsize=8)
    colours = [WINNER if trial is trials[0] else OTHER if trial.state == "complete" else FAINT for trial in having]
    axes.scatter(places[::-1], scores[::-1], 22, colours[::-1], alpha=0.8, linewidths=0)
    axes.set(xlabel=_text(key, 50), ylabel=f"validation {metric}")


@chart
def learning_curves(axes: Axes, trials: list[Trial], metric: str) -> None:
    shown = [trials[0], *trials[1 :: len(trials) // CURVES + 1]]
    for trial in reversed(shown):
        scores = [epoch.val_score for epoch in trial.curves[0]]
        colour, width = (WINNER, 2) if trial is trials[0] else (FAINT, 0.8)
        axes.plot(range(1, len(scores) + 1), scores, color=colour, lw=width)
        axes.plot(trial.best_epochs[0] + 1, scores[trial.best_epochs[0]], "o", color=colour, ms=2 + 2 * width)
        if len(scores) < trial.recipe.train.epochs:
            axes.plot(len(scores), scores[-1], "x", color=colour, ms=5)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set(xlabel="epoch", ylabel=f"validation {metric}")


@chart
def losses(axes: Axes, trial: Trial) -> None:
    curve, epochs = trial.curves[0], range(1, len(trial.curves[0]) + 1)
    axes.plot(epochs, [epoch.train_loss for epoch in curve], ".-", color=OTHER, label="training, as augmented")
    axes.plot(epochs, [epoch.val_loss for epoch in curve], ".-", color=WINNER, label="validation")
    axes.axvline(trial.best_epochs[0] + 1, color=FAINT, ls=":", label="kept epoch")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set(xlabel="epoch", ylabel="loss")
    axes.legend()


@chart
def confusion(axes: Axes, evaluation: Evaluation) -> None:
    classes = evaluation.data.classes
    cells = min(len(classes), 500)  # Beyond that, neighbouring classes share a cell.
    truths, answers = (each * cells // len(classes) for each in (evaluation.labels["test"], evaluation.decisions))
    matrix = np.bincount(truths * cells + answers, minlength=cells**2).reshape(cells, cells)
    shares = matrix / matrix.sum(1, keepdims=True).clip(min=1)
    extent = (-0.5, len(classes) - 0.5, len(classes) - 0.5, -0.5)
    axes.imshow(np.sqrt(shares), "Blues", vmin=0, vmax=1, interpolation="none", extent=extent)
    axes.set(xlabel="answer", ylabel="truth")
    if len(classes) <= NAMED_CLASSES:
        axes.figure.subplots_adjust(0.2, 0.27, 0.98, 0.98)
        axes.set_xticks(range(cells), map(_text, classes), rotation=45, ha="right", fontsize=7)
        axes.set_yticks(range(cells), map(_text, classes), fontsize=7)
        for truth, answer in zip(*np.nonzero(matrix), strict=True):
            colour, size = "white" if shares[truth, answer] > 0.4 else "black", min(10, 65 / cells)
            axes.text(answer, truth, matrix[truth, answer], ha="center", va="center", color=colour, size=size)


@chart
def operating_points(axes: Axes, evaluation: Evaluation, kind: str) -> None:
    """The `roc` or `precision-recall` curve of the positive class, or of each class, with a dot where it is served."""
    labels, rates, positive = evaluation.labels["test"], evaluation.counts.rates(), evaluation.objective.positive
    scores = metrics.class_scores(evaluation.rule.correct(evaluation.logits["test"]))
    present = [label for label in np.unique(labels) if positive in (None, label) and not (labels == label).all()]
    for label in present[:: math.ceil(len(present) / CURVES) or 1]:
        if kind == "roc":
            x, y, _ = roc_curve(labels == label, scores[:, label])
            point = rates["fpr"][label], rates["recall"][label]
        else:
            y, x, _ = precision_recall_curve(labels == label, scores[:, label])
            point = rates["recall"][label], rates["precision"][label]
        axes.plot(x, y, color=OTHER, lw=1.5 if len(present) == 1 else 0.7, alpha=0.7)
        axes.plot(*point, "o", color=WINNER, ms=6 if len(present) == 1 else 3, zorder=3)
    x_name, y_name = ("false positive rate", "recall") if kind == "roc" else ("recall", "precision")
    axes.set(xlabel=x_name, ylabel=y_name, xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))


@chart
def reliability(axes: Axes, evaluation: Evaluation) -> None:
    axes.plot([0, 1], [0, 1], ":", color="black", lw=0.8)
    labels, positive = evaluation.labels["test"], evaluation.objective.positive
    stages = [("before", evaluation.uncalibrated, FAINT), ("after", evaluation.probabilities, OTHER)]
    for name, probabilities, colour in stages:
        confidence, accuracy, share = metrics.reliability(labels, probabilities, positive)
        axes.plot(confidence, accuracy, color=colour, lw=1, label=f"{name} calibration")
        axes.scatter(confidence, accuracy, 6 + 150 * share, colour)
    axes.set(xlabel="probability given", ylabel="share that was true")
    axes.legend(loc="lower right")
