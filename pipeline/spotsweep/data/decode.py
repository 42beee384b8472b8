"""Image files to pixels, for training and for serving. Served models carry a copy: import nothing of ours."""

import io
import logging
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pillow_heif
from PIL import Image, ImageOps
from PIL.TiffImagePlugin import BITSPERSAMPLE, SAMPLESPERPIXEL, ImageFileDirectory_v2, TiffImageFile

MAX_PIXELS = 150_000_000
FORMATS = ["JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "HEIF"]
WHITE = (255, 255, 255)
DEEP_COLOUR = re.compile(r"RGB[AX]?;16[BLN]")  # Pillow's raw modes. They end in big, little or native byte order.
OPPOSITE_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}

Source = bytes | np.ndarray  # An image file's contents, or pixels.
PixelRange = tuple[float, float]  # The values that become black and white.

pillow_heif.register_heif_opener()
warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # MAX_PIXELS is the limit.
warnings.filterwarnings("ignore", module="PIL")  # About damaged metadata; damaged pixels raise.
logging.getLogger("PIL.TiffImagePlugin").setLevel(logging.CRITICAL)  # It logs what `Unreadable` says better.


class Unreadable(ValueError):
    """An image cannot be decoded. The message says why."""


def decode(source: Source, size: tuple[int, int], fit: str, pixel_range: PixelRange | None = None) -> np.ndarray:
    """Return upright, opaque uint8 pixels of shape (height, width, channels). A grey image has one channel.

    Deep pixels, which have more than 8 bits, are scaled by `pixel_range`, or without one by their type's full range.
    """
    with decoding():
        if pixel_range and is_deep(source):
            source = scale(deep_pixels(source), pixel_range)
        if isinstance(source, np.ndarray) and source.shape == size and source.dtype == np.uint8:
            return source[:, :, None]
        return to_pixels(resize(load(open_image(source), size), size, fit))


@contextmanager
def decoding() -> Iterator[None]:
    """Turn whatever goes wrong with an image's pixels into `Unreadable`."""
    try:
        yield
    except Unreadable:
        raise
    except MemoryError:
        raise Unreadable("too large for the memory that is free; shrink it, or use a larger machine") from None
    except Exception as error:  # Pillow's decoders raise many types.
        raise Unreadable(f"damaged image ({error})") from error


def load(image: Image.Image, size: tuple[int, int] | None = None) -> Image.Image:
    """Return the image upright, opaque and in 8 bits. Given the size that is wanted, a JPEG may come out smaller."""
    with decoding():
        if size:
            image.draft(None, (max(size), max(size)))  # A JPEG can then skip most of its decoding.
        ImageOps.exif_transpose(image, in_place=True)
        return _opaque(_eight_bits(image))


