import io

import numpy as np
import pytest
from PIL import Image

from spotsweep.data.decode import Unreadable, decode, decode_as


def saved(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def pixels_of(file, size=(8, 8), fit="stretch"):
    return decode_as(file, size, fit, 3).astype(int)


@pytest.mark.parametrize(
    ("orientation", "stored"), [(3, Image.ROTATE_180), (6, Image.ROTATE_90), (8, Image.ROTATE_270)]
)
@pytest.mark.parametrize("kind", ["JPEG", "WEBP", "PNG", "TIFF"])
def test_a_rotated_photo_is_upright(orientation, stored, kind):
    upright = Image.new("RGB", (64, 128))
    upright.paste("white", (0, 0, 64, 64))
    (exif := Image.Exif())[0x0112] = orientation
    pixels = pixels_of(saved(upright.transpose(stored), kind, exif=exif), (16, 8), "pad")
    assert pixels[:6].min() > 230 and pixels[10:].max() < 25


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
def test_sixteen_bits_are_scaled_and_not_clipped(kind):
    ramp = np.arange(64).reshape(8, 8) * 4
    assert (pixels_of(saved(Image.fromarray((ramp * 257).astype(np.uint16)), kind))[..., 0] == ramp).all()


@pytest.mark.parametrize(
    ("mode", "kind"),
    [
        ("P", "PNG"),
        ("P", "GIF"),
        ("RGBA", "PNG"),
        ("CMYK", "JPEG"),
        ("CMYK", "TIFF"),
        ("RGB", "WEBP"),
        ("RGB", "BMP"),
        ("RGB", "HEIF"),
    ],
)
def test_every_mode_and_format_gives_the_same_colour(mode, kind):
    file = saved(Image.new("RGB", (32, 32), (204, 51, 102)).convert(mode), kind)
    assert np.abs(pixels_of(file) - (204, 51, 102)).max() <= 4


@pytest.mark.parametrize(
    "file",
    [
        saved(Image.new("RGBA", (8, 8), (0, 0, 0, 0)), "PNG"),
        saved(Image.new("LA", (8, 8), (0, 0)), "PNG"),
        saved(Image.new("P", (8, 8), 0), "PNG", transparency=0),
        saved(Image.new("RGB", (8, 8), (1, 2, 3)), "PNG", transparency=(1, 2, 3)),
        saved(Image.new("I;16", (8, 8), 300), "PNG", transparency=300),
    ],
    ids=["RGBA", "LA", "P", "RGB", "I;16"],
)
def test_transparency_goes_onto_white(file):
    assert pixels_of(file).min() == 255


def test_each_fit_treats_a_wide_image_in_its_own_way():
    wide = Image.new("L", (48, 16), 100)
    wide.paste(200, (12, 0, 36, 16))
    stretched, padded, cropped = (
        decode(saved(wide, "PNG"), (12, 12), fit)[..., 0] for fit in ("stretch", "pad", "crop")
    )
    assert (stretched[0, 0], stretched[0, 6]) == (100, 200)
    assert (padded[0, 6], padded[6, 0], padded[6, 6]) == (0, 100, 200)
    assert (cropped == 200).all()


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_a_truncated_file_is_unreadable(kind):
    file = saved(Image.effect_noise((64, 64), 50).convert("RGB"), kind)
    with pytest.raises(Unreadable, match="damaged"):
        pixels_of(file[: len(file) // 2])


def test_too_many_pixels_are_refused_from_the_header():
    with pytest.raises(Unreadable, match="pixels"):
        pixels_of(b"P5 13000 13000 255\n")
