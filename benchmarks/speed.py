"""Whole processes, side by side, on the same work. S is spotsweep, and E is spotsweep without graphs or lanes.

python benchmarks/speed.py [ROW[:CONTENDERS] ...]
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from PIL import Image

from fashion import fashion_mnist
from spotsweep.filesystem import home
from spotsweep.spec.load import dump, load
from work import BRIGHTNESS, PRETRAINED, ROTATE_DEG, ROWS, SHIFT

HERE = Path(__file__).parent.resolve()
SPOTSWEEP = [sys.executable, "-m", "spotsweep_flows"]


def write_photos(folder, count):
    """JPEGs of 640 x 480, made from Fashion-MNIST so that there is something to learn."""
    images, labels, *_ = fashion_mnist()
    by_class = [images[labels == label] for label in range(10)]
    shutil.rmtree(folder, ignore_errors=True)
    for index in range(count):
        label = index * 10 // count
        path = folder / {8: "val", 9: "test"}.get(index % 10, "train") / str(label)
        path.mkdir(parents=True, exist_ok=True)
        image = Image.fromarray(by_class[label][index]).resize((640, 480), Image.Resampling.BICUBIC)
        image.convert("RGB").save(path / f"{index}.jpg")


def sweep_file(work, device, folder):
    if work.model == "init":
        (folder / "sweep.yaml").unlink(missing_ok=True)
        timed([*SPOTSWEEP, "init", "fashion-mnist"], folder)
        return dump(load(folder / "sweep.yaml", [f"train.epochs={work.epochs}", f"search.trials={work.trials}"]).tree)
    tree = {
        "data": {"source": "photos" if work.on_photos else "fashion-mnist"},
        "model": {"name": f"timm/{PRETRAINED}" if work.on_photos else f"{HERE}/nets.py:{work.model}"},
        "optimizer": {"name": "adam", "lr": {"choice": work.rates}, "schedule": "constant", "warmup": 0},
        "augment": {"flip": True},
        "train": {"epochs": work.epochs, "batch_size": work.batch_size, "patience": None, "device": device},
        "search": {"strategy": "grid"},
    }
    if work.model == "frozen":  # Its classifier gets ten times the rate.
        tree["model"]["freeze"], tree["optimizer"]["lr"] = "backbone", {"choice": [lr / 10 for lr in work.rates]}
    if work.model == "resnet":  # The peers start from a random classifier.
        tree["model"]["probe"] = False
    if not work.on_photos:
        tree["augment"] |= {"rotate_deg": ROTATE_DEG, "shift": SHIFT, "brightness": BRIGHTNESS}
    return dump(tree)


def timed(command, folder):
    began = time.monotonic()
    output = subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout
    return time.monotonic() - began, output


def contend(contender, row, folder):
    """Seconds, and test accuracy."""
    if contender not in "SE":
        seconds, output = timed([sys.executable, HERE / "peers.py", contender, row, folder], folder)
        return seconds, float(output.split()[-1])
    for cache in ("decoded", "prepared", "data", "features"):  # Filling them is part of the work.
        shutil.rmtree(home("cache", cache), ignore_errors=True)
    (folder / "sweep.yaml").write_text(sweep_file(ROWS[row], "cuda" if "gpu" in row else "cpu", folder))
    eagerly = ["--set", "train.cuda_graph=false", "--set", "search.workers=1"] * (contender == "E")
    seconds, _ = timed([*SPOTSWEEP, "run", "sweep.yaml", "--out", row + contender, *eagerly], folder)
    return seconds, json.loads((folder / (row + contender) / "result.json").read_text())["best"]["test"]["accuracy"]


def main(rows):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        os.environ |= {"SPOTSWEEP_HOME": str(folder / "home"), "MLFLOW_DISABLE_TELEMETRY": "true"}
        write_photos(folder / "photos", 100)
        # Downloads, and the first making of MLflow's and Prefect's databases, are outside everyone's time.
        model = f"timm/{PRETRAINED}" if any(ROWS[row.partition(":")[0]].on_photos for row in rows) else "mlp"
        (folder / "warm.yaml").write_text(
            dump({"data": {"source": "photos", "image_size": 33}, "model": {"name": model}, "train": {"epochs": 1}})
        )
        timed([*SPOTSWEEP, "run", "warm.yaml"], folder)
        for row, _, contenders in (row.partition(":") for row in rows):
            times = {}
            if ROWS[row].on_photos:
                write_photos(folder / "photos", ROWS[row].photos)
            for contender in contenders or ROWS[row].contenders:
                times[contender], accuracy = contend(contender, row, folder)
                ratio = times[contender] / next(iter(times.values()))
                print(
                    f"{row:10} {contender} {times[contender]:6.1f} s {ratio:5.2f}x  test accuracy {accuracy:.4f}",
                    flush=True,
                )


if __name__ == "__main__":
    main(sys.argv[1:] or [row for row in ROWS if "gpu" not in row])
