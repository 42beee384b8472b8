"""Where `data.source` points."""

import os
from pathlib import Path

from spotsweep.errors import BadInput, suggest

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
