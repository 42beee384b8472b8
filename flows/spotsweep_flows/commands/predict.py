"""`predict`."""

import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from spotsweep.evaluation.predict import image_files, write_predictions
from spotsweep_flows.api import load
from spotsweep_flows.commands.options import Account, Folder


def predict(
    folder: Folder, /, *images: Path, out: Annotated[Path | None, Parameter(alias="-o")] = None, on: Account = "aws"
) -> int:
    files, classifier = image_files(images), load(folder, on).classifier
    with out.open("w", encoding="utf-8", errors="backslashreplace") if out else nullcontext(sys.stdout) as target:
        unreadable = write_predictions(classifier, files, target)
    for file, reason in unreadable:
        print(f"Skipped {file}: {reason}.", file=sys.stderr)
    return 2 if len(unreadable) == len(files) else 0
