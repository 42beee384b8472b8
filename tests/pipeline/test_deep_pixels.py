import inspect
import io
import json
import runpy
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from spotsweep.data import prepare as preparing
from spotsweep.data.decode import Unreadable, decode, deep_pixels
from spotsweep.data.sources import arrays
from spotsweep.data.sources.detect import read_source
from spotsweep.scoring.rules import load_rule
from spotsweep.serving.classifier import Classifier
from spotsweep.spec.config import Data
from support import concluded, prepared, tiny

COLOUR = np.random.default_rng(0).integers(4096, size=(4, 6, 3), dtype=np.uint16)


def scans(level=1000, count=24, seed=0):
    """Noise around a level. Every second scan has a lesion that is 80 counts brighter."""
    images = np.random.default_rng(seed).normal(level, 8, (count, 12, 12))
    images[1::2, 4:8, 4:8] += 80
    return images


def write_scans(folder, images, dtype=np.uint16, suffix=".png"):
    for index, image in enumerate(images):
        (path := folder / ("clear", "lesion")[index % 2] / f"{index}{suffix}").parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image.astype(dtype)).save(path)
    return folder


def write_arrays(folder, images):
    np.savez(folder / "a.npz", images=images, labels=np.arange(len(images)) % 2)
    return folder / "a.npz"


def contrast(data):
    """How many grey levels brighter a lesion comes out."""
    centres = data.dataset.array("images", "train")[:, 5, 5].astype(float)
    labels = data.dataset.array("labels", "train")
    return centres[labels == 1].mean() - centres[labels == 0].mean()


def reopened(source, stored):
    data = Data(source=str(source))
    listing = read_source(data, None)
    return preparing.prepare(listing, data, pretrained=False, progress=lambda *_: None, placed={}, stored=stored)


@pytest.mark.parametrize(
    ("level", "dtype", "suffix"),
    [(1000, np.uint16, ".png"), (60, np.uint16, ".tif"), (10**6, np.int32, ".tif"), (-500, np.float32, ".tif")],
)
def test_deep_files_keep_their_signal_despite_hot_pixels(tmp_path, level, dtype, suffix):
    images = scans(level)
    images[::3, 0, :2] = level + 60_000
    data = prepared(write_scans(tmp_path, images, dtype, suffix))
    assert contrast(data) > 100
    assert (data.summary.skipped, data.summary.grouped) == ([], False)


@pytest.mark.parametrize(
    "images", [scans().astype(np.uint16), scans(0), scans() / 65535, scans()[..., None] * [1, 1, 1.01]]
)
def test_deep_arrays_keep_their_signal(tmp_path, images):
    assert contrast(prepared(write_arrays(tmp_path, images))) > 100


def test_the_range_is_the_training_splits_alone(tmp_path):
    write_scans(tmp_path / "train", scans())
    write_scans(tmp_path / "test", scans(3000, 4, seed=1))
    data = prepared(tmp_path)
    assert data.summary.pixel_range == pytest.approx((975, 1100), abs=15)
    assert (data.dataset.array("images", "test").min(), len(data.manifest.names)) == (255, 28)


def test_the_served_model_scales_as_training_did(tmp_path):
    source = write_scans(tmp_path / "scans", scans())
    concluded(tmp_path / "out", tiny(data={"source": str(source)}, optimizer={}, train={"epochs": 1}))
    assert json.loads((tmp_path / "out" / "model" / "model.json").read_text())["format"] == 2
    served = Classifier(tmp_path / "out" / "model", runpy.run_path(inspect.getfile(decode))["decode_as"], load_rule)
    data = prepared(source)
    assert (
        served.pixels((source / data.manifest.names[0]).read_bytes()) == data.dataset.array("images", "train")[0]
    ).all()


def test_a_sweep_that_has_no_range_keeps_its_pixels(tmp_path, monkeypatch):
    source = write_scans(tmp_path, scans() * 8)
    Image.fromarray(np.float32(scans()[0])).save(source / "clear" / "skipped.tif")
    with monkeypatch.context() as patch:
        patch.setattr(preparing, "common_range", lambda _: None)
        stored = prepared(source)
    assert contrast(stored) < 4 < contrast(prepared(source))
    assert reopened(source, stored.manifest).summary == stored.summary


def test_arrays_that_were_read_in_eight_bits_keep_their_rows_and_their_placements(tmp_path, monkeypatch):
    source = write_arrays(tmp_path, (scans() * 8).astype(np.uint16))
    with monkeypatch.context() as patch:
        patch.setattr(arrays, "_fits_eight_bits", lambda _: True)
        stored = prepared(source)
    assert reopened(source, stored.manifest).summary == stored.summary
    now = prepared(source, stored.manifest.placements())
    assert now.summary.pixel_range
    before, after = (sorted(zip(data.manifest.names, data.manifest.splits, strict=True)) for data in (stored, now))
    assert before == after


def png(values):
    """Pillow cannot write 16-bit colour."""

    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = struct.pack(">IIBBBBB", values.shape[1], values.shape[0], 16, 2, 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR" + header) + chunk(b"IDAT" + zlib.compress(rows)) + chunk(b"IEND")


def tiff(values, compressed=False):
    height, width, bands = values.shape
    data = zlib.compress(values.tobytes()) if compressed else values.tobytes()
    tags = {256: width, 257: height, 258: 8 * values.itemsize, 259: 8 if compressed else 1}
    tags |= {262: 2 if bands == 3 else 1, 273: 8, 277: bands, 278: height, 279: len(data)}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<I", 8 + len(data)) + data + struct.pack("<H", len(tags)) + entries + bytes(4)


@pytest.mark.parametrize("file", [png(COLOUR), tiff(COLOUR), tiff(COLOUR, compressed=True)], ids=["PNG", "TIFF", "zip"])
def test_sixteen_bit_colour_keeps_both_bytes(file):
    assert (deep_pixels(file) == COLOUR).all()
    assert np.abs(decode(file, (4, 6), "stretch", (0, 4080)) - (COLOUR / 16).clip(max=255)).max() <= 0.5


def test_transparent_deep_pixels_are_white_and_missing_ones_black():
    Image.new("I;16", (2, 2), 300).save(file := io.BytesIO(), "PNG", transparency=300)
    assert decode(file.getvalue(), (2, 2), "pad", (0, 4095)).min() == 255
    assert decode(np.full((2, 2), np.nan), (2, 2), "pad", (-1, 1)).max() == 0


@pytest.mark.parametrize("bands", [5, 13])
def test_a_tiff_of_many_bands_is_named_as_that(bands):
    with pytest.raises(Unreadable, match=f"a TIFF with {bands} bands of 16 bits.*save one band or three"):
        decode(tiff(np.ones((4, 4, bands), np.uint16)), (4, 4), "pad")


def test_a_lack_of_memory_is_not_taken_for_damage(monkeypatch):
    def exhaust(*_, **__):
        raise MemoryError

    monkeypatch.setattr(ImageOps, "exif_transpose", exhaust)
    with pytest.raises(Unreadable, match="too large for the memory"):
        decode(png(COLOUR), (4, 4), "pad")
