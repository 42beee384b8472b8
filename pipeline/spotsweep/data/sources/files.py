"""The files of a source, and the globs of `data.exclude` that leave some out."""

import os
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from spotsweep.data.listing import IMAGE_SUFFIXES, tidy

WILDCARDS = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}


@dataclass(frozen=True)
class SourceFiles:
    """A file's name is its path from the root, as text, which is far quicker to take apart than a Path."""

    root: Path
    paths: dict[str, Path]  # By name.
    excluded: frozenset[str] = frozenset()
    table: str | None = None  # The name of the labels file, if that is what data.source names.
    classes: list[str] = field(default_factory=list)  # The names of a built-in data set's numbered classes.

    @cached_property
    def images(self) -> list[str]:
        return [name for name in self.paths if is_image_name(name)]

    @cached_property
    def others(self) -> list[str]:
        images = set(self.images)
        return [name for name in self.paths if name not in images]

    def matching(self, pattern: str) -> list[Path]:
        """Return the files, other than images, in whose own names the regular expression is found."""
        compiled = re.compile(pattern)
        return [self.paths[name] for name in self.others if compiled.search(file_name(name))]

    def without(self, names: Collection[str]) -> "SourceFiles":
        if not names:
            return self
        excluded = self.excluded.union(names)
        paths = {name: path for name, path in self.paths.items() if name not in excluded}
        return SourceFiles(self.root, paths, excluded, self.table, self.classes)


def by_name(root: Path, paths: list[Path]) -> dict[str, Path]:
    start = len(str(root / "x")) - 1
    return {str(path)[start:].replace(os.sep, "/"): path for path in paths}


def is_image_name(name: str) -> bool:
    return name[name.rfind(".") :].lower() in IMAGE_SUFFIXES


def folder_of(name: str) -> str:
    return name.rpartition("/")[0]


def file_name(name: str) -> str:
    return name.rpartition("/")[2]


def stem_of(name: str) -> str:
    return file_name(name).rpartition(".")[0]


def suffix_of(name: str) -> str:
    _, dot, extension = file_name(name).rpartition(".")
    return f".{extension.lower()}" if dot else ""


def first_group(pattern: re.Pattern[str], name: str) -> str | None:
    """Searches the file's own name, and then its whole path. A pattern without a group gives its whole match."""
    match = pattern.search(file_name(name)) or pattern.search(name)
    return match[1 if pattern.groups else 0] if match else None


def matching_glob(glob: str, names: Iterable[str]) -> list[str]:
    """As in .gitignore, a glob matches a file or a folder at any depth, and only `**` crosses a slash."""
    cleaned = tidy(glob).replace("\\", "/").removeprefix("./").rstrip("/")
    start = "^" if cleaned.startswith("/") else "(?:^|/)"
    tokens = re.findall(r"\*\*/?|\[!?\w[\w-]*\]|.", cleaned)
    pattern = re.compile(start + "".join(map(_regex, tokens)) + "(?:/|$)")
    return [name for name in names if pattern.search(f"/{tidy(name)}")]


def _regex(token: str) -> str:
    if token in WILDCARDS:
        return WILDCARDS[token]
    return re.escape(token) if len(token) == 1 else token.replace("[!", "[^")


def apply_exclude(files: SourceFiles, globs: Iterable[str]) -> tuple[SourceFiles, list[str]]:
    """Return the files that no glob matches, and a note on what each glob matched."""
    notes = []
    excluded: set[str] = set()
    for glob in globs:
        if names := matching_glob(glob, files.paths):
            notes.append(f"Files that match {glob} were left out: {len(names):,}, such as {tidy(names[0])}.")
        else:
            notes.append(f"data.exclude: {glob} matches no file. Its paths start inside data.source.")
        excluded.update(names)
    return files.without(excluded), notes
