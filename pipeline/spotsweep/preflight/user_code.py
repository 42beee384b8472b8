"""Finding the modules that a user's file imports, without running it."""

import ast
import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder, all_suffixes
from pathlib import Path

from spotsweep.errors import BadInput

Module = tuple[str, ...]  # The parts of a dotted name.


def imported_files(entry: Path, base: Path) -> dict[str, bytes]:
    """Return the user's own modules that `entry` imports, directly or not. `base` is the sweep file's folder.

    They are keyed by their paths in one folder, from which they can all be imported under the names that the code uses.
    """
    found: dict[str, bytes] = {}
    unread = [(entry, entry.parent)]
    while unread:
        importer, root = unread.pop()
        for module, is_relative in _imports(importer, root):
            origin = root if is_relative else _root_of(module, entry, base)
            for file in _files_of(module, origin):
                name = file.relative_to(origin).as_posix()
                if name in found:
                    continue
                found[name] = file.read_bytes()
                if file.suffix == ".py":
                    unread.append((file, origin))
    if any(name.startswith(f"{entry.stem}/") for name in found):
        found.setdefault(f"{entry.stem}/__init__.py", b"")  # Otherwise model.py would hide the folder model/.
    return found


def _imports(file: Path, root: Path) -> Iterator[tuple[Module, bool]]:
    """Yield each module that a file may import, by its name under `root`, and whether the import is relative."""
    package = file.relative_to(root).parts[:-1]
    tree = ast.parse(file.read_bytes(), str(file))
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield tuple(alias.name.split(".")), False
        elif isinstance(node, ast.ImportFrom) and node.level <= len(package) + 1:
            start = package[: len(package) + 1 - node.level] if node.level else ()
            parent = (*start, *node.module.split(".")) if node.module else start
            for alias in node.names:
                yield (*parent, alias.name), node.level > 0
        elif isinstance(node, ast.ImportFrom) and node in tree.body:
            raise BadInput(
                f"{file}, line {node.lineno}: a relative import cannot reach above {root}. "
                "Write the module's whole name, starting from the sweep file's folder."
            )


def _root_of(module: Module, entry: Path, base: Path) -> Path:
    """Return the folder to import a module from.

    That is the entry's own folder, unless the module is found only higher up in its project or package.
    """
    roots = [entry.parent]
    for folder in entry.parents[:-1]:
        if base not in folder.parents and not (folder / "__init__.py").exists():
            break
        roots.append(folder.parent)
    for root in (*roots, base):
        if next(_files_of(module, root), entry) != entry:
            return entry.parent if root == entry.parent or _is_installed(module[0]) else root
    return entry.parent


def _is_installed(name: str) -> bool:
    """Return whether a worker can import a module. Its path has neither the working folder nor a script's."""
    folders = sys.path if sys.flags.safe_path else sys.path[1:]
    path = [folder for folder in folders if folder]
    return any(finder.find_spec(name, path if finder is PathFinder else None) for finder in sys.meta_path)


def _files_of(module: Module, folder: Path) -> Iterator[Path]:
    """Yield the `__init__.py` of each package on the way that has one, then the module's own file."""
    for part in module:
        candidates = [folder / part / "__init__.py"]
        candidates += [folder / f"{part}{suffix}" for suffix in all_suffixes()]
        if file := next(filter(Path.is_file, candidates), None):
            yield file
            if file.parent == folder:
                return
        folder /= part
