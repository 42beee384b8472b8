"""Labels in the names of files, as in `cat.12.jpg`."""

import re
from collections.abc import Iterator

from spotsweep.data.listing import held_out_split, split_named, tidy, words
from spotsweep.data.sources.files import SourceFiles, file_name, first_group, folder_of
from spotsweep.data.sources.image_files.candidate import Candidate, Labelled, with_splits_of_folders
from spotsweep.errors import BadInput

USUAL_PATTERNS = (r"^(\D+?)[ ._(-]*\d", r"\d[ ._-]+(\D+)\.\w+$")  # The words before a number, or after one.
FIELD_PATTERNS = (r"^([^_.]+)_", r"^[^_]*_([^_.]+)", r"^(?:[^_]*_){2}([^_.]+)", r"^([^-.]+)-", r"^[^-]*-([^-.]+)")
# What cameras, phones and editors put in a name.
NOT_CLASSES = {
    *("img", "image", "dsc", "dscn", "dscf", "pxl", "gopr", "dji", "photo", "pic", "screenshot", "frame", "scan"),
    *("copy", "left", "right", "front", "back", "aug", "flip", "flipped", "orig", "original", "thumb"),
}


def from_file_names(files: SourceFiles, pattern: str) -> Candidate:
    """Refuse a pattern that leaves out more than a few images, apart from those of an unlabelled test folder."""
    candidate = _apply(files, pattern)
    if missed := _missed(files, candidate):
        raise BadInput(
            f"data.label_pattern: {pattern} finds no label for {len(missed):,} of {len(files.images):,} images, "
            f"such as {tidy(missed[0])}. Change it, or leave them out with data.exclude."
        )
    return candidate


def plausible_patterns(files: SourceFiles) -> list[Candidate]:
    """Return the usual patterns that find words in the names that could be classes."""
    return [candidate for candidate in _fitting(files, USUAL_PATTERNS) if all(map(_may_be_class, candidate.classes))]


def possible_patterns(files: SourceFiles) -> list[Candidate]:
    """Return patterns for the fields of names such as `26_0_1.jpg`. Only the user knows which is the label."""
    return list(_fitting(files, FIELD_PATTERNS))


def _fitting(files: SourceFiles, patterns: tuple[str, ...]) -> Iterator[Candidate]:
    for pattern in patterns:
        compiled = re.compile(pattern)
        names = [name for name in files.images if compiled.search(file_name(name))]
        candidate = _apply(files, pattern) if names else None
        if candidate and 2 <= len(candidate.classes) <= len(names) / 3 and not _missed(files, candidate):
            yield candidate


def _may_be_class(label: str) -> bool:
    parts = words(label)
    return len(label) > 1 and bool(parts) and parts[0] not in NOT_CLASSES and split_named(label) not in ("val", "test")


def _apply(files: SourceFiles, pattern: str) -> Candidate:
    compiled = re.compile(pattern)
    candidate = Candidate(f"the file names, by the pattern {pattern}", {"label_pattern": pattern})
    # A pattern without a slash is about the file's own name, and must not find a label in a folder's.
    text_of = str if "/" in pattern else file_name
    labels = {name: first_group(compiled, text_of(name)) for name in files.images}
    candidate.images = with_splits_of_folders([Labelled(name, label, None) for name, label in labels.items() if label])
    if loose := [name for name, label in labels.items() if not label]:
        candidate.notes.append(
            f"Images with no label in their name were left out: {len(loose):,}, such as {tidy(loose[0])}."
        )
    return candidate


def _missed(files: SourceFiles, candidate: Candidate) -> list[str]:
    """Return the images outside test folders that have no label, or none if they are under 5%."""
    unlabelled = [name for name in files.images if name not in candidate.labels]
    if not candidate.images:
        return unlabelled
    test_folders = {folder for folder in set(map(folder_of, unlabelled)) if held_out_split(folder) == "test"}
    missed = [name for name in unlabelled if folder_of(name) not in test_folders]
    return missed if len(missed) > len(files.images) / 20 else []
