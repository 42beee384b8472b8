"""The figures that show the search and the training."""

import textwrap
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, NullFormatter

from spotsweep.evaluation.figures import BLUE, GREY, ORANGE, chart
from spotsweep.formatting import brief, metric_name
from spotsweep.spec.space import is_number
from spotsweep.state.records import Trial

MAX_CURVES = 60
MAX_COLUMNS = 4  # A number with more distinct values gets a numeric axis.
AXIS_CHARACTERS = 40  # About so many fit along the x axis.


@chart
def effect(axes: Axes, key: str, trials: list[Trial], winner: Trial, metric: str, is_uniform: bool) -> None:
    """Plot the trials' scores against one hyperparameter. A diverged trial is a cross at the foot of the plot."""
    shown = [trial for trial in trials if key in trial.params]
    values = [trial.params[key] for trial in shown]
    scores = np.array([trial.score for trial in shown], float)
    if all(map(is_number, values)) and len(set(values)) > MAX_COLUMNS:
        positions = _numeric_axis(axes, values, is_uniform)
    else:
        positions = _categorical_axis(axes, values, scores)
    colours = [_dot_colour(trial, winner) for trial in shown]
    axes.scatter(positions[::-1], scores[::-1], 26, colours[::-1], alpha=0.8, linewidths=0)
    diverged = positions[np.isnan(scores)]
    axes.plot(diverged, 0 * diverged, "x", color="black", clip_on=False, transform=axes.get_xaxis_transform())
    axes.set_xlabel(key, parse_math=False)
    axes.set_ylabel(f"validation {metric_name(metric)}")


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
    axes.set(xlabel="epoch", ylabel=f"validation {metric_name(metric)}")


@chart
def losses(axes: Axes, trial: Trial) -> None:
    curve = trial.curves[0]
    epochs = range(1, len(curve) + 1)
    axes.plot(epochs, [epoch.train_loss for epoch in curve], ".-", color=BLUE)
    axes.plot(epochs, [epoch.val_loss for epoch in curve], ".-", color=ORANGE)
    axes.axvline(trial.best_epochs[0] + 1, color=GREY, ls=":")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set(xlabel="epoch", ylabel="loss")


def _numeric_axis(axes: Axes, values: list[Any], is_uniform: bool) -> np.ndarray:
    """Return the values' positions, and make the x axis logarithmic if they span a wide range."""
    positions = np.array(values, float)
    if not is_uniform and positions.min() > 0 and positions.max() / positions.min() > 20:
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter(lambda value, _: f"{value:g}")
        axes.xaxis.set_minor_formatter(NullFormatter())
    else:
        axes.xaxis.set_major_locator(MaxNLocator(4))
    return positions


def _categorical_axis(axes: Axes, values: list[Any], scores: np.ndarray) -> np.ndarray:
    """Give each distinct value a column with a line at its median score, and return the values' jittered positions."""
    distinct = {repr(value): value for value in values}.values()
    levels = sorted(distinct, key=lambda value: (value if is_number(value) else 0, str(value)))
    columns = np.array([levels.index(value) for value in values])
    jitter = np.random.default_rng(0).uniform(-0.15, 0.15, len(values))
    medians = [np.nanmedian(scores[columns == column]) for column in range(len(levels))]
    centres = np.arange(len(levels))
    axes.hlines(medians, centres - 0.3, centres + 0.3, "black", lw=1)
    _name_columns(axes, ["".join(filter(str.isprintable, brief(level))) for level in levels])
    return columns + jitter


def _name_columns(axes: Axes, names: list[str]) -> None:
    """Names are never cut. A few long ones are wrapped, and many are slanted."""
    width = AXIS_CHARACTERS // len(names)
    is_slanted = len(names) > MAX_COLUMNS and max(map(len, names)) > width
    labels = [textwrap.fill(name, AXIS_CHARACTERS // 2 if is_slanted else width) for name in names]
    style: dict[str, Any] = {"rotation": 45, "ha": "right"} if is_slanted else {}
    axes.set_xticks(range(len(names)), labels, fontsize=10, parse_math=False, **style)
    if is_slanted or any("\n" in label for label in labels):
        axes.get_figure(root=True).set_layout_engine("constrained")  # type: ignore[union-attr]


def _dot_colour(trial: Trial, winner: Trial) -> str:
    if trial is winner:
        return ORANGE
    return BLUE if trial.state == "complete" else GREY
