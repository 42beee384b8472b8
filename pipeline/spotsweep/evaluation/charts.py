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

ORANGE = "#c2410c"
BLUE = "#2563eb"
GREY = "#94a3b8"
STYLE: Any = {
    "svg.fonttype": "none",  # The browser draws the text, and has fonts for every script.
    "svg.hashsalt": "spotsweep",
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}
MAX_NAMED_CLASSES = 20  # A larger confusion matrix shows neither names nor counts.
MAX_MATRIX_SIDE = 500  # With more classes than this, neighbouring classes share a cell of the confusion matrix.
MAX_CURVES = 60
P = ParamSpec("P")


def chart(draw: Callable[Concatenate[Axes, P], None]) -> Callable[P, str]:
    """Turn a function that draws on axes into one that takes its other arguments and returns the SVG."""

    @wraps(draw)
    def render(*args: P.args, **kwargs: P.kwargs) -> str:
        with matplotlib.rc_context(STYLE), warnings.catch_warnings(action="ignore"):
            figure = Figure((4.6, 3.4))
            figure.subplots_adjust(0.16, 0.16, 0.96, 0.96)
            draw(figure.add_subplot(), *args, **kwargs)
            svg = io.StringIO()
            figure.savefig(svg, format="svg", metadata={"Date": None})
        return svg.getvalue()

    return render


@chart
def effect(axes: Axes, key: str, trials: list[Trial], metric: str, is_uniform: bool) -> None:
    """Plot the trials' scores against one hyperparameter. The winner comes first in `trials`."""
    shown = [trial for trial in trials if key in trial.params]
    values = [trial.params[key] for trial in shown]
    scores = np.array([trial.score for trial in shown])
    if all(_is_number(value) for value in values) and len(set(values)) > 4:
        positions = _numeric_axis(axes, values, is_uniform)
    else:
        positions = _categorical_axis(axes, values, scores)
    colours = [_dot_colour(trial, winner=trials[0]) for trial in shown]
    axes.scatter(positions[::-1], scores[::-1], 22, colours[::-1], alpha=0.8, linewidths=0)
    axes.set(xlabel=_label(key, 50), ylabel=f"validation {metric}")


@chart
def learning_curves(axes: Axes, trials: list[Trial], metric: str) -> None:
    """Plot the validation score by epoch for the winner, which comes first in `trials`, and a sample of the others."""
    winner = trials[0]
    stride = len(trials) // MAX_CURVES + 1
    for trial in reversed([winner, *trials[1::stride]]):
        scores = [epoch.val_score for epoch in trial.curves[0]]
        best_epoch = trial.best_epochs[0]
        colour = ORANGE if trial is winner else GREY
        width = 2 if trial is winner else 0.8
        axes.plot(range(1, len(scores) + 1), scores, color=colour, lw=width)
        axes.plot(best_epoch + 1, scores[best_epoch], "o", color=colour, ms=2 + 2 * width)
        if len(scores) < trial.recipe.train.epochs:
            axes.plot(len(scores), scores[-1], "x", color=colour, ms=5)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set(xlabel="epoch", ylabel=f"validation {metric}")


@chart
def losses(axes: Axes, trial: Trial) -> None:
    curve = trial.curves[0]
    epochs = range(1, len(curve) + 1)
    axes.plot(epochs, [epoch.train_loss for epoch in curve], ".-", color=BLUE, label="training, as augmented")
    axes.plot(epochs, [epoch.val_loss for epoch in curve], ".-", color=ORANGE, label="validation")
    axes.axvline(trial.best_epochs[0] + 1, color=GREY, ls=":", label="best epoch")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set(xlabel="epoch", ylabel="loss")
    axes.legend()


@chart
def confusion(axes: Axes, evaluation: Evaluation) -> None:
    classes = evaluation.data.classes
    side = min(len(classes), MAX_MATRIX_SIDE)
    rows = evaluation.labels["test"] * side // len(classes)
    columns = evaluation.decisions * side // len(classes)
    matrix = np.bincount(rows * side + columns, minlength=side**2).reshape(side, side)
    shares = matrix / matrix.sum(1, keepdims=True).clip(min=1)
    extent = (-0.5, len(classes) - 0.5, len(classes) - 0.5, -0.5)
    axes.imshow(np.sqrt(shares), "Blues", vmin=0, vmax=1, interpolation="none", extent=extent)
    axes.set(xlabel="predicted class", ylabel="true class")
    if len(classes) <= MAX_NAMED_CLASSES:
        _annotate_confusion(axes, classes, matrix, shares)


