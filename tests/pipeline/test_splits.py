import os
import shutil
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from spotsweep.data import decoded as cache
from spotsweep.data import prepare
from spotsweep.data.sources.detect import read_source
from spotsweep.preflight.starter import starter
from spotsweep.spec.config import Data
from spotsweep.spec.load import load
from spotsweep.state.sweep import Sweep
from spotsweep.store import FolderStore
from support import inputs_of, picture, prepared, write_photos, write_spec


def splits(data):
    return dict(zip(data.manifest.names, data.manifest.splits, strict=True))


def test_splits_are_stratified_and_seeded(tmp_path):
    write_photos(write_photos(tmp_path, count=3), ["ant"], count=50)
    data = prepared(tmp_path, val_fraction=0.2)
    assert data.summary.counts == {"train": [35, 1], "val": [10, 1], "test": [5, 1]}
    assert splits(data) != splits(prepared(tmp_path, val_fraction=0.2, split_seed=1))


def test_normalisation_comes_from_the_training_split():
    data = prepared("digits")
    assert data.summary.mean == pytest.approx([data.dataset.array("images", "train").mean() / 255], abs=1e-4)


def test_copies_are_dropped_from_train_and_reported(tmp_path):
    train, test = write_photos(tmp_path / "train"), write_photos(tmp_path / "test", count=2, start=50)
    Image.open(test / "ant" / "0-50.png").save(train / "ant" / "leak.bmp")
    shutil.copy(train / "ant" / "0-1.png", train / "ant" / "again.png")
    shutil.copy(train / "ant" / "0-2.png", train / "bee" / "torn.png")
    data = prepared(tmp_path)
    assert dict(data.summary.skipped) == {
        "train/ant/leak.bmp": "is the same image as test/ant/0-50.png, which is in test",
        "train/ant/again.png": "is a copy of train/ant/0-1.png",
        "train/ant/0-2.png": "its copies have the labels ant and bee",
        "train/bee/torn.png": "its copies have the labels ant and bee",
    }
    assert data.summary.counts["test"] == [2, 2]


def test_a_group_stays_on_one_side(tmp_path):
    for patient in range(20):
        for shot in range(1 + patient % 4):
            (folder := tmp_path / ("ill" if (patient + shot) % 3 else "well")).mkdir(exist_ok=True)
            picture(patient, shot).save(folder / f"patient{patient}_{shot}.png")
    sides = defaultdict(set)
    for name, split in splits(prepared(tmp_path, group_by=r"patient(\d+)")).items():
        sides[name.split("/")[1].split("_")[0]].add(split)
    assert all(len(each) == 1 for each in sides.values())
    assert set.union(*sides.values()) == {"train", "val", "test"}


def test_an_image_keeps_its_split_as_the_data_grows(tmp_path):
    before = prepared(write_photos(tmp_path, count=20))
    after = prepared(write_photos(tmp_path, count=20, start=20), before.manifest.placements(), image_size=8)
    assert splits(before).items() <= splits(after).items()
    assert after.summary.counts["test"] == [4, 4]


def test_unchanged_data_with_copies_is_the_same_data_again(tmp_path):
    shutil.copytree(write_photos(tmp_path) / "ant", tmp_path / "ant" / "backup")
    first = prepared(tmp_path)
    assert prepared(tmp_path, first.manifest.placements()).summary == first.summary


def test_only_changed_files_are_decoded_again(tmp_path, monkeypatch):
    before, decoded, decode = prepared(write_photos(tmp_path)), [], cache.load
    monkeypatch.setattr(cache, "load", lambda *arguments: decoded.append(1) or decode(*arguments))
    picture(0, 99).save(tmp_path / "ant" / "0-3.png")
    assert (prepared(tmp_path).summary.hash != before.summary.hash, len(decoded)) == (True, 1)


