"""Finding segmentation masks, which would give away the labels if they were taken for images."""

import re
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from PIL import Image

from spotsweep.data.listing import words
from spotsweep.data.sources.files import SourceFiles, file_name, folder_of, stem_of, suffix_of

MASK_WORDS = {
    *("mask", "masks", "seg", "segs", "segmentation", "segmentations", "segmentationclass", "segmentationobject"),
    *("gt", "groundtruth", "truth", "label", "labels", "annotation", "annotations", "anno", "trimap", "trimaps"),
}
IMAGE_FOLDERS = {"image", "images", "img", "imgs", "photos", "jpegimages"}
ENDING = re.compile(r"(.+?)([ ._-]([^\W\d_]+))([ ._-]?\d)?")  # As in `scan_mask` and `scan_mask_2`.
BEGINNING = re.compile(r"(mask|seg|gt|label)[ ._-]", re.IGNORECASE)
SAMPLE = 5


@dataclass(frozen=True)
class Masks:
    """Files whose names have something in common that suggests masks."""

    glob: str  # It matches these files, and perhaps others.
    names: list[str]
    is_certain: bool = False  # Whether the names alone show that they are masks.


def find_masks(files: SourceFiles) -> list[Masks]:
    """Find masks by their names. Where they leave doubt, masks must be flat regions, and the other images not."""
    stems = {name: stem_of(name) for name in files.images}
    by_stem = defaultdict(list)  # By path without its suffix.
    for name in files.images:
        by_stem[name.rpartition(".")[0]].append(name)
    found: list[Masks] = []
    seen: set[str] = set()
    for suspects in _in_mask_folders(stems) + _named_as_masks(stems, by_stem) + _in_another_format(by_stem):
        names = [name for name in suspects.names if name not in seen]
        if names and (suspects.is_certain or _only_these_are_flat(files, names, seen)):
            found.append(Masks(suspects.glob, names))
            seen.update(names)
    return found


def _in_mask_folders(stems: dict[str, str]) -> list[Masks]:
    by_folder = defaultdict(list)
    for name in stems:
        by_folder[folder_of(name)].append(name)
    by_mask_folder: dict[str, list[str]] = defaultdict(list)
    originals: set[str] = set()
    for folder, names in by_folder.items():
        parts = folder.split("/")
        if mask_folder := next((part for part in reversed(parts) if MASK_WORDS.intersection(words(part))), None):
            by_mask_folder[mask_folder] += names
        elif IMAGE_FOLDERS.intersection(map(str.lower, parts)):
            originals.update(stems[name] for name in names)
    suspects = []
    for folder, names in by_mask_folder.items():
        is_parallel = all(stems[name] in originals for name in names)
        may_be_class = folder.lower() not in MASK_WORDS - {"mask"}  # As `mask` and `with_mask` may.
        suspects.append(Masks(f"{folder}/", names, is_certain=is_parallel and not may_be_class))
    return suspects


def _named_as_masks(stems: dict[str, str], by_stem: dict[str, list[str]]) -> list[Masks]:
    """Find names with a word such as `mask`, and names that add any word to that of an image beside them."""
    by_glob = defaultdict(list)
    doubtful = set()
    for name, stem in stems.items():
        if match := BEGINNING.match(stem):
            by_glob[f"{match[0]}*"].append(name)
            doubtful.add(f"{match[0]}*")
        elif match := ENDING.fullmatch(stem):
            has_word = match[3].lower() in MASK_WORDS
            has_partner = name.removesuffix(file_name(name)) + match[1] in by_stem
            glob = f"*{match[2]}*{name[name.rfind('.') :]}"
            if has_word or has_partner:
                by_glob[glob].append(name)
            if not (has_word and has_partner):
                doubtful.add(glob)
    return [Masks(glob, names, glob not in doubtful) for glob, names in by_glob.items()]


def _in_another_format(by_stem: dict[str, list[str]]) -> list[Masks]:
    """Find `x.png` beside `x.jpg`."""
    by_suffix = defaultdict(list)
    for names in by_stem.values():
        if len(names) > 1:
            for name in names:
                by_suffix[suffix_of(name)].append(name)
    return [Masks(f"*{suffix}", names) for suffix, names in by_suffix.items()]


def _only_these_are_flat(files: SourceFiles, suspects: list[str], masks: set[str]) -> bool:
    """Digits and drawings are flat too, but then so are the other images."""
    if not _are_flat(files, suspects):
        return False
    suspected = masks.union(suspects)
    others = [name for name in files.images if name not in suspected]
    return bool(others) and not _are_flat(files, others, share=0.9)


def _are_flat(files: SourceFiles, names: list[str], share: float = 0.7) -> bool:
    sample = names[:: max(1, len(names) // SAMPLE)]
    return sum(_is_flat(files, name) for name in sample) >= share * len(sample)


def _is_flat(files: SourceFiles, name: str) -> bool:
    """Whether an image has few values, or is black and white but for the blur that JPEG or resizing adds."""
    try:
        with Image.open(files.paths[name]) as image:
            grey = image.convert("L") if len(image.getbands()) > 1 else image
            pixels = np.asarray(grey.resize((64, 64), Image.Resampling.NEAREST)).astype(float)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):  # Decoding will report it.
        return False
    _, counts = np.unique(pixels, return_counts=True)
    has_few_values = np.sort(counts)[-8:].sum() > 0.95 * pixels.size
    is_black_or_white = (pixels < 32) | ((pixels > 223) & (pixels < 256))
    return bool(has_few_values or is_black_or_white.mean() > 0.95)
