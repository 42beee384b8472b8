"""Names that refer to files: the user's `my_file.py:function`, and a timm model's weights."""

from pathlib import PurePath
from typing import Any

from spotsweep.hashing import digest


def is_file_reference(name: str) -> bool:
    """Whether a name has the form `my_file.py:function`."""
    path, _, function = name.rpartition(":")
    return path.endswith(".py") and function.isidentifier()


def travelling_name(name: str) -> str:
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
            return f"files/{travelling_name(node)}:{node.rpartition(':')[2]}"
        return node

    return tree | {section: move(tree[section]) for section in ("model", "optimizer")}
