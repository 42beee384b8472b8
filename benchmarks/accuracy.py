"""The test error and the time of `init` and `run`, with no editing, on small samples of labelled data.

python benchmarks/accuracy.py SOURCE[:TRAINING_IMAGES] ... [--seeds 0 1 2] [--against COMMAND] [--fastai MODEL:SIDE ...]

`--against` names the command of another version. fastai gets the time that this version took, for each model.
"""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from PIL import Image

from spotsweep.data.sources.detect import read_source
from spotsweep.spec.config import Data
from spotsweep.spec.references import locate

HERE = Path(__file__).parent.resolve()
TRAINING_IMAGES, TEST_IMAGES = 600, 300


def write_sample(items, training_images, seed, folder):
    shutil.rmtree(folder, ignore_errors=True)
    for index, item in enumerate(random.Random(seed).sample(items, training_images + TEST_IMAGES)):
        path = folder / ("train" if index < training_images else "test") / item.label.replace("/", "-") / str(index)
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(image := item.load(), bytes):
            path.with_suffix(Path(item.name).suffix).write_bytes(image)
        else:
            Image.fromarray(image).save(path.with_suffix(".png"))


def spotsweep(command, folder):
    """Seconds, and test error."""
    shutil.rmtree(folder / "out", ignore_errors=True)
    (folder / "sweep.yaml").unlink(missing_ok=True)
    began = time.monotonic()
    for arguments in (["init", "images"], ["run", "sweep.yaml", "--out", "out"]):
        subprocess.run([*command, *arguments], cwd=folder, check=True, stdout=subprocess.DEVNULL)
    best = json.loads((folder / "out" / "result.json").read_text())["best"]
    return time.monotonic() - began, 1 - best["test"]["accuracy"], best["params"].get("model.name", "")


def fastai(model, seconds, folder):
    began = time.monotonic()
    command = [
        os.environ.get("FASTAI_PYTHON", sys.executable),
        HERE / "fastai_peer.py",
        *model.split(":"),
        str(seconds),
    ]
    output = subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout
    error, epochs = output.split()[-2:]
    return time.monotonic() - began, float(error), f"{epochs} epochs"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", nargs="+")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--against", nargs="+", default=[])
    parser.add_argument("--fastai", nargs="+", default=[])
    arguments = parser.parse_args()
    for source, _, count in (source.partition(":") for source in arguments.sources):
        items = read_source(Data(source=locate(source, Path.cwd())), None).items
        for seed in arguments.seeds:
            with tempfile.TemporaryDirectory() as scratch:
                folder = Path(scratch)
                write_sample(items, int(count or TRAINING_IMAGES), seed, folder / "images")

                def show(contender, seconds, error, note, source=source, seed=seed):
                    print(f"{Path(source).name} {seed} {contender} {seconds:.0f} s {error:.1%} {note}", flush=True)

                show("spotsweep", *(ours := spotsweep([sys.executable, "-m", "spotsweep_flows"], folder)))
                for executable in arguments.against:
                    show(executable, *spotsweep([executable], folder))
                for model in arguments.fastai:
                    show(f"fastai {model}", *fastai(model, ours[0], folder))


if __name__ == "__main__":
    main()
