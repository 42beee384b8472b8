"""Rendering the templates in this package, and those in each task's folder."""

import base64
import io
from functools import cache
from typing import Any

import jinja2
import numpy as np
from PIL import Image

from spotsweep import formatting


def render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(**values)


@cache
def _environment() -> jinja2.Environment:
    loaders = [jinja2.PackageLoader("spotsweep.evaluation"), jinja2.PackageLoader("spotsweep.tasks", ".")]
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader(loaders),
        autoescape=jinja2.select_autoescape(["html.j2"]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    for name in ("brief", "compact", "counted", "describe", "duration", "metric_name", "score"):
        environment.filters[name] = getattr(formatting, name)
    environment.filters.update(svg=_svg, png=_png, thousands="{:,}".format)
    return environment


def _svg(text: str) -> str:
    return "data:image/svg+xml;base64," + base64.b64encode(text.encode()).decode()


def _png(pixels: np.ndarray) -> str:
    image = Image.fromarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels)
    file = io.BytesIO()
    image.save(file, "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
