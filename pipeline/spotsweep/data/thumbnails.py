"""Small grey pictures by which near-copies are found. They depend on neither `data.image_size` nor `data.fit`."""

import math

import numpy as np
from PIL import Image

from spotsweep.data.decode import Source, load, open_image

SIDE = 32  # At most. A smaller image is not enlarged.
DRAFT_SIDE = 2 * SIDE  # A JPEG is decoded at the smallest fraction of its size that has this many pixels a side.


def thumbnail_of(image: Image.Image, box: tuple[float, float, float, float] | None = None) -> np.ndarray:
    size = (min(SIDE, image.width), min(SIDE, image.height))
    return np.asarray(image.convert("L").resize(size, Image.Resampling.LANCZOS, box, reducing_gap=3))


def jpeg_thumbnail(source: Source, full_size: tuple[int, int], decoded: Image.Image) -> np.ndarray:
    """Make a JPEG's thumbnail from its `decoded` pixels, or decode it again if they are at another fraction."""
    reduction = max(factor for factor in (1, 2, 4, 8) if factor == 1 or factor * DRAFT_SIDE <= min(full_size))
    width, height = (side / reduction for side in full_size)
    rounded = (math.ceil(width), math.ceil(height))
    if sorted(decoded.size) != sorted(rounded):
        decoded = load(open_image(source), (DRAFT_SIDE, DRAFT_SIDE))
    if decoded.size != rounded:  # Its EXIF orientation has turned it.
        width, height = height, width
    return thumbnail_of(decoded, (0, 0, width, height))  # The box leaves out the padding in the last row and column.
