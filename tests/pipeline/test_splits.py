import os
import shutil
from collections import defaultdict

import numpy as np
import pytest
from PIL import Image

from spotsweep.data import cache
from spotsweep.data.sources import read_source
from spotsweep.data.starter import starter
from spotsweep.spec.config import Data
from spotsweep.spec.load import load
from support import picture, prepared, write_photos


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
    before, decoded, decode = prepared(write_photos(tmp_path)), [], cache.decode
    monkeypatch.setattr(cache, "decode", lambda *arguments: decoded.append(1) or decode(*arguments))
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
    assert "shrunk to 16x8" in data.summary.notes[0]


@pytest.mark.parametrize(
    ("side", "gpu", "model"), [(12, False, "cnn"), (99, False, "timm/resnet18"), (99, True, "timm/resnet50")]
)
def test_the_starter_file_suits_the_data_and_the_machine(tmp_path, side, gpu, model):
    source = str(write_photos(tmp_path / 'a: "b" #c', size=(side, side)))
    (tmp_path / "sweep.yaml").write_text(starter(read_source(Data(source=source), None), source, "007", gpu))
    config = load(tmp_path / "sweep.yaml").config
    assert (config.data.source, config.name) == (source, "007")
    assert config.model.name.startswith(model)
