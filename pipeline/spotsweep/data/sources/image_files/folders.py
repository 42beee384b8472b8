"""Labels from class folders, with or without train, val and test folders."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection

from spotsweep.data.listing import split_named, split_within, tidy, words
from spotsweep.data.sources.files import SourceFiles, folder_of, suffix_of
from spotsweep.data.sources.image_files.candidate import Candidate, Labelled
from spotsweep.errors import BadInput

# Each folder that holds images, with the parts of its path below the level being read.
Nested = dict[str, tuple[str, ...]]
# The label and the split of each folder.
FolderLabels = dict[str, tuple[str, str | None]]

STORAGE = re.compile(
    r"(.* )?(part|batch|chunk|shard|fold|folder|disk|upload|images?|imgs?|photos|day|session|site|cam|camera|patient"
    r"|subject|case|study) ?(\d+|[a-z])|\d{4} \d\d( \d\d)?"
)


def from_folders(files: SourceFiles) -> Candidate:
    homes = dict.fromkeys(map(folder_of, files.images))
    labels = _label(_unwrapped({folder: tuple(folder.split("/")) for folder in homes if folder}))
    # Downloaded images often have no extension, and so has a LICENSE.
    bare = [name for name in files.others if not suffix_of(name) and folder_of(name) in labels]
    candidate = Candidate("the class folders", {"labels": "folders"})
    loose = []
    for name in files.images + bare:
        if found := labels.get(folder_of(name)):
            candidate.images.append(Labelled(name, *found))
        else:
            loose.append(name)
    if others := Counter(filter(None, map(suffix_of, files.others))):
        kinds = ", ".join(f"{count} {tidy(suffix)}" for suffix, count in others.most_common(5))
        candidate.notes.append(f"Files that are not images were left out: {kinds}.")
    if len(candidate.classes) > 1 and are_storage(candidate.classes):
        candidate.notes.append(
            f"The folder {tidy(min(candidate.classes))} is not named like a class. If it is not one, add a labels CSV."
        )
    if loose:
        candidate.notes.append(f"Images in no class folder were left out: {len(loose)}, such as {tidy(loose[0])}.")
    return candidate


def are_storage(names: Collection[str]) -> bool:
    """Whether folders are named for where or when the images were put, as `part_1` and `2024-05-01` are."""
    return all(STORAGE.fullmatch(" ".join(words(name))) for name in names)


def are_numbered(names: Collection[str]) -> bool:
    """Whether the names differ only in their digits, so that they say nothing of what the images show."""
    return len({re.sub(r"\d+", "", name) for name in names}) == 1


def _label(folders: Nested) -> FolderLabels:
    tops: dict[str, Nested] = defaultdict(dict)
    for folder, parts in folders.items():
        tops[parts[0]][folder] = parts[1:]
    inner = {top: _first_parts(inside) for top, inside in tops.items()}
    # A folder called train that holds only images is a class, unless the others are called val or test.
    train = [top for top in tops if split_named(top) == "train" or (inner[top] and split_within(top) == "train")]
    if train and (all(map(split_named, tops)) or any(inner[top] for top in train)):
        return _label_split_folders(tops, train)
    if _differ_only_by_split(tops):
        return {}
    if all(len(parts) > 1 and split_named(parts[1]) for parts in folders.values()):
        return {folder: (parts[0], split_named(parts[1])) for folder, parts in folders.items()}
    _refuse_two_levels_of_classes(inner)
    return {folder: (parts[0], None) for folder, parts in folders.items()}


def _differ_only_by_split(names: Collection[str]) -> bool:
    """Whether two of the folders are like `cars_train` and `cars_test`, and so are not classes."""
    splits = defaultdict(set)
    for name in filter(split_within, names):
        rest = tuple(word for word in words(name) if not split_within(word))
        splits[rest].add(split_within(name))
    return any(len(found) > 1 for rest, found in splits.items() if rest)


def _refuse_two_levels_of_classes(inner: dict[str, set[str]]) -> None:
    layouts = Counter(frozenset(names) for names in inner.values() if len(names) > 1)
    for top, names in inner.items():
        if layouts[frozenset(names)] > 1 or (len(names) > 1 and "train" in map(split_named, names)):
            raise BadInput(
                f"data.source: is {tidy(top)} a class, or are the classes inside it, such as {tidy(min(names))}? "
                "Name the folder that holds the classes, put each class's images in one folder, or add a labels CSV."
            )


def _label_split_folders(tops: dict[str, Nested], train: list[str]) -> FolderLabels:
    classes = frozenset().union(*(_first_parts(_unwrapped(tops[top])) for top in train))
    labelled: FolderLabels = {}
    for top, inside in tops.items():
        found = {folder: parts[0] for folder, parts in _unwrapped(inside, classes).items() if parts}
        labels = {label.casefold() for label in found.values()}
        if len(labels) < 2 and labels.isdisjoint(map(str.casefold, classes)):  # Such as test/unknown/.
            continue
        if not (split := split_named(top) or split_within(top)):
            raise BadInput(f"data.source: {tidy(top)} lies beside {tidy(train[0])}. Rename it val or test, or move it.")
        if len(classes) == 1 and len(labels) > 1:
            raise BadInput(
                f"data.source: {tidy(train[0])} has only the class {tidy(min(classes))}, as data for anomaly detection "
                f"does, and a classifier needs examples of every class. Name the folder {tidy(top)} as data.source."
            )
        labelled |= {folder: (label, split) for folder, label in found.items()}
    return labelled


def _first_parts(folders: Nested) -> set[str]:
    return {parts[0] for parts in folders.values() if parts}


def _unwrapped(folders: Nested, classes: frozenset[str] = frozenset()) -> Nested:
    """Drops the leading folders that wrap everything, as the top folder of a zip does."""
    while len(tops := _first_parts(folders)) == 1 and not tops & classes:
        inner = {folder: parts[1:] for folder, parts in folders.items() if len(parts) > 1}
        if not inner:
            break
        folders = inner
    return folders
