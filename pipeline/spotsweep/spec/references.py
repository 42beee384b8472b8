"""Names that refer to files: the user's `my_file.py:function`, and a timm model's weights."""

import os
from pathlib import Path, PurePath
from typing import Any

from spotsweep.errors import BadInput, suggest
from spotsweep.hashing import digest


def is_file_reference(name: str) -> bool:
    """Whether a name has the form `my_file.py:function`."""
    path, _, function = name.rpartition(":")
    return path.endswith(".py") and function.isidentifier()


def bundle_path(name: str) -> str:
    """Where, under a sweep's `files/`, a timm model's weights or the file of a `my_file.py:function` are kept."""
    if name.startswith("timm/"):
        return f"{name}.safetensors"
    path = name.rpartition(":")[0]
    return f"{digest(path)}/{PurePath(path).name}"


def relocated(tree: dict[str, Any]) -> dict[str, Any]:
    """A sweep file as it reads from beside `files/`."""

    def move(node: Any) -> Any:
        if isinstance(node, dict):
            return {key: move(value) for key, value in node.items()}
        if isinstance(node, list):
            return [move(value) for value in node]
        if isinstance(node, str) and is_file_reference(node):
            return f"files/{bundle_path(node)}:{node.rpartition(':')[2]}"
        return node

    return tree | {section: move(tree[section]) for section in ("model", "optimizer")}


NAMES = ("digits", "fashion-mnist", "cifar10")


def locate(source: str, base: Path) -> str:
    """The source as it reads from any folder: a name, an address or an absolute path that exists."""
    if source in NAMES or source.startswith("s3://"):
        return source
    path = Path(os.path.realpath(base / Path(source).expanduser()))  # Path.resolve raises on a loop of links.
    if not path.exists() and "\\" in source:
        return locate(source.replace("\\", "/"), base)
    if not path.exists():
        nearby = [entry.name for entry in path.parent.glob("[!.]*")]
        advice = suggest(path.name, NAMES, nearby, otherwise="Give the path of your images, or one of")
        raise BadInput(f"data.source: {path} does not exist (paths are relative to the sweep file). {advice}")
    return str(path)