def test_a_source_that_keeps_changing_does_not_fill_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SPOTSWEEP_HOME", str(tmp_path / "home"))

    def sizes_after(day):
        shutil.make_archive(tmp_path / "a", "zip", write_photos(tmp_path / str(day), count=100, start=100 * day))
        if not (child := os.fork()):  # A process keeps what it has used.
            try:
                os._exit(len(prepared(tmp_path / "a.zip").summary.classes))
            finally:
                os._exit(1)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 2
        return sum(file.stat().st_size for file in (tmp_path / "home").rglob("*") if file.is_file())

    in_use = prepared(write_photos(tmp_path / "in use"))
    sizes = [sizes_after(day) for day in range(8)]
    assert sizes[7] == pytest.approx(sizes[4], rel=0.02)
    assert len(in_use.dataset.array("images", "train")) == 16


def test_arrays_that_were_deleted_are_made_again(tmp_path):
    shutil.rmtree(prepared(write_photos(tmp_path, start=500)).dataset.folder)
    assert len(prepared(tmp_path).dataset.array("labels", "train")) == 16


def test_grey_and_colour_files_mix_at_any_shape(tmp_path):
    write_photos(tmp_path, size=(200, 120))
    Image.new("L", (5, 5), 77).save(tmp_path / "ant" / "grey.png")
    data = prepared(tmp_path, image_size=(16, 8))
    pixels = np.load(data.dataset.folder / "images.npy")
    assert pixels.shape == (21, 16, 8, 3)
    assert (pixels[data.manifest.names.index("ant/grey.png")] == 77).all()
    assert "shrunk to 16x8" in data.summary.notes[-1]


@pytest.mark.parametrize(("side", "gpu", "model"), [(12, False, "cnn"), (99, False, "timm/"), (99, True, "timm/")])
def test_the_starter_file_suits_the_data_and_the_machine(tmp_path, side, gpu, model):
    source = str(write_photos(tmp_path / 'a: "b" #c', size=(side, side)))
    (tmp_path / "sweep.yaml").write_text(starter(read_source(data := Data(source=source), None), data, "007", gpu))
    config = load(tmp_path / "sweep.yaml").config
    assert (config.data.source, config.name) == (source, "007")
    assert config.model.name.startswith(model)


SIZES = [(4, "stretch"), (12, "pad"), ((16, 8), "crop"), (64, "stretch")]


def almost_flat(index):
    """These differ at full size, and not at 4x4."""
    image = Image.new("L", (64, 64), 100)
    image.putpixel((index, index), 101)
    return image


@pytest.mark.parametrize("suffix", [".png", ".jpg"])
def test_the_same_files_give_the_same_splits_at_any_size_and_fit(tmp_path, suffix):
    write_photos(tmp_path, count=30, size=(64, 48), suffix=suffix)
    for index in range(6):
        almost_flat(index).save(tmp_path / ("ant", "bee")[index % 2] / f"flat{index}.png")
    first, *others = (prepared(tmp_path, image_size=size, fit=fit) for size, fit in SIZES)
    assert (len(splits(first)), first.summary.skipped) == (66, [])
    assert all(splits(other) == splits(first) for other in others)


@pytest.mark.parametrize(("size", "fit"), SIZES)
def test_copies_are_found_at_any_size_however_they_were_saved(tmp_path, size, fit):
    write_photos(tmp_path / "train", size=(40, 40), suffix=".jpg")
    train, test = tmp_path / "train" / "ant", write_photos(tmp_path / "test", count=1, start=50) / "ant"
    for seed, shape in enumerate([(64, 48), (72, 48)], 90):
        picture(0, seed, shape).save(test / f"{seed}.jpg")
    Image.open(test / "90.jpg").save(train / "decoded.png")
    picture(0, 91, (72, 48)).save(train / "progressive.jpg", progressive=True, comment="edited")
    almost_flat(0).save(test / "grey.png")
    almost_flat(0).convert("RGB").save(train / "colour.bmp")
    dropped = [name for name, _ in prepared(tmp_path, image_size=size, fit=fit).summary.skipped]
    assert dropped == ["train/ant/colour.bmp", "train/ant/decoded.png", "train/ant/progressive.jpg"]


def test_a_jpeg_that_is_no_copy_is_never_decoded_at_full_size(tmp_path, monkeypatch):
    sizes, load = set(), cache.load
    monkeypatch.setattr(cache, "load", lambda *arguments: sizes.add((image := load(*arguments)).size) or image)
    prepared(write_photos(tmp_path, size=(128, 128), suffix=".jpg"), image_size=16)
    assert sizes == {(16, 16)}


