"""Image files to pixels, for training and for serving. Served models carry a copy: import nothing of ours."""

import io
import warnings

import numpy as np
import pillow_heif
from PIL import Image, ImageOps

MAX_PIXELS = 150_000_000
FORMATS = ["JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "HEIF"]
WHITE = (255, 255, 255)

pillow_heif.register_heif_opener()
warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # MAX_PIXELS is the limit.
warnings.filterwarnings("ignore", module="PIL")  # About damaged metadata; damaged pixels raise.


class Unreadable(ValueError):
    """An image cannot be decoded. The message says why."""


def decode(source: bytes | np.ndarray, size: tuple[int, int], fit: str) -> np.ndarray:
    """Return upright, opaque uint8 pixels of shape (height, width, channels). A grey image has one channel."""
    if isinstance(source, np.ndarray) and source.shape == size:
        return source[:, :, None]
    return to_pixels(resize(load(open_image(source), size), size, fit))


def load(image: Image.Image, size: tuple[int, int] | None = None) -> Image.Image:
    """Return the image upright, opaque and in 8 bits. Given the size that is wanted, a JPEG may come out smaller."""
    try:
        if size:
            image.draft(None, (max(size), max(size)))  # A JPEG can then skip most of its decoding.
        ImageOps.exif_transpose(image, in_place=True)
        return _opaque(_eight_bits(image))
    except Unreadable:
        raise
    except Exception as error:  # Pillow's decoders raise many types.
        raise Unreadable(f"damaged image ({error})") from error


def to_pixels(image: Image.Image) -> np.ndarray:
    pixels = np.asarray(image)
    if pixels.ndim == 2:
        return pixels[:, :, None]
    row = pixels[len(pixels) // 2]  # It shows most colour images for what they are, at a fraction of the cost.
    is_grey = (row == row[:, :1]).all() and (pixels == pixels[:, :, :1]).all()
    return pixels[:, :, :1] if is_grey else pixels


def decode_as(source: bytes | np.ndarray, size: tuple[int, int], fit: str, channels: int) -> np.ndarray:
    return with_channels(decode(source, size, fit), channels)


def with_channels(pixels: np.ndarray, channels: int) -> np.ndarray:
    if pixels.shape[2] > channels:
        return np.asarray(Image.fromarray(pixels).convert("L"))[:, :, None]
    return pixels.repeat(channels, axis=2) if pixels.shape[2] < channels else pixels


def open_image(source: bytes | np.ndarray) -> Image.Image:
    """Open an image, reading no more than its file's header."""
    if isinstance(source, np.ndarray):
        return Image.fromarray(source)
    if not source:
        raise Unreadable("empty file")
    try:
        image = Image.open(io.BytesIO(source), formats=FORMATS)
    except Image.DecompressionBombError:
        raise Unreadable(f"more than {MAX_PIXELS:,} pixels") from None
    except Exception as error:
        raise Unreadable("not an image, or its header is damaged") from error
    if image.width * image.height > MAX_PIXELS:
        raise Unreadable(f"more than {MAX_PIXELS:,} pixels")
    return image


def _eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips deep images to white."""
    if image.mode[0] not in "IF":
        return image
    values = np.asarray(image)
    white = 1 if image.mode == "F" else 65535
    if not 0 <= values.min() <= values.max() <= white:
        raise Unreadable(f"pixel values lie outside 0 to {white}")
    if "transparency" in image.info:
        values = np.where(values == image.info["transparency"], white, values)
    return Image.fromarray(np.rint(values * np.float32(255 / white)).astype(np.uint8))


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
