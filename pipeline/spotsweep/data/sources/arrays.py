"""Images that come as arrays: IDX files, NumPy files, CIFAR's binary batches and scikit-learn's digits."""

import gzip
import re
import zlib
from functools import partial
from pathlib import Path

import numpy as np

from spotsweep.data.listing import Item, Listing, fingerprint, split_within, tidy, words
from spotsweep.data.sources.files import SourceFiles
from spotsweep.data.sources.labels.tags import tags_label
from spotsweep.errors import BadInput
from spotsweep.spec.config import Data

IDX_IMAGES = r"images[-.]idx[34]-ubyte(\.gz)?$"
IMAGE_WORDS = {"x", "images", "image", "imgs", "data", "0"}  # np.savez calls its arrays arr_0 and arr_1.
LABEL_WORDS = {"y", "labels", "label", "targets", "target", "1"}
SAMPLE = 10**6  # Pixels, to tell whether an array needs more than 8 bits.


def read_digits() -> Listing:
    from sklearn.datasets import load_digits

    digits = load_digits()
    listing = Listing()
    _add(listing, "digits", "digits", None, digits.images / 16, digits.target)
    return listing


def read_idx(files: SourceFiles, _: Data) -> Listing | None:
    found = files.matching(IDX_IMAGES)
    image_files = [file for file in found if file.suffix != ".gz" or file.with_suffix("") not in found]
    if not image_files:
        return None
    listing = Listing(class_order=files.classes)
    for file in image_files:
        labels = file.with_name(re.sub(r"images([-.])idx\d", r"labels\1idx1", file.name))
        if not labels.is_file():
            raise BadInput(f"{file}: its labels, {labels.name}, are missing.")
        split = split_within(file.name) if len(image_files) > 1 else None
        _add(listing, file.name, fingerprint(file), split, _idx(file), _idx(labels))
    return listing


def read_cifar(files: SourceFiles, _: Data) -> Listing | None:
    if not (batches := files.matching(r"^(data_batch_\d|test_batch)\.bin$")):
        return None
    listing = Listing(class_order=files.classes)
    for file in batches:
        rows = np.memmap(file, np.uint8, "r").reshape(-1, 1 + 3 * 32 * 32)
        split = split_within(file.name) or "train"
        _add(listing, file.name, fingerprint(file), split, rows[:, 1:].reshape(-1, 3, 32, 32), rows[:, 0])
    return listing


def read_numpy(files: SourceFiles, _: Data) -> Listing | None:
    """Read the members of an .npz file, such as `x_train` and `y_train`, or `images` and `labels`."""
    if not (members := files.matching(r"\.npy$")):
        return None
    images = _by_split(members, IMAGE_WORDS)
    labels = _by_split(members, LABEL_WORDS)
    if not images or not images.keys() <= labels.keys() or (None in images and "train" in images):
        found = ", ".join(file.stem for file in members)
        raise BadInput(f"data.source: has the arrays {found}. Call them images and labels, or x_train and y_train.")
    listing = Listing()
    deep = not all(_fits_eight_bits(_numpy(file)) for file in images.values())  # All splits must be scaled alike.
    for split, file in images.items():
        _add(listing, file.stem, fingerprint(file), split, _numpy(file), _numpy(labels[split]), deep=deep)
    return listing


def _by_split(files: list[Path], kind: set[str]) -> dict[str | None, Path]:
    found: dict[str | None, Path] = {}
    for file in files:
        if kind.isdisjoint(words(file.stem)):
            continue
        first = found.setdefault(split_within(file.stem), file)
        if first != file:
            raise BadInput(f"data.source: the arrays {first.stem} and {file.stem} could be the same thing. Keep one.")
    return found


def _numpy(file: Path) -> np.ndarray:
    try:
        return np.load(file, mmap_mode="r", allow_pickle=False)
    except (ValueError, EOFError):
        raise BadInput(f"data.source: {file.stem} is damaged or pickled. Save plain numbers or strings.") from None


def _idx(file: Path) -> np.ndarray:
    try:
        if file.suffix == ".gz":
            raw = np.frombuffer(gzip.decompress(file.read_bytes()), np.uint8)
        else:
            raw = np.memmap(file, np.uint8, "r")
        start = 4 + 4 * int(raw[3])
        return raw[start:].reshape(raw[4:start].view(">u4"))
    except (ValueError, IndexError, EOFError, gzip.BadGzipFile, zlib.error):
        raise BadInput(f"{file}: is not a whole IDX file of bytes. Download it again.") from None


