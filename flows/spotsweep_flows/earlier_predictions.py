"""Whether `predict` may replace a file: only if it holds predictions that the user has not made their own."""

import json
from collections.abc import Iterator
from pathlib import Path

from spotsweep.data.predictions import is_predictions
from spotsweep.errors import BadInput
from spotsweep.spec.load import load
from spotsweep.spec.locate import locate


def why_to_keep(file: Path, sweep: Path) -> str | None:
    """`sweep` is the folder of the sweep that predicts."""
    if not is_predictions(file) or _was_saved_by_a_spreadsheet(file):
        return "exists, and is not as `predict` wrote it"
    reader = next((found for found in _nearby_sweeps(file, sweep) if _reads(found, file)), None)
    return f"is the data.source of {reader}" if reader else None


def _was_saved_by_a_spreadsheet(file: Path) -> bool:
    with file.open("rb") as contents:
        header = contents.readline()
    return not header.startswith(b"path") or header.endswith(b"\r\n")


def _nearby_sweeps(file: Path, sweep: Path) -> Iterator[Path]:
    """Sweep files, and the sweep.json or best.yaml of sweep folders."""
    folders = dict.fromkeys([Path.cwd(), *file.resolve().parents])
    for folder in folders:
        yield from (*folder.glob("*.yaml"), *folder.glob("*.yml"))
    for runs in dict.fromkeys([sweep.resolve().parent, *(folder / "runs" for folder in folders)]):
        yield from (*runs.glob("*/sweep.json"), *runs.glob("*/best.yaml"))


def _reads(sweep: Path, file: Path) -> bool:
    try:
        tree = json.loads(sweep.read_bytes())["spec"] if sweep.suffix == ".json" else load(sweep).tree
        return file.samefile(locate(tree["data"]["source"], sweep.parent))
    except (BadInput, OSError, ValueError, LookupError, TypeError):  # It is not ours, or its source is gone.
        return False
