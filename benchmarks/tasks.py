"""`init` and `run`, with no editing, on tags and on numbers, each beside a peer.

python benchmarks/tasks.py collages COUNT [TIMM_MODEL:SIDE ...]    fastai gets twice spotsweep's time, for each model
python benchmarks/tasks.py numbers SOURCE [SPLIT_SEED ...]         against ridge regression on DINOv2-S features
"""

import csv
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.linear_model import RidgeCV
from sklearn.metrics import root_mean_squared_error
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from fashion import fashion_mnist
from spotsweep.data.sources.downloads import DOWNLOADS

HERE = Path(__file__).parent.resolve()
TEST_IMAGES = 500


def spotsweep(folder, source, *settings):
    """The seconds that it took, and result.json. A second run on a source finds its features cached."""
    began = time.monotonic()
    overrides = [word for setting in settings for word in ("--set", setting)]
    for arguments in (["init", source, "--force", *overrides], ["run", "sweep.yaml", "--out", "out"]):
        command = [sys.executable, "-m", "spotsweep_flows", *arguments]
        subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
    return time.monotonic() - began, json.loads((folder / "out" / "result.json").read_text())


def write_collages(folder, count):
    """Each image has 2 x 2 cells, of which each holds an item with a probability of 0.6."""
    names = [name.replace(" ", "_") for name in DOWNLOADS["fashion-mnist"].classes]
    arrays, random = fashion_mnist(), np.random.default_rng(0)
    rows = [("path", "tags", "split")]
    folder.mkdir()
    for index in range(count + TEST_IMAGES):
        split, (images, labels) = ("train", arrays[:2]) if index < count else ("test", arrays[2:])
        items, is_filled = random.integers(len(images), size=4), random.random(4) < 0.6
        cells = images[items] * is_filled[:, None, None]
        Image.fromarray(np.block([list(cells[:2]), list(cells[2:])])).save(folder / f"{index}.png")
        rows.append((f"{index}.png", "|".join({names[label] for label in labels[items[is_filled]]}), split))
    with (folder / "labels.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)


def collages(folder, count, *models):
    write_collages(folder / "images", int(count))
    seconds, result = spotsweep(folder, "images")
    best = result["best"]
    print(
        f"spotsweep {seconds:.0f} s, F1 {best['test']['f1']:.3f}, mAP {best['test']['map']:.3f}",
        best["params"],
        flush=True,
    )
    for model in models:
        began = time.monotonic()
        python = os.environ.get("FASTAI_PYTHON", sys.executable)
        command = [python, HERE / "fastai_peer.py", *model.split(":"), str(2 * seconds)]
        output = subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout
        print(f"fastai {model} {time.monotonic() - began:.0f} s, {output.splitlines()[-1]}", flush=True)


def numbers(folder, source, *seeds):
    from spotsweep.audit.features import backbone_features
    from spotsweep.audit.images import open_images
    from spotsweep.data.sources.detect import read_source
    from spotsweep_flows.auditing import audit_spec

    source, runs = str(Path(source).resolve()), []
    for seed in seeds or ["0"]:
        (folder / seed).mkdir()
        runs.append((seed, *spotsweep(folder / seed, source, "data.task=regression", f"data.split_seed={seed}")))
    spec = audit_spec(source, ["data.task=regression"])
    with open_images(read_source(spec.config.data, None), spec.config.data, lambda *_: None) as images:
        names = [image.item.name for image in images.images]
        features = dict(zip(names, backbone_features(images, spec, lambda *_: None).numpy(), strict=True))
    for seed, seconds, result in runs:
        manifest = json.loads((folder / seed / "out" / "manifest.json").read_text())
        x, y = np.array([features[name] for name in manifest["names"]]), np.array(manifest["labels"], float)
        is_test = np.array(manifest["splits"]) == "test"  # Ridge regression gets the validation images too.
        ridge = make_pipeline(StandardScaler(), RidgeCV(np.logspace(-2, 5, 29))).fit(x[~is_test], y[~is_test])
        peer, test = root_mean_squared_error(y[is_test], ridge.predict(x[is_test])), result["best"]["test"]
        ours = f"RMSE {test['rmse']:.4f}, R2 {test['r2']:.3f}, coverage {test['coverage']:.1%}"
        print(
            f"split {seed}: {seconds:.0f} s, {ours}; ridge {peer:.4f}; the mean {test['baseline_rmse']:.4f}",
            result["best"]["params"],
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        {"collages": collages, "numbers": numbers}[sys.argv[1]](Path(scratch), *sys.argv[2:])
