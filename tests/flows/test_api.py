"""Using a finished sweep: `predict`, embeddings, `evaluate`, `compare` and the torch module."""

import io
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import spotsweep_flows
from spotsweep.errors import BadInput
from spotsweep_flows.commands.evaluate import compare, evaluate
from support import concluded, picture, spotsweep, tiny, write_photos
from task_data import write_bands

CLASSES = ("ant", "bee", "cow")


def trained(folder, source, **sections):
    sections = {"optimizer": {"lr": 0.01}, "train": {"epochs": 3, "batch_size": 16}} | sections
    concluded(folder, tiny(data={"source": str(source), "image_size": 12} | sections.pop("data", {}), **sections))
    return spotsweep_flows.load(folder)


def photo(kind, seed):
    return picture(kind, seed).resize((200, 150), Image.Resampling.BICUBIC)


def write_jpegs(folder, classes=CLASSES, seeds=range(20)):
    for name in classes:
        Path(folder, name).mkdir(parents=True)
        for seed in seeds:
            photo((*CLASSES, "doe").index(name), seed).save(Path(folder, name, f"{seed}.jpg"), quality=95)
    return Path(folder)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("api")


@pytest.fixture(scope="module")
def result(root):
    return trained(
        root / "out",
        write_jpegs(root / "photos"),
        train={"epochs": 8, "batch_size": 8},
    )


def test_predict_takes_paths_folders_bytes_pil_images_and_arrays(root, result):
    file = root / "photos" / "bee" / "3.jpg"
    (expected,) = result.predict([file])
    for image in (
        str(file),
        file,
        file.read_bytes(),
        io.BytesIO(file.read_bytes()),
        Image.open(file),
        pd.Series([str(file)]),
    ):
        assert result.predict(image) == [expected]
    by_path = {row.pop("path"): row for row in result.predict(file.parent)}
    assert len(by_path) == 20 and by_path[str(file)] == pytest.approx(expected)

    pixels = np.array(picture(1, 3))
    picture(1, 3).save(png := io.BytesIO(), "PNG")
    (expected,) = result.predict(png.getvalue())
    channels_first = torch.from_numpy(pixels).permute(2, 0, 1)[None]
    for image in (picture(1, 3), pixels, pixels / 255, pixels[None], [pixels], channels_first, iter([pixels])):
        assert result.predict(image) == [expected]
    assert len(result.predict(np.zeros((5, 9, 9), np.uint8))) == 5 and result.predict([]) == []


@pytest.mark.parametrize(
    ("image", "message"),
    [
        ("nowhere.jpg", "nowhere.jpg does not exist"),
        (b"text", "image 0 cannot be read: not an image"),
        (np.zeros((3, 9, 9)), "channels first, or 3 grey images"),
        (np.zeros(9), r"shape \(9,\) is not an image"),
        (np.full((9, 9), -1.0), "outside 0 to"),
        (7, "int is not an image"),
        (pd.DataFrame({"path": ["a.jpg"]}), "DataFrame is not an image"),
    ],
)
def test_what_is_no_image_is_refused(result, image, message):
    with pytest.raises(BadInput, match=message):
        result.predict(image)


def test_embeddings_are_the_input_of_the_torch_modules_last_layer(result):
    pixels, module, seen = np.stack([picture(kind, 0) for kind in range(3)]), result.torch_module(), []
    module.model.head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].detach()))
    logits = module(torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255).detach()
    np.testing.assert_allclose(result.embeddings(pixels), seen[0], atol=1e-4)
    rows = pd.DataFrame(result.predict(pixels, embeddings=True))
    np.testing.assert_allclose(rows.filter(like="embedding_"), seen[0], atol=1e-4)
    probabilities = (logits / result.data["best"]["temperature"]).softmax(1)
    np.testing.assert_allclose(rows.filter(regex="^p_"), probabilities, atol=1e-4)


