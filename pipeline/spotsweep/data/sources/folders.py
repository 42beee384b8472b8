"""Images in class folders, with or without train, val and test folders."""

from collections import Counter, defaultdict
from pathlib import Path

from spotsweep.data.listing import Listing, is_image, split_named, split_within, tidy
from spotsweep.errors import BadInput

# Each file, with the folders between it and the level being read.
Nested = dict[Path, tuple[str, ...]]


def read_folders(root: Path, files: list[Path]) -> Listing:
    listing = Listing()
    if others := Counter(file.suffix.lower() for file in files if file.suffix and not is_image(file)):
        kinds = ", ".join(f"{count} {tidy(suffix)}" for suffix, count in others.most_common(5))
        listing.notes.append(f"Files that are not images were left out: {kinds}.")
    found = list(filter(is_image, files))
    # Downloaded images often have no extension, and so has a LICENSE.
    homes = {file.parent for file in found} - {root}
    found += [file for file in files if not file.suffix and file.parent in homes]
    images = {file: file.relative_to(root).parts[:-1] for file in found}
    labelled = _label(_unwrapped(images))
    for file, (label, split) in labelled.items():
        listing.add_file(file, file.relative_to(root).as_posix(), label, split)
    if loose := [file.relative_to(root).as_posix() for file in images if file not in labelled]:
        listing.notes.append(f"Images in no class folder were left out: {len(loose)}, such as {tidy(loose[0])}.")
    return listing


def _label(images: Nested) -> dict[Path, tuple[str, str | None]]:
    tops: dict[str, Nested] = defaultdict(dict)
    for file, folders in images.items():
        if folders:
            tops[folders[0]][file] = folders[1:]
    inner = {top: {folders[0] for folders in inside.values() if folders} for top, inside in tops.items()}
    # A folder called train that holds only images is a class, unless the others are called val or test.
    train = [top for top in tops if split_named(top) == "train" or (inner[top] and split_within(top) == "train")]
    if train and (all(map(split_named, tops)) or any(inner[top] for top in train)):
        return _label_split_folders(tops, train)
    if tops and all(folders and split_named(folders[0]) for inside in tops.values() for folders in inside.values()):
        return {file: (top, split_named(folders[0])) for top in tops for file, folders in tops[top].items()}
    layouts = Counter(frozenset(names) for names in inner.values() if len(names) > 1)
    for top, names in inner.items():
        if layouts[frozenset(names)] > 1 or (len(names) > 1 and "train" in map(split_named, names)):
            raise BadInput(
                f"data.source: is {tidy(top)} a class, or are the classes inside it, such as {tidy(min(names))}? "
                "Name the folder that holds the classes, put each class's images in one folder, or add a labels CSV."
            )
    return {file: (top, None) for top in tops for file in tops[top]}


def _label_split_folders(tops: dict[str, Nested], train: list[str]) -> dict[Path, tuple[str, str | None]]:
    classes = frozenset(folders[0] for top in train for folders in _unwrapped(tops[top]).values() if folders)
    labelled: dict[Path, tuple[str, str | None]] = {}
    for top, inside in tops.items():
        found = {file: folders[0] for file, folders in _unwrapped(inside, classes).items() if folders}
        labels = {label.casefold() for label in found.values()}
        if len(labels) > 1 or labels.intersection(map(str.casefold, classes)):  # And not just test/unknown/.
            if not (split := split_named(top) or split_within(top)):
                raise BadInput(
                    f"data.source: {tidy(top)} lies beside {tidy(train[0])}. Rename it val or test, or move it."
                )
            labelled |= {file: (label, split) for file, label in found.items()}
    return labelled


def _unwrapped(images: Nested, classes: frozenset[str] = frozenset()) -> Nested:
    """Without the folders that wrap everything, as the top folder of a zip does."""
    while len(tops := {folders[0] for folders in images.values() if folders}) == 1 and not tops & classes:
        inner = {file: folders[1:] for file, folders in images.items() if folders}
        if not any(inner.values()):
            break
        images = inner
    return images
