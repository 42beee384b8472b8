"""How many of an audit's top suspects are labels that were flipped on purpose.

python benchmarks/audit.py SOURCE [KEY=VALUE...]
"""

import sys
import time

import numpy as np

from spotsweep.audit.features import backbone_features
from spotsweep.audit.findings import describe_images
from spotsweep.audit.images import open_images
from spotsweep.audit.suspects import rank_labels
from spotsweep.data.sources.detect import read_source
from spotsweep_flows.auditing import audit_spec

FLIPPED_SHARE = 0.05
SEEDS = 5


def flip(images, seed):
    """Give a random share of the images another label, drawn evenly from the other classes."""
    random = np.random.default_rng(seed)
    classes, labels = np.unique(images["label"], return_inverse=True)
    rows = random.choice(len(images), round(FLIPPED_SHARE * len(images)), replace=False)
    labels[rows] = (labels[rows] + random.integers(1, len(classes), len(rows))) % len(classes)
    return images.assign(label=classes[labels]), rows


def main(data, *overrides):
    spec = audit_spec(data, overrides)
    began, began_cpu = time.monotonic(), time.process_time()
    with open_images(read_source(spec.config.data, None), spec.config.data, lambda *_: None) as source:
        images = describe_images(source)
        features = backbone_features(source, spec, lambda *_: None)
    seconds, cpu_seconds = time.monotonic() - began, time.process_time() - began_cpu
    print(f"{len(images):,} images: decoding and features took {seconds:.0f} s ({cpu_seconds:.0f} CPU s).")
    for seed in range(SEEDS):
        noisy, rows = flip(images, seed)
        began = time.monotonic()
        top = rank_labels(noisy, features).head(len(rows))
        found = top[top.index.isin(rows)]
        restored = (found["suggested"] == images["label"][found.index]).mean()
        print(
            f"seed {seed}: {len(found) / len(rows):.1%} of the top {len(rows)} were flipped, and {restored:.1%} of "
            f"those get their label back. {time.monotonic() - began:.1f} s."
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
