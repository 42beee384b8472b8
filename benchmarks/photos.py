"""Whole commands on image files.

python benchmarks/photos.py large    12-megapixel JPEGs, against ImageFolder and a DataLoader
python benchmarks/photos.py many     time and memory for ten times the images
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

from speed import SPOTSWEEP, timed
from work import PRETRAINED

PEER = f"""
import os, sys, torch
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

torch.set_grad_enabled(False)
model = lambda images: images
if sys.argv[1] == "predict":
    import timm
    model = timm.create_model("{PRETRAINED}", num_classes=2).eval()
transform = v2.Compose([v2.Resize((224, 224)), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])
for images, _ in torch.utils.data.DataLoader(ImageFolder("photos", transform), 16, num_workers=os.cpu_count()):
    model(images)
"""


def write_photos(folder, count, size):
    """Smooth colours under grain, which compress about as a camera's pictures do."""
    random = np.random.default_rng(0)
    grain = random.integers(24, size=(size[1], size[0], 3), dtype=np.uint8)
    for index in range(count):
        (path := folder / "photos" / str(index % 2)).mkdir(parents=True, exist_ok=True)
        colours = Image.fromarray(random.integers(150 + 80 * (index % 2), size=(12, 16, 3), dtype=np.uint8))
        Image.fromarray(np.asarray(colours.resize(size, Image.Resampling.BILINEAR)) + grain).save(
            path / f"{index}.jpg", quality=90
        )


def large(folder):
    write_photos(folder, 200, (4000, 3000))
    (folder / "decode.yaml").write_text("data: {source: photos, image_size: 224}")
    (folder / "sweep.yaml").write_text(
        f"data: {{source: photos}}\nmodel: {{name: timm/{PRETRAINED}, freeze: backbone}}"
    )
    for task, arguments in (("prepare", ["check", "decode.yaml"]), ("predict", ["predict", "runs/sweep", "photos"])):
        ours, peer = timed([*SPOTSWEEP, *arguments], folder)[0], timed([sys.executable, "-c", PEER, task], folder)[0]
        print(f"{task}: {ours:.1f} s against {peer:.1f} s, {peer / ours:.1f}x", flush=True)
        timed([*SPOTSWEEP, "run", "sweep.yaml"], folder)


def many(folder):
    for count in (3_000, 30_000):
        write_photos(here := folder / str(count), count, (320, 240))
        (here / "sweep.yaml").write_text(
            "data: {source: photos, image_size: 224}\nmodel: {name: mlp, width: 8}\ntrain: {epochs: 1, batch_size: 32}"
        )
        for command in ("check", "run"):
            began, memory = time.monotonic(), 0
            process = psutil.Popen([*SPOTSWEEP, command, "sweep.yaml"], cwd=here, stdout=subprocess.DEVNULL)
            while process.poll() is None:
                memory = max(memory, *map(own_memory, [process, *process.children(recursive=True)]))
                time.sleep(0.2)
            assert process.returncode == 0
            print(
                f"{command}, {count:,} images: {time.monotonic() - began:.1f} s, {memory / 1e9:.2f} GB in one process"
            )


def own_memory(process):
    """Without the page cache."""
    try:
        return process.memory_info().rss - process.memory_info().shared
    except psutil.Error:
        return 0


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["SPOTSWEEP_HOME"] = f"{scratch}/home"
        {"large": large, "many": many}[sys.argv[1]](Path(scratch))
