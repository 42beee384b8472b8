"""Running a sweep's model on many images."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from spotsweep.data.decode import Unreadable, decode_as
from spotsweep.scoring.rules import load_rule
from spotsweep.serving.classifier import Classifier
from spotsweep.serving.inputs import ImageInput

BATCHES_DECODED = 4  # At once.


def load_classifier(folder: Path) -> Classifier:
    return Classifier(folder, decode_as, load_rule)


def predict_each(classifier: Classifier, inputs: Sequence[ImageInput]) -> Iterator[tuple[ImageInput, list[Any] | str]]:
    """Yield each input with its values of the classifier's `columns`, or with the reason why it cannot be read."""

    def decode(image: ImageInput) -> np.ndarray | str:
        try:
            return classifier.pixels(image.read())
        except (Unreadable, OSError) as error:
            return str(error)

    chunk_size = BATCHES_DECODED * classifier.settings["batch_size"]
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        for start in range(0, len(inputs), chunk_size):
            chunk = inputs[start : start + chunk_size]
            decoded = list(threads.map(decode, chunk))
            rows = iter(classifier.rows([pixels for pixels in decoded if not isinstance(pixels, str)]))
            for image, pixels in zip(chunk, decoded, strict=True):
                yield image, pixels if isinstance(pixels, str) else next(rows)
