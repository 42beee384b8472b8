"""The same small images, labelled for each task. An image has three bands, each of them lit or not."""

import csv
from pathlib import Path

import numpy as np
from PIL import Image

TASKS = ("classification", "multilabel", "regression")
BANDS = np.array(["top", "middle band", "=bottom"])
LABELS = {
    "classification": lambda lit, level: f"{lit[0]:d} and {lit[1]:d}".replace(" and ", "+"),
    "multilabel": lambda lit, level: "|".join(sorted(BANDS[lit])),
    "regression": lambda lit, level: 5000.25 + 100 * int(lit.sum()) + level,
}


def write_bands(folder, task, count=200, start=0, size=(12, 12), suffix=".png"):
    """Write the images and labels.csv, and return the labels by file. A tenth of the labels are another image's."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    labels = {}
    for seed in range(start, start + count):
        random = np.random.default_rng(seed)
        lit, level = random.random(3) < [0.5, 0.5, 0.3], random.uniform(0, 30)
        pixels = random.integers(0, 100, (*size, 3)) + 120 * lit.repeat(size[0] // 3)[:, None, None]
        Image.fromarray(pixels.astype(np.uint8)).save(file := Path(folder, f"{seed:04}{suffix}").absolute())
        labels[file] = LABELS[task](random.random(3) < 0.5 if seed % 10 == 0 else lit, level)
    with Path(folder, "labels.csv").open("w", newline="") as table:
        csv.writer(table).writerows([("path", "label"), *((file.name, label) for file, label in labels.items())])
    return labels
