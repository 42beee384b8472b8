"""Whole processes, side by side, on the same work. S is spotsweep, and G is spotsweep with graphs and GPU sharing.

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
from spotsweep.home import home
from spotsweep.spec.load import dump
from work import BRIGHTNESS, PRETRAINED, ROTATE_DEG, ROWS, SHIFT

HERE = Path(__file__).parent.resolve()
SPOTSWEEP = [sys.executable, "-m", "spotsweep_flows"]


def write_photos(folder):
    """500 JPEGs of 640 x 480, made from Fashion-MNIST so that there is something to learn."""
    images, labels, *_ = fashion_mnist()
    for index in range(500):
        (path := folder / {8: "val", 9: "test"}.get(index % 10, "train") / str(index // 50)).mkdir(
            parents=True, exist_ok=True
        )
        image = Image.fromarray(images[labels == index // 50][index]).resize((640, 480), Image.Resampling.BICUBIC)
        image.convert("RGB").save(path / f"{index}.jpg")


def sweep_file(work, graphs, device):
    tree = {
        "data": {"source": "photos" if work.on_photos else "fashion-mnist"},
        "model": {"name": f"timm/{PRETRAINED}" if work.on_photos else f"{HERE}/nets.py:{work.model}"},
        "optimizer": {"name": "adam", "lr": {"choice": work.rates}, "schedule": "constant", "warmup": 0},
        "augment": {"flip": True},
        "train": {
            "epochs": work.epochs,
            "batch_size": work.batch_size,
            "patience": None,
            "device": device,
            "cuda_graph": graphs,
        },
        "search": {"strategy": "grid", "workers": 4 if graphs else None},
    }
    if work.model == "frozen":  # Its classifier gets ten times the rate.
        tree["model"]["freeze"], tree["optimizer"]["lr"] = "backbone", {"choice": [lr / 10 for lr in work.rates]}
    if not work.on_photos:
        tree["augment"] |= {"rotate_deg": ROTATE_DEG, "shift": SHIFT, "brightness": BRIGHTNESS}
    return dump(tree)


def timed(command, folder):
    began = time.monotonic()
    output = subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout
    return time.monotonic() - began, output


def contend(contender, row, folder):
    """Seconds, and test accuracy."""
    if contender not in "SG":
        seconds, output = timed([sys.executable, HERE / "peers.py", contender, row, folder], folder)
        return seconds, float(output.split()[-1])
    for cache in ("decoded", "prepared", "data"):  # Decoding is part of the work.
        shutil.rmtree(home("cache", cache))
    (folder / "sweep.yaml").write_text(sweep_file(ROWS[row], contender == "G", "cuda" if "gpu" in row else "cpu"))
    seconds, _ = timed([*SPOTSWEEP, "run", "sweep.yaml", "--out", row + contender], folder)
    return seconds, json.loads((folder / (row + contender) / "result.json").read_text())["best"]["test"]["accuracy"]


def main(rows):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        os.environ |= {"SPOTSWEEP_HOME": str(folder / "home"), "MLFLOW_DISABLE_TELEMETRY": "true"}
        write_photos(folder / "photos")
        # Downloads, and the first making of MLflow's and Prefect's databases, are outside everyone's time.
        model = f"timm/{PRETRAINED}" if any(ROWS[row.partition(":")[0]].on_photos for row in rows) else "mlp"
        (folder / "warm.yaml").write_text(
            dump({"data": {"source": "photos", "image_size": 33}, "model": {"name": model}, "train": {"epochs": 1}})
        )
        timed([*SPOTSWEEP, "run", "warm.yaml"], folder)
        for row, _, contenders in (row.partition(":") for row in rows):
            times = {}
            for contender in contenders or ROWS[row].contenders:
                times[contender], accuracy = contend(contender, row, folder)
                ratio = times[contender] / next(iter(times.values()))
                print(
                    f"{row:8} {contender} {times[contender]:6.1f} s {ratio:5.2f}x  test accuracy {accuracy:.4f}",
                    flush=True,
                )


if __name__ == "__main__":
    main(sys.argv[1:] or [row for row in ROWS if "gpu" not in row])
