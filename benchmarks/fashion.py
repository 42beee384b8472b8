"""Fashion-MNIST as arrays, for the benchmarks and the peers."""

import gzip

import numpy as np

from spotsweep.data.sources.downloads import download
from spotsweep.tasks.classification.task import Classification
from spotsweep.tasks.targets import TargetSummary

TEN_CLASSES = Classification(TargetSummary(classes=list("0123456789"), counts={}))


def fashion_mnist():
    """Training images and labels, then test images and labels."""
    folder, arrays = download("fashion-mnist"), []
    for split in ("train", "t10k"):
        images, labels = (
            gzip.decompress((folder / f"{split}-{kind}-ubyte.gz").read_bytes())
            for kind in ("images-idx3", "labels-idx1")
        )
        arrays += [
            np.frombuffer(images, np.uint8, offset=16).reshape(-1, 28, 28),
            np.frombuffer(labels, np.uint8, offset=8),
        ]
    return arrays
