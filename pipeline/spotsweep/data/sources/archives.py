"""Unpacking zip and tar files into the cache."""

import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO

from spotsweep.data.cache import cache_folder, get_or_create
from spotsweep.data.listing import fingerprint, is_junk
from spotsweep.errors import BadInput
from spotsweep.filesystem import home
from spotsweep.hashing import digest

SUFFIXES = (".zip", ".npz", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
MAX_BYTES = 200 * 2**30
MAX_FILES = 5_000_000
DAMAGE = (zipfile.BadZipFile, tarfile.TarError, zlib.error, EOFError, RuntimeError, FileExistsError, NotADirectoryError)

Member = tuple[str, int, Callable[[], IO[bytes] | None]]


def unpack(archive: Path) -> Path:
    """Return the folder of the archive's regular files. Links and devices are never created."""
    versions = cache_folder(home("cache", "archives") / digest(str(archive)))
    try:
        return get_or_create(versions / digest(fingerprint(archive)), partial(_extract, archive), room=1)
    except DAMAGE as error:
        cause = str(error).partition("\n")[0].rstrip(":")
        raise BadInput(f"{archive}: cannot be unpacked ({cause}). Make or download it again.") from None


def _extract(archive: Path, folder: Path) -> None:
    limit = min(MAX_BYTES, shutil.disk_usage(folder).free)
    total = 0
    members = _zip_members if archive.suffix.lower() in (".zip", ".npz") else _tar_members
    for count, (name, size, open_member) in enumerate(members(archive, limit), 1):
        path = PurePosixPath(name.replace("\\", "/"))
        if path.is_absolute() or ".." in path.parts:
            raise BadInput(f"{archive}: its member {name!r} points outside the archive. Make it with relative paths.")
        total += size
        _check_size(archive, total, count, limit)
        if not any(map(is_junk, path.parts)) and (source := open_member()):
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            with source, (folder / path).open("wb") as target:
                shutil.copyfileobj(source, target)


def _check_size(archive: Path, size: int, files: int, limit: int) -> None:
    if size > limit or files > MAX_FILES:
        raise BadInput(
            f"{archive}: unpacks to more than {limit / 2**30:.0f} GiB or {MAX_FILES:,} files, the most that fits. "
            "Unpack it yourself, and name the folder."
        )


def _zip_members(archive: Path, limit: int) -> Iterator[Member]:
    with zipfile.ZipFile(archive) as zipped:
        entries = zipped.infolist()
        _check_size(archive, sum(entry.file_size for entry in entries), len(entries), limit)
        for entry in entries:
            if not entry.filename.endswith(("/", "\\")) and not stat.S_ISLNK(entry.external_attr >> 16):
                yield _zip_name(entry), entry.file_size, partial(zipped.open, entry)


def _zip_name(entry: zipfile.ZipInfo) -> str:
    """macOS writes UTF-8 names without the flag that says so, which would garble the names of classes."""
    with suppress(UnicodeError):
        return entry.filename.encode("cp437").decode()
    return entry.filename


def _tar_members(archive: Path, limit: int) -> Iterator[Member]:
    with tarfile.open(archive) as tar:
        for entry in tar:
            if entry.isfile():
                yield entry.name, entry.size, partial(tar.extractfile, entry)
