"""Names that refer to files: the user's `my_file.py:function`, a timm model's weights, and the data's source."""

import os
from pathlib import Path, PurePath
from typing import Any

from spotsweep.errors import BadInput, suggest
from spotsweep.hashing import digest

BUILT_IN_DATASETS = ("digits", "fashion-mnist", "cifar10")
# Under a sweep's `files/`: the weights of `model.weights`, and the classes that they had and now get.
INITIAL_WEIGHTS = "initial/weights.safetensors"
INITIAL_CLASSES = "initial/classes.json"


def is_file_reference(name: str) -> bool:
    """Return whether a name has the form `my_file.py:function`."""
    path, _, function = name.rpartition(":")
    return path.endswith(".py") and function.isidentifier()


def bundle_path(name: str) -> str:
    """Return the path, under a sweep's `files/`, of a timm model's weights or the file of a `my_file.py:function`."""
    if name.startswith("timm/"):
        return f"{name}.safetensors"
    path = name.rpartition(":")[0]
    return f"{digest(path)}/{PurePath(path).name}"


def relocated(tree: dict[str, Any], folder: Path = Path()) -> dict[str, Any]:
    """Return a sweep file whose references to the user's code point at the copies in a sweep's `folder`."""

    def move(node: Any) -> Any:
        if isinstance(node, dict):
            return {key: move(value) for key, value in node.items()}
        if isinstance(node, list):
            return [move(value) for value in node]
        if isinstance(node, str) and is_file_reference(node):
            function = node.rpartition(":")[2]
            return f"{folder / 'files' / bundle_path(node)}:{function}"
        return node

    return tree | {section: move(tree[section]) for section in ("model", "optimizer") if section in tree}


def absolute(address: str, base: Path) -> str:
    """Return a sweep's address in a form that works from any folder. It need not exist."""
    if address.startswith("s3://"):
        return address.rstrip("/")
    path = os.path.realpath(base / Path(address).expanduser())
    return absolute(address.replace("\\", "/"), base) if "\\" in address and not Path(path).exists() else path


def locate(source: str, base: Path) -> str:
    """Return the source in a form that works from any folder: a name, an S3 URL or an absolute path that exists."""
    if source in BUILT_IN_DATASETS or source.startswith("s3://"):
        return source
    path = Path(os.path.realpath(base / Path(source).expanduser()))  # Path.resolve raises on a loop of links.
    if not path.exists() and "\\" in source:
        return locate(source.replace("\\", "/"), base)
    if not path.exists():
        nearby = [entry.name for entry in path.parent.glob("[!.]*")]
        advice = suggest(path.name, BUILT_IN_DATASETS, nearby, otherwise="Give the path of your images, or one of")
        raise BadInput(f"data.source: {path} does not exist (paths are relative to the sweep file). {advice}")
    return str(path)