@pytest.mark.parametrize(("fit", "mode"), [("stretch", "RGB"), ("crop", "L"), ("pad", "RGB")])
def test_the_models_readme_reproduces_predict_without_spotsweep(tmp_path, fit, mode):
    for file in write_photos(tmp_path / "photos").glob("*/*"):
        Image.open(file).convert(mode).save(file)
    model = trained(tmp_path / "out", tmp_path / "photos", data={"fit": fit, "image_size": [8, 12]})
    image, turned = picture(1, 0, (90, 140)), Image.Exif()
    turned[0x0112] = 6
    image.save(tmp_path / "a.jpg", exif=turned)
    image.convert("CMYK").save(tmp_path / "b.jpg")
    image.convert("P").save(tmp_path / "c.png", transparency=3)
    Image.fromarray(np.uint16(image.convert("L")) * 200).save(tmp_path / "d.png")
    files = sorted(tmp_path.glob("?.*"))
    code = re.search(r"```python\n(.*)```", (tmp_path / "out/model/README.md").read_text(), re.S)[1]
    assert set(re.findall(r"^(?:import|from) (\w+)", code, re.M)) == {"json", "pathlib", "numpy", "onnxruntime", "PIL"}
    exec(code, namespace := {})
    for file in files:
        np.testing.assert_array_equal(namespace["preprocess"](file), model.classifier.pixels(file.read_bytes()))
    expected = pd.DataFrame(model.predict(files)).filter(like="p_")
    np.testing.assert_allclose(namespace["predict"](tmp_path / "out/model", files)[1], expected, atol=1e-6)


def test_run_takes_a_dict_and_gives_the_trials_as_a_table(here, prefect):
    write_photos("photos")
    settings = tiny(data={"source": Path("photos")}, optimizer={"lr": {"choice": np.array([0.003, 0.01])}})
    result = spotsweep_flows.run(settings, overrides={"train.epochs": np.int64(1)})
    assert sorted(result.trials["optimizer.lr"]) == [0.003, 0.01] and list(result.trials.epochs) == [1, 1]
    assert "runs/sweep: finished, 2 trials" in repr(result)
    with pytest.raises(BadInput, match=r"model\.nme: unknown key"):
        spotsweep_flows.run(settings | {"model": {"nme": "mlp"}})


def test_evaluate_counts_a_new_class_as_mistakes_and_names_an_absent_one(root, result, tmp_path):
    data = write_jpegs(tmp_path / "new", ["bee", "cow", "doe"], range(100, 110))
    (data / "bee" / "broken.jpg").write_bytes(b"")
    scores = json.loads(spotsweep("evaluate", root / "out", data, "--json", "-o", data / "a.csv"))
    rows = pd.read_csv(data / "a.csv")
    assert list(rows.predicted) == [row["label"] for row in result.predict(rows.path)]
    assert scores["test"]["accuracy"] == (rows.label == rows.predicted).mean() == pytest.approx(2 / 3)
    assert (scores["new_classes"], scores["absent_classes"], scores["mistakes"]) == (["doe"], ["ant"], 10)
    assert (scores["known_classes"]["test"]["accuracy"], scores["seen"]) == (1, {"train": 0, "val": 0})
    assert scores["skipped"] == [{"path": "bee/broken.jpg", "reason": "empty file"}]
    assert result.evaluate(data) == scores  # Its own table in the folder is not taken for labels.


def test_evaluate_finds_training_images_that_were_renamed_or_saved_again(root, result, tmp_path, capsys):
    data = write_jpegs(tmp_path / "new", seeds=range(100, 104))
    table = pd.read_csv(root / "out" / "predictions.csv")
    first, second = sorted(set(map(str, root.glob("photos/ant/*"))) - set(table.path))[:2]
    shutil.copy(first, data / "ant" / "renamed.jpg")
    Image.open(second).resize((160, 120)).save(data / "ant" / "smaller.png")
    shutil.copy(table.query("split == 'val' and label == 'cow'").path.iloc[0], data / "cow" / "chosen.jpg")
    evaluate(str(root / "out"), str(data))
    assert re.search(r"trained on 2 of the images and chosen on 1, .* On the other 12,", capsys.readouterr().out)


def test_evaluate_takes_one_class_and_refuses_labels_that_the_model_does_not_know(result, tmp_path):
    assert result.evaluate(write_jpegs(tmp_path / "one", ["cow"], [100, 101]))["test"]["accuracy"] == 1
    with pytest.raises(BadInput, match=r"None of the data's labels \(x, y\)"):
        result.evaluate(write_photos(tmp_path / "other", "xy", count=3))


