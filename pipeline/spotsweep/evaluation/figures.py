"""The style of the report's figures, and drawing them as SVG."""

import io
import warnings
from collections.abc import Callable
from functools import wraps
from typing import Any, Concatenate, ParamSpec

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

ORANGE = "#c2410c"
BLUE = "#2563eb"
GREY = "#94a3b8"
PALETTE = (BLUE, ORANGE, "#15803d", "#9333ea", "#0891b2", "#ca8a04", "#db2777", "#0f172a")
STYLE: Any = {
    "svg.fonttype": "none",  # The browser draws the text, and has fonts for every script.
    "svg.hashsalt": "spotsweep",
    "font.size": 11,
    "font.sans-serif": ["DejaVu Sans"],
    "axes.spines.top": False,
    "axes.spines.right": False,
}
P = ParamSpec("P")


def chart(draw: Callable[Concatenate[Axes, P], None]) -> Callable[P, str]:
    """Turn a function that draws on axes into one that takes its other arguments and returns the SVG.

    Legends are left to the page, where they cover nothing and long names can wrap.
    """

    @wraps(draw)
    def render(*args: P.args, **kwargs: P.kwargs) -> str:
        with matplotlib.rc_context(STYLE), warnings.catch_warnings(action="ignore"):
            figure = Figure((4.8, 3.6))
            figure.subplots_adjust(0.18, 0.16, 0.96, 0.95)
            draw(figure.add_subplot(), *args, **kwargs)
            svg = io.StringIO()
            figure.savefig(svg, format="svg", metadata={"Date": None})
        return svg.getvalue()

    return render