def to_pixels(image: Image.Image) -> np.ndarray:
    pixels = np.asarray(image)
    if pixels.ndim == 2:
        return pixels[:, :, None]
    row = pixels[len(pixels) // 2]  # It shows most colour images for what they are, at a fraction of the cost.
    is_grey = (row == row[:, :1]).all() and (pixels == pixels[:, :, :1]).all()
    return pixels[:, :, :1] if is_grey else pixels


def decode_as(
    source: Source, size: tuple[int, int], fit: str, channels: int, pixel_range: PixelRange | None = None
) -> np.ndarray:
    return with_channels(decode(source, size, fit, pixel_range), channels)


def with_channels(pixels: np.ndarray, channels: int) -> np.ndarray:
    if pixels.shape[2] > channels:
        return np.asarray(Image.fromarray(pixels).convert("L"))[:, :, None]
    return pixels.repeat(channels, axis=2) if pixels.shape[2] < channels else pixels


def open_image(source: Source) -> Image.Image:
    """Open an image, reading no more than its file's header."""
    if isinstance(source, np.ndarray):
        return Image.fromarray(_array_in_eight_bits(source))
    if not source:
        raise Unreadable("empty file")
    try:
        image = Image.open(io.BytesIO(source), formats=FORMATS)
    except Image.DecompressionBombError:
        raise Unreadable(f"more than {MAX_PIXELS:,} pixels") from None
    except Exception as error:
        raise Unreadable(_unsupported_tiff(source) or "not an image, or its header is damaged") from error
    if image.width * image.height > MAX_PIXELS:
        raise Unreadable(f"more than {MAX_PIXELS:,} pixels")
    if isinstance(image, TiffImageFile) and image.tag_v2.get(SAMPLESPERPIXEL, 1) > len(image.getbands()) + 1:
        raise Unreadable(_unsupported_tiff(source))  # Pillow would silently read only the first bands.
    return image


def _unsupported_tiff(source: bytes) -> str | None:
    """Say what a TIFF holds and what to do about it, if it has several bands or 64-bit pixels."""
    header = source[:16] if source[2:3] == b"+" else source[:8]  # The longer one is BigTIFF's.
    try:
        tags = ImageFileDirectory_v2(header)
        file = io.BytesIO(source)
        file.seek(tags.next)
        tags.load(file)
        bands = tags.get(SAMPLESPERPIXEL, 1)
        bits = max(tags[BITSPERSAMPLE])
    except Exception:  # It is not a TIFF, or a damaged one.
        return None
    if bands == 1 and bits <= 32:
        return None
    kind = f"{bands} bands of {bits} bits" if bands > 1 else f"{bits}-bit pixels"
    return f"a TIFF with {kind}, which cannot be read; save one band or three as a PNG, or as an array in an .npz file"


def is_deep(source: Source | Image.Image) -> bool:
    """Whether an image that has not been loaded yet has more than 8 bits in a channel."""
    if isinstance(source, np.ndarray):
        return source.dtype != np.uint8
    image = open_image(source) if isinstance(source, bytes) else source
    return image.mode[0] in "IF" or _is_deep_colour(image)


def deep_pixels(source: Source) -> np.ndarray:
    """Return a deep image's own values, upright, as floats. A transparent pixel is infinite, and so scales to white."""
    values, transparent_value = (source, None) if isinstance(source, np.ndarray) else _read_deep(source)
    values = np.atleast_3d(values).astype(np.result_type(values.dtype, np.float32))
    if transparent_value is not None:
        values[(values == transparent_value).all(2)] = np.inf
    if values.shape[2] == 4:
        values[values[:, :, 3] == 0] = np.inf
    return values[:, :, 0] if values.shape[2] == 1 else values[:, :, :3]


def scale(values: np.ndarray, pixel_range: PixelRange) -> np.ndarray:
    """Map the range onto 0 to 255. Values outside it are clipped, and NaN is black."""
    black, white = pixel_range
    scaled = (values.clip(black, white) - black) * (255 / (white - black))
    return np.rint(np.nan_to_num(scaled, copy=False)).astype(np.uint8)


def _read_deep(source: bytes) -> tuple[np.ndarray, Any]:
    """Return a deep file's values, and the one that stands for transparency, if any."""
    image = open_image(source)
    if not _is_deep_colour(image):
        return _upright(image), image.info.get("transparency")
    # Pillow keeps only the high byte of 16-bit colour. Told the opposite byte order, it keeps the low byte.
    swapped: Any = open_image(source)
    swapped.tile = [tile._replace(args=_swap_byte_order(tile.args)) for tile in swapped.tile]
    return _upright(image).astype(np.uint16) << 8 | _upright(swapped), image.info.get("transparency")


def _upright(image: Image.Image) -> np.ndarray:
    ImageOps.exif_transpose(image, in_place=True)
    return np.asarray(image)


def _is_deep_colour(image: Image.Image) -> bool:
    tiles = getattr(image, "tile", [])
    return any(DEEP_COLOUR.search(str(tile.args)) for tile in tiles[:1])


def _swap_byte_order(arguments: Any) -> Any:
    """A decoder's arguments are a raw mode, such as `RGB;16B`, or a tuple that starts with one."""
    if isinstance(arguments, tuple):
        return (_swap_byte_order(arguments[0]), *arguments[1:])
    return arguments[:-1] + OPPOSITE_BYTE_ORDER[arguments[-1]]


def _eight_bits(image: Image.Image) -> Image.Image:
    """Scale a deep image by its type's full range. Pillow's own conversion would clip it to white."""
    if image.mode[0] not in "IF":
        return image
    values = np.asarray(image)
    white = 1 if image.mode == "F" else 65535
    _require_range(values, white)
    if "transparency" in image.info:
        values = np.where(values == image.info["transparency"], white, values)
    return Image.fromarray(np.rint(values * np.float32(255 / white)).astype(np.uint8))


def _array_in_eight_bits(values: np.ndarray) -> np.ndarray:
    if values.dtype == np.uint8:
        return values
    white = 1 if values.max() <= 1 else 255
    if values.dtype == np.uint16:
        white = 65535
    _require_range(values, white)
    return np.rint(values * (255 / white)).astype(np.uint8)


def _require_range(values: np.ndarray, white: int) -> None:
    if not 0 <= values.min() <= values.max() <= white:
        raise Unreadable(f"pixel values lie outside 0 to {white}, and the training images give no other range")


def _opaque(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, WHITE), image.convert("RGBA")).convert("RGB")
    return image if image.mode in ("L", "RGB") else image.convert("RGB")


def resize(image: Image.Image, size: tuple[int, int], fit: str) -> Image.Image:
    target = (size[1], size[0])
    method = Image.Resampling.BICUBIC
    if fit == "crop":
        return ImageOps.fit(image, target, method)
    if fit == "stretch":
        return image.resize(target, method, reducing_gap=3)
    scale = min(target[0] / image.width, target[1] / image.height)
    inner = image.resize((max(1, round(image.width * scale)), max(1, round(image.height * scale))), method)
    canvas = Image.new(image.mode, target)
    canvas.paste(inner, ((target[0] - inner.width) // 2, (target[1] - inner.height) // 2))
    return canvas
