"""Finding the image that a cell of a labels file means."""

import os
import posixpath
import re
from collections import defaultdict
from functools import cached_property
from urllib.parse import unquote

from spotsweep.data.listing import split_named, tidy
from spotsweep.data.sources.files import SourceFiles, file_name, folder_of, is_image_name, stem_of, suffix_of
from spotsweep.errors import BadInput
from spotsweep.filesystem import home

UPLOADS = ("/data/upload/", "upload/", "http://", "https://")
UPLOAD_PREFIX = re.compile(r"(?<=/)[0-9a-f]{8}-(?=[^/]+$)")  # Label Studio adds it to the name of each upload.

Index = dict[str, list[str]]


class Finder:
    """A cell may hold a path, the end of one, or a path on the machine where the table was made."""

    def __init__(self, files: SourceFiles) -> None:
        self.files = files
        self._names = files.images + sorted(filter(is_image_name, files.excluded))

    def may_name_image(self, cell: str) -> bool:
        """A quick test, which looks only at the file's own name."""
        path = cell.replace("\\", "/")
        return _key(path) in self._keys or _key(_without_address(path)) in self._keys

    def find(self, cell: str, folder: str, split: str | None, label: str, where: str) -> str | None:
        """Return the image's name. The table's folder and the row's split and label choose among namesakes."""
        path = cell.replace("\\", "/")
        if exact := self._exact(path, folder):
            return exact
        matches = self._matches(path, folder) or self._matches(_without_address(path), folder)
        if not matches and path.startswith(UPLOADS):  # Such a path says nothing of the image's own folder.
            matches = self._matches(file_name(path), folder) or self._matches(file_name(_without_address(path)), folder)
        if len(matches) > 1:
            matches = self._likeliest(matches, folder, split, label)
        if len(matches) > 1:
            raise BadInput(f"{where}: {cell!r} could be {matches[0]} or {matches[1]}. Give the whole path.")
        return matches[0] if matches else None

    def _exact(self, path: str, folder: str) -> str | None:
        name = posixpath.normpath(posixpath.join(folder, path))
        if not path or (suffix_of(name) and not is_image_name(name)):
            return None
        if name in self.files.paths:
            return name
        root = self.files.root
        # A table that came in an archive or from S3 has no business with the files of this machine.
        if name.startswith(("/", "..")) and root.is_relative_to(home("cache")):
            return None
        file = os.path.join(root, name)  # noqa: PTH118 (a Path is slow to make, and raises on a long name)
        return os.path.relpath(file, root) if os.path.isfile(file) else None  # noqa: PTH113

    def _matches(self, path: str, folder: str) -> list[str]:
        parts = [part for part in path.casefold().split("/") if part not in ("", ".")]
        if found := self._by_ending.get("/".join(parts)):
            return found
        # Its first folders may be another machine's. The rest must be a whole path, from the table or from the root.
        for start in range(1, len(parts)):
            depth = len(parts) - start
            ending = self._by_ending.get("/".join(parts[start:]), [])
            if found := [
                name for name in ending if "/".join(name.split("/")[:-depth]) in (folder, folder_of(folder), "")
            ]:
                return found
        return []

    def _likeliest(self, matches: list[str], folder: str, split: str | None, label: str) -> list[str]:
        matches = [name for name in matches if name not in self.files.excluded] or matches[:1]
        matches = [name for name in matches if name.startswith(f"{folder}/")] or matches
        in_split = [name for name in matches if split in map(split_named, folder_of(name).split("/"))]
        matches = in_split if split and in_split else matches
        return [name for name in matches if file_name(folder_of(name)) == label] or matches

    @cached_property
    def _keys(self) -> set[str]:
        return {_key(tidy(name)) for name in self._names}

    @cached_property
    def _by_ending(self) -> Index:
        """The images by each ending of their paths, with and without the suffix."""
        index: Index = defaultdict(list)
        for name in self._names:
            *folders, last = tidy(name).casefold().split("/")
            stem = stem_of(last)
            for ending in {last, stem, _without_zeros(stem)}:
                index[ending].append(name)
                for folder in reversed(folders):
                    ending = f"{folder}/{ending}"
                    index[ending].append(name)
        return index


def _key(path: str) -> str:
    name = file_name(path).casefold()
    return _without_zeros(stem_of(name) if is_image_name(name) else name)


def _without_address(path: str) -> str:
    """Return the path in a URL, or in the addresses of Label Studio's uploads and local files."""
    local = path.partition("?d=")[2] or path.partition("?")[0]
    return unquote(UPLOAD_PREFIX.sub("", local))


def _without_zeros(stem: str) -> str:
    """Spreadsheets turn the id 007 into 7."""
    return (stem.lstrip("0") or "0") if stem.isdecimal() else stem
