"""The range of values by which deep images, those of more than 8 bits, are scaled."""

from typing import NamedTuple

import numpy as np

from spotsweep.data.decode import PixelRange

OUTLYING_PIXELS = 0.01  # At each end of an image's values.
FEWEST_OUTLYING_PIXELS = 5
OUTLYING_IMAGES = 0.02  # At each end of the images.
MARGIN = 0.5  # How far the range may reach beyond the bulk of the values, as a share of the bulk's width.
SAMPLE = 100_000  # Pixels of an image, to find the bulk of its values.


class Extent(NamedTuple):
    """An image's extreme values, and between them the ends of the bulk of its values."""

    least: float
    low: float
    high: float
    most: float


def extent_of(values: np.ndarray) -> Extent:
    finite = values[np.isfinite(values)]
    if not finite.size:
        return Extent(np.nan, np.nan, np.nan, np.nan)
    sample = np.sort(finite[:: finite.size // SAMPLE + 1])
    outlying = max(int(OUTLYING_PIXELS * len(sample)), min(FEWEST_OUTLYING_PIXELS, len(sample) // 10))
    return Extent(float(finite.min()), float(sample[outlying]), float(sample[-1 - outlying]), float(finite.max()))


def common_range(extents: list[Extent]) -> PixelRange:
    """Return the images' least and greatest values, unless those lie far from the bulk, as hot pixels do.

    The margin beyond the bulk lets a small bright spot, which may be what decides the class, stay the brightest thing.
    """
    measured = [extent for extent in extents if not np.isnan(extent.least)]
    if not measured:
        return 0.0, 1.0
    least, low, high, most = np.array(measured).T
    black = least.min()
    white = most.max()
    bulk_low = np.quantile(low, OUTLYING_IMAGES, method="higher")
    bulk_high = np.quantile(high, 1 - OUTLYING_IMAGES, method="lower")
    if bulk_high > bulk_low:
        margin = MARGIN * (bulk_high - bulk_low)
        black = max(black, bulk_low - margin)
        white = min(white, bulk_high + margin)
    return float(black), float(white if white > black else black + 1)


def notes_on_range(pixel_range: PixelRange | None) -> list[str]:
    if not pixel_range:
        return []
    black, white = pixel_range
    return [f"Pixels of more than 8 bits are scaled by the training images' range, {black:.6g} to {white:.6g}."]
