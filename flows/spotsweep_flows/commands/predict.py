"""`predict`."""

import json
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from spotsweep.data.sources.predictions import is_predictions
from spotsweep.errors import BadInput
from spotsweep.serving.predict import image_files, write_predictions
from spotsweep.spec.load import load as load_spec
from spotsweep.spec.references import locate
from spotsweep.state import keys
from spotsweep_flows.access.output_file import writing
from spotsweep_flows.api import load
from spotsweep_flows.commands.options import AccountName, Force, SweepAddress

Out = Annotated[Path | None, Parameter(alias="-o", allow_leading_hyphen=True, help="The file; stdout unless given.")]


def predict(
    folder: SweepAddress, /, *images: Path, out: Out = None, force: Force = False, on: AccountName = "aws"
) -> None:
    skipped: list[tuple[Path, str]] = []
    files = image_files(images, skipped)
    classifier = load(folder, on).classifier
    output = writing(out, files, lambda file: None if force else why_to_keep(file, Path(folder))) if out else None
    with output or nullcontext(sys.stdout) as target:
        unreadable = write_predictions(classifier, files, target)
        for file, reason in skipped + unreadable:
            print(f"Skipped {file}: {reason}.", file=sys.stderr)
        if len(unreadable) == len(files):
            raise BadInput("No image could be read, so there are no predictions.")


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
        yield from (*runs.glob(f"*/{keys.METADATA}"), *runs.glob(f"*/{keys.BEST_YAML}"))


def _reads(sweep: Path, file: Path) -> bool:
    try:
        tree = json.loads(sweep.read_bytes())["spec"] if sweep.suffix == ".json" else load_spec(sweep).tree
        return file.samefile(locate(tree["data"]["source"], sweep.parent))
    except (BadInput, OSError, ValueError, LookupError, TypeError):  # It is not ours, or its source is gone.
        return False
