"""An audit's page of thumbnails: one file that needs no network and runs no script."""

import base64
import io

import jinja2
import numpy as np
from PIL import Image

from spotsweep.audit.findings import Findings
from spotsweep.data.sources.audits import PAGE_START, checksum_tag

MOST_SHOWN = 300  # In each section.
THUMBNAIL_SIDE = 224


def render_page(findings: Findings, csv: bytes) -> str:
    """Return the page that goes beside this CSV file."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    rest = environment.get_template("page.html.j2").render(
        findings=findings,
        config=findings.spec.config,
        most_shown=MOST_SHOWN,
        thumbnail=lambda index: _data_url(findings.source.pixels(index)),
    )
    return PAGE_START + checksum_tag(csv) + rest


def _data_url(pixels: np.ndarray) -> str:
    image = Image.fromarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels)
    image.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    file = io.BytesIO()
    image.save(file, "JPEG", quality=85)
    return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