def test_placements_bring_back_nothing_that_a_named_split_pushed_out(tmp_path):
    train, test = write_photos(tmp_path / "train"), write_photos(tmp_path / "test", count=2, start=50)
    shutil.copy(test / "ant" / "0-50.png", train / "ant" / "0-60.png")
    picture(0, 99).save(train / "ant" / "0-51.png")
    first = prepared(tmp_path, group_by=r"\d-\d+")
    assert len(first.summary.skipped) == 2
    assert prepared(tmp_path, first.manifest.placements(), group_by=r"\d-\d+").summary == first.summary


def reopened(spec, manifest):
    inputs = inputs_of(spec)
    inputs.resume(SimpleNamespace(manifest=manifest, spec=inputs.file_spec))
    return inputs.data


@pytest.fixture
def split_by_resized_pixels(tmp_path, monkeypatch):
    """A sweep file, and its data as version 0.2.0 prepared it."""

    def by_resized_pixels(images, _):
        for image in images:
            image.key = image.resized_hash

    photos = write_photos(tmp_path / "photos", count=20, size=(64, 64), suffix=".jpg")
    Image.open(photos / "ant" / "0-1.jpg").save(photos / "ant" / "twin.png")
    for index in range(3):
        almost_flat(index).save(photos / "ant" / f"flat{index}.png")
        almost_flat(index).point(lambda value: value + 50).save(photos / ("ant", "bee")[index % 2] / f"pale{index}.png")
    with monkeypatch.context() as patch:
        patch.setattr(prepare, "find_copies", by_resized_pixels)
        patch.setattr(prepare, "FORMAT", 1)
        return write_spec(tmp_path, data={"source": str(photos), "image_size": 4}), prepared(photos, image_size=4)


def test_a_stored_sweep_keeps_its_rows_and_is_prepared_once(split_by_resized_pixels, monkeypatch):
    spec, stored = split_by_resized_pixels
    fresh = inputs_of(spec).data
    assert (len(stored.manifest.names), len(fresh.manifest.names)) == (42, 46)
    again = reopened(spec, stored.manifest)
    assert (again.summary.hash, again.manifest) == (stored.summary.hash, stored.manifest)
    monkeypatch.setattr(cache.DecodedCache, "open", None)
    assert (reopened(spec, stored.manifest), reopened(spec, fresh.manifest)) == (again, fresh)
    assert inputs_of(spec).data == fresh


@pytest.mark.parametrize("change", ["added", "removed", "relabelled"])
def test_a_change_to_a_stored_sweeps_data_shows_and_moves_no_other_image(split_by_resized_pixels, tmp_path, change):
    (spec, stored), file = split_by_resized_pixels, tmp_path / "photos" / "ant" / "0-5.jpg"
    if change == "added":
        picture(0, 99).save(file.with_name("new.png"))
    else:
        file.rename(tmp_path / ("photos/bee/moved.jpg" if change == "relabelled" else "gone.jpg"))
    now = reopened(spec, stored.manifest)
    assert now.summary.hash != stored.summary.hash
    assert all(splits(stored).get(name, split) == split for name, split in splits(now).items())


def test_an_image_that_moves_between_named_splits_is_a_change(tmp_path):
    train, test = write_photos(tmp_path / "train"), write_photos(tmp_path / "test", count=2, start=50)
    stored, spec = prepared(tmp_path), write_spec(tmp_path, data={"source": "."})
    assert reopened(spec, stored.manifest).summary.hash == stored.summary.hash
    (test / "ant" / "0-50.png").rename(train / "ant" / "0-50.png")
    assert reopened(spec, stored.manifest).summary.counts["test"] == [1, 2]


def test_best_yaml_has_the_rows_of_its_sweep_unless_it_asks_for_others(split_by_resized_pixels, tmp_path):
    spec, stored = split_by_resized_pixels
    Sweep.begin(FolderStore(tmp_path / "out"), load(spec), stored, {})
    best = Path(shutil.copy(spec, tmp_path / "out" / "best.yaml"))
    assert inputs_of(best).data.summary.hash == stored.summary.hash
    assert len(inputs_of(best, "data.split_seed=1").data.manifest.names) == 46