def _add(
    listing: Listing,
    name: str,
    version: str,
    split: str | None,
    images: np.ndarray,
    labels: np.ndarray,
    *,
    deep: bool = False,
) -> None:
    images = _channels_last(np.asarray(images), name)
    texts = _label_texts(labels, listing, name)
    if len(images) != len(texts):
        raise BadInput(f"data.source: {name} has {len(images):,} images and {len(texts):,} labels.")
    if images.dtype.kind not in "biuf":
        raise BadInput(f"data.source: {name} holds values of the type {images.dtype}. Save its pixels as numbers.")
    white = _white(images)
    for index, label in enumerate(texts):
        load_8bit = partial(_pixels, images, white, index) if white else None
        if load_8bit and not deep:
            item = Item(f"{name}#{index}", label, split, f"{version} {index}", load_8bit)
        else:
            load = partial(images.__getitem__, index)
            item = Item(f"{name}#{index}", label, split, f"{version} {index} deep", load, load_8bit=load_8bit)
        listing.items.append(item)


def _channels_last(images: np.ndarray, name: str) -> np.ndarray:
    if images.ndim == 4 and images.shape[3] not in (1, 3, 4):
        images = images.transpose(0, 2, 3, 1)
    if not images.size or not (images.ndim == 3 or (images.ndim == 4 and images.shape[3] in (1, 3, 4))):
        raise BadInput(f"data.source: {name} has the shape {images.shape}. Reshape it to (images, height, width).")
    return images[..., 0] if images.shape[3:] == (1,) else images


def _white(images: np.ndarray) -> int | None:
    """Return the value of white, if the pixels are on a usual scale: from 0 to 1, to 255 or to 65,535."""
    if images.dtype == np.uint8 or (images.dtype == np.uint16 and images.max() > 255):
        return int(np.iinfo(images.dtype).max)
    if images.dtype.kind not in "biuf" or not 0 <= images.min() <= images.max() <= 255:
        return None
    return 1 if images.max() <= 1 else 255


def _fits_eight_bits(images: np.ndarray) -> bool:
    """Whether the pixels are on a usual scale, and either were 8-bit once or spread over most of that scale."""
    white = _white(images) if images.ndim and images.size else None
    if white is None or images.dtype == np.uint8:
        return white is not None
    levels = images[:: images.size // SAMPLE + 1] * (255 / white)
    low, high = np.percentile(levels, [1, 99])
    were_8bit = levels.max() > 0.5 and np.allclose(levels, np.rint(levels), rtol=0, atol=1e-3)
    return bool(were_8bit or high - low > 255 / 2)


def _pixels(images: np.ndarray, white: int, index: int) -> np.ndarray:
    image = images[index]
    return image if image.dtype == np.uint8 else np.rint(image * (255 / white)).astype(np.uint8)


def _label_texts(labels: np.ndarray, listing: Listing, name: str) -> list[str]:
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.ndim != 1:
        return _flag_texts(labels, listing, name)
    is_fractional = labels.dtype.kind == "f" and not (np.isfinite(labels) & (labels == np.rint(labels))).all()
    if labels.dtype.kind in "US" or is_fractional:
        return [tidy(label) for label in labels.astype(str).tolist()]
    names = listing.class_order
    return [names[int(label)] if names else str(int(label)) for label in labels.tolist()]


def _flag_texts(labels: np.ndarray, listing: Listing, name: str) -> list[str]:
    """Return each row's class if the array is one-hot, and otherwise its tags. Both are named by their columns."""
    if labels.ndim != 2 or not np.isin(labels, (0, 1)).all():
        raise BadInput(
            f"data.source: the labels of {name} have the shape {labels.shape}, and are not rows of 0 and 1. Give each "
            "image one class or number, or a 0 or a 1 for each tag. Replace uncertain values, such as -1, with either."
        )
    if (labels.sum(1) == 1).all():
        texts = [str(column) for column in labels.argmax(1)]
    else:
        texts = [tags_label(map(str, np.flatnonzero(row))) for row in labels]
    listing.flag_columns = [str(column) for column in range(max(labels.shape[1], len(listing.flag_columns)))]
    return texts
