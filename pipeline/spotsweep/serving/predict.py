"""Running a sweep's model on image files."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO

import numpy as np

from spotsweep.data.decode import Unreadable, decode_as
from spotsweep.data.listing import is_image, walk
from spotsweep.errors import BadInput
from spotsweep.serving.classifier import Classifier
from spotsweep.serving.csv import write_rows


def load_classifier(folder: Path) -> Classifier:
    return Classifier(folder, decode_as)


def image_files(paths: Sequence[Path], unreadable: list[tuple[Path, str]]) -> list[Path]:
    """Return the named files, and the images in the named folders.

    A folder that cannot be listed is added to `unreadable`, with the reason.
    """
    for path in paths:
        if not path.exists():
            raise BadInput(f"{path} does not exist. Name image files, or folders of them.")
    files: list[Path] = []
    for path in paths:
        if path.is_dir():
            files.extend(filter(is_image, walk(path, unreadable)))
        else:
            files.append(path)
    if not files:
        message = f"There are no images in {', '.join(map(str, paths))}."
        if unreadable:
            folder, reason = unreadable[0]
            message += f" {folder} cannot be read: {reason}."
        raise BadInput(message)
    return files


def write_predictions(classifier: Classifier, files: Sequence[Path], target: IO[str]) -> list[tuple[Path, str]]:
    """Write a CSV row for each file, and return the files that cannot be read, each with the reason."""

    def decode(file: Path) -> np.ndarray | str:
        try:
            return classifier.pixels(file.read_bytes())
        except (Unreadable, OSError) as error:
            return str(error)

    chunk_size = 4 * classifier.settings["batch_size"]
    unreadable = []
    write_rows(target, [["path", *classifier.columns]])
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        for start in range(0, len(files), chunk_size):
            chunk = files[start : start + chunk_size]
            decoded = list(zip(chunk, threads.map(decode, chunk), strict=True))
            unreadable += [(file, reason) for file, reason in decoded if isinstance(reason, str)]
            readable = [(file, pixels) for file, pixels in decoded if not isinstance(pixels, str)]
            rows = classifier.rows([pixels for _, pixels in readable])
            write_rows(target, ([str(file), *row] for (file, _), row in zip(readable, rows, strict=True)))
    return unreadable
