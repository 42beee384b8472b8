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
    """Folders that cannot be listed are added to `unreadable`, with reasons."""
    for path in paths:
        if not path.exists():
            raise BadInput(f"{path} does not exist. Name image files, or folders of them.")
    files = [file for path in paths for file in (filter(is_image, walk(path, unreadable)) if path.is_dir() else [path])]
    if not files:
        causes = "".join(f" {folder} cannot be read: {reason}." for folder, reason in unreadable[:1])
        raise BadInput(f"There are no images in {', '.join(map(str, paths))}.{causes}")
    return files


def write_predictions(classifier: Classifier, files: Sequence[Path], target: IO[str]) -> list[tuple[Path, str]]:
    """Write a CSV row for each file. Returns those that cannot be read, with reasons."""

    def decode(file: Path) -> np.ndarray | str:
        try:
            return classifier.pixels(file.read_bytes())
        except (Unreadable, OSError) as error:
            return str(error)

    size, unreadable = 4 * classifier.settings["batch_size"], []
    write_rows(target, [["path", *classifier.columns]])
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        for start in range(0, len(files), size):
            some = files[start : start + size]
            decoded = list(zip(some, threads.map(decode, some), strict=True))
            unreadable += [(file, each) for file, each in decoded if isinstance(each, str)]
            readable = [(file, each) for file, each in decoded if not isinstance(each, str)]
            rows = classifier.rows([pixels for _, pixels in readable])
            write_rows(target, ([str(file), *row] for (file, _), row in zip(readable, rows, strict=True)))
    return unreadable
