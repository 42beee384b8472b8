"""`predict`."""

import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from spotsweep.errors import BadInput
from spotsweep.evaluation.predict import image_files, write_predictions
from spotsweep_flows.api import load
from spotsweep_flows.commands.options import Account, Folder, Force
from spotsweep_flows.earlier_predictions import why_to_keep
from spotsweep_flows.output_file import writing

Out = Annotated[Path | None, Parameter(alias="-o", allow_leading_hyphen=True, help="The file; stdout unless given.")]


def predict(folder: Folder, /, *images: Path, out: Out = None, force: Force = False, on: Account = "aws") -> None:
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
