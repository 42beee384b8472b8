"""How well near-copies are found, and what that costs.

python benchmarks/copies.py accuracy SOURCE...   the images that are grouped, and the altered copies that are found
python benchmarks/copies.py cost COUNT...        CPU time and memory to prepare so many JPEGs, a tenth of them copies
"""

import io
import os
import resource
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance

from spotsweep.data.decode import load, open_image
from spotsweep.data.listing import Item, Listing
from spotsweep.data.prepare import prepare
from spotsweep.data.sources.detect import read_source
from spotsweep.spec.config import Data

COPIES = 100  # Of each kind, each from another image.


def saved(image, kind="BMP", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def resized(image, factor):
    return image.resize((int(image.width * factor), int(image.height * factor)))


ALTERATIONS = {
    "JPEG 90": lambda image: saved(image, "JPEG", quality=90),
    "JPEG 75": lambda image: saved(image, "JPEG", quality=75),
    "JPEG 40": lambda image: saved(image, "JPEG", quality=40),
    "halved": lambda image: saved(resized(image, 0.5)),
    "enlarged 4/3, JPEG 90": lambda image: saved(resized(image, 4 / 3), "JPEG", quality=90),
    "10% brighter": lambda image: saved(ImageEnhance.Brightness(image).enhance(1.1)),
}


def groups_of(items, source):
    data = Data(source=source, image_size=32)
    manifest = prepare(Listing(items), data, pretrained=False, progress=lambda *_: None, placed={}).manifest
    return dict(zip(manifest.names, manifest.groups, strict=True))


def accuracy(source):
    items = read_source(Data(source=source), None).items
    groups = groups_of(items, source)
    sizes = Counter(filter(None, groups.values()))
    print(f"{source}: {sizes.total()} of {len(groups)} grouped, at most {max(sizes.values(), default=0)} together")
    kept = [item for item in items if item.name in groups]
    shuffled = [kept[index] for index in np.random.default_rng(0).permutation(len(kept))]
    originals = {kind: shuffled[start :: len(ALTERATIONS)][:COPIES] for start, kind in enumerate(ALTERATIONS)}
    for kind, some in originals.items():
        for item in some:
            file = ALTERATIONS[kind](load(open_image(item.load())))
            items.append(Item(f"{item.name} altered", item.label, None, f"{item.name} {kind}", lambda file=file: file))
    for item in items:
        item.split = None
    groups = groups_of(items, source)
    for kind, some in originals.items():
        pairs = [(groups.get(item.name), groups.get(f"{item.name} altered", "same pixels")) for item in some]
        found = sum(copy == "same pixels" or (copy is not None and copy == original) for original, copy in pairs)
        print(f"  {kind}: {found / len(some):.0%}", flush=True)


def cost(count):
    random = np.random.default_rng(0)
    items = []
    for index in range(int(count)):
        is_copy = index % 10 == 9
        if not is_copy:
            image = Image.fromarray(random.integers(256, size=(16, 16, 3), dtype=np.uint8)).resize((64, 64))
        file = saved(image, "JPEG", quality=60 if is_copy else 80)
        items.append(Item(f"{index}.jpg", str(index % 7), None, str(index), lambda file=file: file))
    began = time.process_time()
    grouped = sum(map(bool, groups_of(items, f"made-{count}").values()))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"{count} images: {time.process_time() - began:.1f} CPU seconds, {peak:.2f} GB, {grouped} grouped")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["SPOTSWEEP_HOME"] = str(Path(scratch, "home"))
        for argument in sys.argv[2:]:
            {"accuracy": accuracy, "cost": cost}[sys.argv[1]](argument)
