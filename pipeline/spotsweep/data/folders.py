"""Images in class folders, with or without train, val and test folders."""

from collections import Counter, defaultdict
from pathlib import Path

from spotsweep.data.listing import Listing, is_image, split_named, tidy
from spotsweep.errors import BadInput

# Each file, with the folders between it and the level being read.
Nested = dict[Path, tuple[str, ...]]


def read_folders(root: Path, files: list[Path]) -> Listing:
    listing = Listing()
    if others := Counter(file.suffix.lower() for file in files if file.suffix and not is_image(file)):
        kinds = ", ".join(f"{count} {tidy(suffix)}" for suffix, count in others.most_common(5))
        listing.notes.append(f"Files that are not images were left out: {kinds}.")
    images = {file: file.relative_to(root).parts[:-1] for file in files if is_image(file)}
    # Downloaded images often have no extension, and so has a LICENSE.
    homes = {file.parent for file in images}
    images |= {
        file: file.relative_to(root).parts[:-1] for file in files if not file.suffix and file.parent in homes - {root}
    }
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
    # A folder called train that holds only images is a class, unless the others are called val or test.
    train = [top for top in tops if split_named(top) == "train"]
    if train and (all(map(split_named, tops)) or any(any(tops[top].values()) for top in train)):
        return _label_split_folders(tops, train)
    if tops and all(folders and split_named(folders[0]) for inside in tops.values() for folders in inside.values()):
        return {file: (top, split_named(folders[0])) for top in tops for file, folders in tops[top].items()}
    return {file: (top, None) for top in tops for file in tops[top]}


def _label_split_folders(tops: dict[str, Nested], train: list[str]) -> dict[Path, tuple[str, str | None]]:
    classes = frozenset(folders[0] for top in train for folders in _unwrapped(tops[top]).values() if folders)
    labelled: dict[Path, tuple[str, str | None]] = {}
    for top, inside in tops.items():
        found = {file: folders[0] for file, folders in _unwrapped(inside, classes).items() if folders}
        split = split_named(top)
        if found and not split and classes.intersection(found.values()):
            raise BadInput(f"data.source: {tidy(top)} lies beside {train[0]}. Rename it val or test, or move it away.")
        if split and (classes.intersection(found.values()) or len(set(found.values())) > 1):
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
