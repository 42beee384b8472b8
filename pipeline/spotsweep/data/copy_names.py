"""Finding the files whose names say that they were made from one image, as an export's augmented copies do."""

import re
from collections import Counter, defaultdict
from typing import NamedTuple

from spotsweep.data.decoded import DecodedImage
from spotsweep.data.listing import IMAGE_SUFFIXES
from spotsweep.tasks.base import Strata

MOST_COPIES = 100  # More files than this share a prefix, and not an original.
MOST_NUMBERED = 5  # Renaming a whole folder in Windows also gives `x (1)`, `x (2)` and so on.
SUFFIXES = tuple(IMAGE_SUFFIXES)

EXTENSION = "|".join(sorted(suffix[1:] for suffix in IMAGE_SUFFIXES))
TRANSFORM = (
    r"(?:(?:horizontal(?:ly)?|vertical(?:ly)?|random|gaussian|new|[hv])[-_ ]?)?"
    r"(?:aug(?:mented|mentation|ment)?|flip(?:ped)?|mirror(?:ed)?|rot(?:ated|ate|ation)?|\d+deg|blur(?:red)?"
    r"|bright(?:ened|ness|er)?|dark(?:ened|er)|contrast|gamma|jitter|nois[ey]|crop(?:ped)?|zoom(?:ed)?|shift(?:ed)?"
    r"|shear(?:ed)?|translat(?:ed|ion)|resized|scaled|sharpen(?:ed)?|edited|copy|orig(?:inal)?)"
)
PARAMETER = r"(?:-?\d+(?:\.\d+)?(?!\d)|horizontal|vertical|lr|tb|ud|[hv]|left|right|ccw|cw|deg|by|of)"
MARK = rf"{TRANSFORM}(?:[-_ ]?{PARAMETER}){{0,3}}"

ROBOFLOW = re.compile(r"(.+)\.rf\.[0-9a-f]{8,}")
AUGMENTOR = re.compile(r".*?_original_(.+)_[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
INNER_EXTENSION = re.compile(rf"[._](?:{EXTENSION})$")
NUMBERED = re.compile(r" ?\(\d+\)$")
MARKED_END = re.compile(rf"(?<=[^-_. ])[-_. ]+\(?(?:{MARK}){{1,3}}\)?$")
MARKED_START = re.compile(rf"{MARK}[-_ ]+(?=.)")
CONCLUSIVE = re.compile(r"aug|flip|mirror|rotat|copy|orig")  # Other marks, such as `rot` and `crop`, are also nouns.


class Name(NamedTuple):
    """What a file's name says of the image that it was made from."""

    folder: str
    stem: str  # Of that image.
    is_marked: bool
    is_conclusive: bool  # Whether it is a copy even if the source has no file with that stem.
    is_numbered: bool


def find_named_copies(images: list[DecodedImage], strata: Strata) -> list[list[DecodedImage]]:
    """Return the sets of files that are named after one image, with that image if it is there."""
    named = [(image, _parse(image.item.name)) for image in images if image.item.name.lower().endswith(SUFFIXES)]
    copied = {name.stem for _, name in named if name.is_marked}
    labels = [image.item.label for image, _ in named]
    stratum_of = dict(zip(labels, strata(labels), strict=True))
    class_sizes = Counter(map(stratum_of.get, labels))
    # Classes often number their files alike, so a name means one image only within a class.
    namesakes = defaultdict(list)
    for image, name in named:
        if name.stem in copied:
            namesakes[image.item.label, name.stem].append((image, name))
    found = []
    for (label, _), files in namesakes.items():
        found += [_copies_among(family, class_sizes[stratum_of[label]]) for family in _by_original(files)]
    return [copies for copies in found if 1 < len(copies) <= MOST_COPIES]


def _by_original(files: list[tuple[DecodedImage, Name]]) -> list[list[tuple[DecodedImage, Name]]]:
    """Where several folders have an original of this name, each copy belongs with the one beside it."""
    if len({name.folder for _, name in files if not name.is_marked}) < 2:
        return [files]
    by_folder = defaultdict(list)
    for image, name in files:
        by_folder[name.folder].append((image, name))
    return list(by_folder.values())


def _copies_among(files: list[tuple[DecodedImage, Name]], class_size: int) -> list[DecodedImage]:
    if sum(name.is_numbered and not name.is_conclusive for _, name in files) > MOST_NUMBERED:
        return []
    if any(not name.is_marked for _, name in files):
        return [image for image, _ in files]
    is_a_prefix = len(files) > class_size / 2  # As in `cat_aug1` to `cat_aug90`.
    if is_a_prefix or not any(name.is_conclusive for _, name in files):
        return []
    return [image for image, _ in files]


def _parse(path: str) -> Name:
    folder, _, file = path.lower().rpartition("/")
    whole = file.rpartition(".")[0]
    stem = whole
    is_conclusive = False
    while export := ROBOFLOW.fullmatch(stem) or AUGMENTOR.fullmatch(stem):
        stem = INNER_EXTENSION.sub("", export[1])
        is_conclusive = True
    unnumbered = NUMBERED.sub("", stem)
    is_numbered = unnumbered != stem
    if is_numbered and not is_conclusive and not MARKED_END.search(unnumbered):
        return Name(folder, unnumbered, is_marked=True, is_conclusive=False, is_numbered=True)
    if MARKED_END.search(unnumbered):  # Such as `x - Copy (2)`.
        stem = unnumbered
    while mark := MARKED_END.search(stem):
        stem = INNER_EXTENSION.sub("", stem[: mark.start()])
        is_conclusive = is_conclusive or bool(CONCLUSIVE.search(mark[0]))
    while mark := MARKED_START.match(stem):
        stem = stem[mark.end() :]
    return Name(folder, stem, stem != whole, is_conclusive, is_numbered=False)
