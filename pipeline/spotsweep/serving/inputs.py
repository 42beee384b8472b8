"""The images that `predict` is given: files, folders, bytes, PIL images and arrays."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from spotsweep.data.decode import Source, is_deep, load
from spotsweep.data.listing import is_image, walk
from spotsweep.errors import BadInput

CHANNELS = (1, 3, 4)

Failures = list[tuple[str, str]]  # Names, with reasons.


@dataclass(frozen=True)
class ImageInput:
    name: str  # Its path, or its place among the inputs.
    image: Path | Source
    is_from_folder: bool = False

    def read(self) -> Source:
        return self.image.read_bytes() if isinstance(self.image, Path) else self.image


def as_inputs(images: Any, unreadable: Failures) -> list[ImageInput]:
    """Return one input for each image. A folder that cannot be listed is added to `unreadable`, with the reason."""
    inputs: list[ImageInput] = []
    for image in _flattened(images):
        if isinstance(image, Path):
            inputs += _files_at(image, unreadable)
        else:
            inputs.append(ImageInput(f"image {len(inputs)}", image))
    return inputs


def _flattened(given: Any) -> Iterator[Path | Source]:
    if isinstance(given, str | os.PathLike):
        yield Path(given).expanduser()
    elif isinstance(given, bytes | bytearray | memoryview):
        yield bytes(given)
    elif isinstance(given, Image.Image):
        yield _from_pillow(given)
    elif hasattr(given, "read"):
        yield from _flattened(given.read())
    elif hasattr(given, "__array__") and (array := np.asarray(given)).dtype.kind in "biuf":
        yield from _from_array(array)
    elif isinstance(given, Iterable) and not hasattr(given, "columns") and not isinstance(given, dict):
        for image in given:
            yield from _flattened(image)
    else:
        raise BadInput(
            f"A {type(given).__name__} is not an image. Give a path, a folder, a file's bytes, a PIL image, an array, "
            "or a list of those."
        )


def _files_at(path: Path, unreadable: Failures) -> list[ImageInput]:
    if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises on a name that is too long.)
        raise BadInput(f"{str(path)[:300]} does not exist. Name image files, or folders of them.")
    if not path.is_dir():
        return [ImageInput(str(path), path)]
    folders: list[tuple[Path, str]] = []
    files = filter(is_image, walk(path, folders))
    unreadable += [(str(folder), reason) for folder, reason in folders]
    return [ImageInput(str(file), file, is_from_folder=True) for file in files]


def refuse_none(inputs: Sequence[ImageInput], where: str, unreadable: Failures) -> None:
    if inputs:
        return
    cause = " {} cannot be read: {}.".format(*unreadable[0]) if unreadable else ""
    raise BadInput(f"There are no images in {where}.{cause}")


def _from_pillow(image: Image.Image) -> Path | np.ndarray:
    """An image that was only opened is read from its file, since a JPEG is decoded at a fraction of its size."""
    file = getattr(image, "filename", "")
    if file and getattr(image, "tile", None) and not image.tell() and Path(file).is_file():
        return Path(file)
    if is_deep(image):
        return np.asarray(ImageOps.exif_transpose(image))
    return np.asarray(load(image.copy()))


def _from_array(array: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the images of an array, each as (height, width) or (height, width, channel)."""
    if array.ndim == 2:
        yield array
    elif array.ndim == 3 and array.shape[2] in CHANNELS:
        yield array[:, :, 0] if array.shape[2] == 1 else array
    elif array.ndim == 3 and len(array) in CHANNELS[1:]:
        raise BadInput(
            f"An array of shape {array.shape} may be one image with its channels first, or {len(array)} grey images. "
            "Give np.moveaxis(array, 0, -1) for the one, or list(array) for the others."
        )
    elif array.ndim == 3 or (array.ndim == 4 and array.shape[3] in CHANNELS):
        for image in array:
            yield from _from_array(image)
    elif array.ndim == 4 and array.shape[1] in CHANNELS:
        yield from _from_array(np.moveaxis(array, 1, -1))
    else:
        raise BadInput(
            f"An array of shape {array.shape} is not an image or a batch of them. Give (height, width) or "
            "(height, width, channels), with one more axis in front for a batch."
        )
