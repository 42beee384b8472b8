"""The figures that show how the served model does on the test images."""

import math

import numpy as np
from matplotlib.axes import Axes
from sklearn.metrics import precision_recall_curve, roc_curve

from spotsweep.evaluation.figures import BLUE, GREY, ORANGE, PALETTE, chart
from spotsweep.scoring.metrics import Reliability
from spotsweep.tasks.per_class import PerClassScores

MAX_CURVES = 60
MAX_DOTS = 2_000


@chart
def heatmap(axes: Axes, matrix: np.ndarray, classes: int) -> None:
    """Draw a confusion matrix that is too large for a table. Classes are numbered from 1."""
    shares = matrix / matrix.sum(1, keepdims=True).clip(min=1)
    extent = (0.5, classes + 0.5, classes + 0.5, 0.5)
    axes.imshow(np.sqrt(shares), "Blues", vmin=0, vmax=1, interpolation="none", extent=extent)
    axes.set(xlabel="predicted class", ylabel="true class")


def curve_colours(scores: PerClassScores) -> dict[int, str]:
    """Return a colour for the positive class, or else for the classes with the lowest AUC."""
    weakest = np.argsort(scores.aucs, kind="stable")
    labels = [int(label) for label in weakest if scores.objective.positive in (None, label)]
    return dict(zip([label for label in labels if not math.isnan(scores.aucs[label])], PALETTE, strict=False))


@chart
def operating_points(axes: Axes, scores: PerClassScores, kind: str) -> None:
    """Plot each class's `roc` or `precision-recall` curve, with a dot where the served model operates."""
    colours = curve_colours(scores)
    defined = np.flatnonzero(~np.isnan(scores.aucs)).tolist()
    others = [label for label in defined if label not in colours and scores.objective.positive is None]
    for label in [*others[:: len(others) // MAX_CURVES + 1], *reversed(colours)]:
        if kind == "roc":
            x, y, _ = roc_curve(scores.is_of(label), scores.rankings[:, label])
            point = scores.rates["fpr"][label], scores.rates["recall"][label]
        else:
            y, x, _ = precision_recall_curve(scores.is_of(label), scores.rankings[:, label])
            point = scores.rates["recall"][label], scores.rates["precision"][label]
        axes.plot(x, y, color=colours.get(label, GREY), lw=1.4 if label in colours else 0.5)
        if label in colours:
            axes.plot(*point, "o", color=colours[label], ms=5, zorder=3)
    x_name, y_name = ("false positive rate", "recall") if kind == "roc" else ("recall", "precision")
    axes.set(xlabel=x_name, ylabel=y_name, xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))


@chart
def reliability(axes: Axes, before: Reliability, after: Reliability) -> None:
    axes.plot([0, 1], [0, 1], ":", color="black", lw=0.8)
    for diagram, colour in ((before, GREY), (after, BLUE)):
        axes.plot(diagram.confidence, diagram.frequency, color=colour, lw=1)
        axes.scatter(diagram.confidence, diagram.frequency, 6 + 150 * diagram.share, colour)
    axes.set(xlabel="predicted probability", ylabel="observed frequency")


@chart
def predicted_against_true(axes: Axes, truth: np.ndarray, predicted: np.ndarray, half_width: float) -> None:
    """Plot a sample of the predictions, over the band in which an interval holds the truth."""
    ends = np.array([min(truth.min(), predicted.min()), max(truth.max(), predicted.max())])
    axes.fill_between(ends, ends - half_width, ends + half_width, color=GREY, alpha=0.25, lw=0)
    axes.plot(ends, ends, color=ORANGE, lw=1)
    axes.scatter(truth[:MAX_DOTS], predicted[:MAX_DOTS], 14, BLUE, alpha=0.4, linewidths=0)
    axes.set(xlabel="true", ylabel="predicted")


@chart
def error_histogram(axes: Axes, errors: np.ndarray) -> None:
    axes.hist(errors, bins=min(40, 5 + len(errors) // 10), color=BLUE)
    axes.axvline(0, color=ORANGE, lw=1)
    axes.set(xlabel="predicted minus true", ylabel="images")