@chart
def operating_points(axes: Axes, evaluation: Evaluation, kind: str) -> None:
    """Plot the `roc` or `precision-recall` curve of the positive class, or of each class, and its operating point."""
    labels = evaluation.labels["test"]
    rates = evaluation.counts.rates()
    positive = evaluation.objective.positive
    scores = metrics.class_scores(evaluation.rule.calibrated_logits(evaluation.logits["test"]))
    present = [label for label in np.unique(labels) if positive in (None, label) and not (labels == label).all()]
    stride = math.ceil(len(present) / MAX_CURVES) or 1
    for label in present[::stride]:
        if kind == "roc":
            x, y, _ = roc_curve(labels == label, scores[:, label])
            point = rates["fpr"][label], rates["recall"][label]
        else:
            y, x, _ = precision_recall_curve(labels == label, scores[:, label])
            point = rates["recall"][label], rates["precision"][label]
        axes.plot(x, y, color=BLUE, lw=1.5 if len(present) == 1 else 0.7, alpha=0.7)
        axes.plot(*point, "o", color=ORANGE, ms=6 if len(present) == 1 else 3, zorder=3)
    x_name, y_name = ("false positive rate", "recall") if kind == "roc" else ("recall", "precision")
    axes.set(xlabel=x_name, ylabel=y_name, xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))


@chart
def reliability(axes: Axes, evaluation: Evaluation) -> None:
    """Plot the reliability diagram of the test images, before and after calibration."""
    axes.plot([0, 1], [0, 1], ":", color="black", lw=0.8)
    labels = evaluation.labels["test"]
    stages = [("before", evaluation.uncalibrated, GREY), ("after", evaluation.probabilities, BLUE)]
    for name, probabilities, colour in stages:
        confidence, accuracy, share = metrics.reliability(labels, probabilities, evaluation.objective.positive)
        axes.plot(confidence, accuracy, color=colour, lw=1, label=f"{name} calibration")
        axes.scatter(confidence, accuracy, 6 + 150 * share, colour)
    axes.set(xlabel="predicted probability", ylabel="observed frequency")
    axes.legend(loc="lower right")


def _numeric_axis(axes: Axes, values: list[Any], is_uniform: bool) -> np.ndarray:
    """Return the values' positions, and make the x axis logarithmic if they span a wide range."""
    positions = np.array(values, float)
    if not is_uniform and positions.min() > 0 and positions.max() / positions.min() > 20:
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter(lambda value, _: f"{value:g}")
        axes.xaxis.set_minor_formatter(NullFormatter())
    return positions


def _categorical_axis(axes: Axes, values: list[Any], scores: np.ndarray) -> np.ndarray:
    """Give each distinct value a column with a line at its median score, and return the values' jittered positions."""
    distinct = {repr(value): value for value in values}.values()
    levels = sorted(distinct, key=lambda value: (value if _is_number(value) else 0, str(value)))
    columns = np.array([levels.index(value) for value in values])
    jitter = np.random.default_rng(0).uniform(-0.15, 0.15, len(values))
    medians = [np.median(scores[columns == column]) for column in range(len(levels))]
    centres = np.arange(len(levels))
    axes.hlines(medians, centres - 0.3, centres + 0.3, "black", lw=1)
    max_length = max(6, 56 // len(levels))
    axes.set_xticks(range(len(levels)), [_label(level, max_length) for level in levels], fontsize=8)
    return columns + jitter


def _annotate_confusion(axes: Axes, classes: list[str], matrix: np.ndarray, shares: np.ndarray) -> None:
    """Name the classes on both axes, and write its count in each cell that is not empty."""
    axes.figure.subplots_adjust(0.2, 0.27, 0.98, 0.98)
    axes.set_xticks(range(len(classes)), map(_label, classes), rotation=45, ha="right", fontsize=7)
    axes.set_yticks(range(len(classes)), map(_label, classes), fontsize=7)
    size = min(10, 65 / len(classes))
    for row, column in zip(*np.nonzero(matrix), strict=True):
        colour = "white" if shares[row, column] > 0.4 else "black"
        axes.text(column, row, matrix[row, column], ha="center", va="center", color=colour, size=size)


def _dot_colour(trial: Trial, winner: Trial) -> str:
    if trial is winner:
        return ORANGE
    return BLUE if trial.state == "complete" else GREY


def _is_number(value: object) -> bool:
    return type(value) in (int, float)  # `isinstance` would count a bool.


def _label(value: object, max_length: int = 14) -> str:
    """Return the value as short, printable text that matplotlib does not read as mathematics."""
    text = "".join(filter(str.isprintable, brief(value)))
    if len(text) > max_length:
        text = text[: max_length - 1] + "…"
    return text.replace("$", r"\$")