def test_compare_uses_only_images_that_are_new_to_both(root, result, tmp_path, capsys):
    weak = trained(tmp_path / "weak", root / "photos", optimizer={"lr": 1e-9}, data={"split_seed": 2})
    tested = [
        set(pd.read_csv(out / "predictions.csv").query("split == 'test'").path)
        for out in (root / "out", tmp_path / "weak")
    ]
    assert not set.intersection(*tested)
    with pytest.raises(BadInput, match="No image is new to both"):
        spotsweep_flows.compare(weak, result)
    data = shutil.copytree(root / "photos", write_jpegs(tmp_path / "new", seeds=range(100, 110)), dirs_exist_ok=True)
    compare(str(tmp_path / "weak"), str(root / "out"), str(data))
    assert re.search(r"to 1 on 30 images .* is better .*\n.*out is the better model", capsys.readouterr().out)


def relabelled(folder, name="labels.csv", **columns):
    """Replace the folder's labels file by one with these columns."""
    table = pd.read_csv(folder / "labels.csv", keep_default_na=False)
    (folder / "labels.csv").unlink()
    table.assign(**columns).drop(columns=[] if "label" in columns else "label").to_csv(folder / name, index=False)
    return folder


def test_evaluate_reads_the_column_and_the_groups_that_the_sweep_did(tmp_path):
    def source(name, start, count=20, **columns):
        write_bands(tmp_path / name, "regression", count, start)
        return relabelled(tmp_path / name, f"{name}.csv", **columns)

    own = source("own", 0, 90, age=lambda table: table.label, patient=np.arange(90) // 3)
    model = trained(tmp_path / "out", own, data={"label_column": "age"})
    scores = model.evaluate(source("same", 100, 30, age=5000.5, label=1.5, patient=range(30)))
    tested_patients = model.data["data"]["test"] // 3
    assert scores["unseen"]["images"] == tested_patients == 30 - sum(scores["seen"].values())
    assert scores["test"]["rmse"] < 400
    assert "which this data lacks" in str(model.evaluate(source("ungrouped", 200, age=5000.5))["notes"])
    with pytest.raises(BadInput, match="'12 y' is not a finite number"):
        model.evaluate(source("typo", 300, age=["12 y", *range(19)], label=np.arange(20) / 7))
    with pytest.raises(BadInput, match="learnt the column age, and the data has weight"):
        model.evaluate(source("other", 400, weight=np.arange(20) / 7))
    shutil.copytree(own, tmp_path / "weights")
    pd.read_csv(own / "own.csv").assign(age=np.arange(90) / 7).to_csv(tmp_path / "weights" / "own.csv", index=False)
    with pytest.raises(BadInput, match="other labels to 90 of 90"):
        spotsweep_flows.compare(model, trained(tmp_path / "out-2", tmp_path / "weights", data={"label_column": "age"}))


def test_evaluate_keeps_a_known_tag_whole_and_takes_images_with_no_tag(tmp_path):
    write_bands(tmp_path / "own", "multilabel", 90)
    model = trained(tmp_path / "out", tmp_path / "own")
    for name, labels in (("single", ["middle band", "top"] * 5), ("none", [""] * 10)):
        write_bands(tmp_path / name, "multilabel", 10, start=100)
        scores = model.evaluate(relabelled(tmp_path / name, label=labels))
        assert (scores["images"], scores["new_classes"]) == (10, [])


def test_compare_leaves_out_training_images_that_were_saved_again(tmp_path):
    first = trained(tmp_path / "a", write_photos(tmp_path / "png", count=30), data={"test_fraction": 0.5})
    bmp = write_photos(tmp_path / "bmp", count=30, suffix=".bmp")
    second = trained(tmp_path / "b", bmp, data={"test_fraction": 0.5, "split_seed": 1})
    tables = [pd.read_csv(tmp_path / name / "predictions.csv").query("split == 'test'") for name in "ab"]
    shared = set.intersection(*({Path(path).stem for path in table.path} for table in tables))
    assert spotsweep_flows.compare(first, second)["images"] == len(shared) < 25
