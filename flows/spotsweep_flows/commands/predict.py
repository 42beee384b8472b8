"""`predict`: classifying images with a sweep's model."""

import json
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from spotsweep.data.sources.predictions import is_predictions
from spotsweep.errors import BadInput
from spotsweep.serving.classifier import Classifier
from spotsweep.serving.csv import write_rows
from spotsweep.serving.inputs import Failures, ImageInput, as_inputs, refuse_none
from spotsweep.serving.predict import predict_each
from spotsweep.spec.load import load as load_spec
from spotsweep.spec.references import locate
from spotsweep.state import keys
from spotsweep_flows.access.output_file import writing
from spotsweep_flows.api import load
from spotsweep_flows.commands.options import AccountName, Force, SweepAddress

Out = Annotated[
    Path | None,
    Parameter(alias="-o", allow_leading_hyphen=True, help="The CSV file to write. By default, standard output."),
]
Embeddings = Annotated[bool, Parameter(help="Add the features before the last layer, as further columns.")]


def predict(
    folder: SweepAddress,
    /,
    *images: Path,
    out: Out = None,
    embeddings: Embeddings = False,
    force: Force = False,
    on: AccountName = "aws",
) -> None:
    skipped: Failures = []
    inputs = as_inputs(images, skipped)
    refuse_none(inputs, ", ".join(map(str, images)), skipped)
    result = load(folder, on)
    classifier = result.embedding_classifier if embeddings else result.classifier

    def reason_to_keep(file: Path) -> str | None:
        return None if force else _why_to_keep(file, Path(folder))

    files = [Path(image.name) for image in inputs]
    unreadable: Failures = []
    with writing(out, files, reason_to_keep) if out else nullcontext(sys.stdout) as target:
        write_rows(target, _rows(classifier, inputs, unreadable))
        for name, reason in skipped + unreadable:
            print(f"Skipped {name}: {reason}.", file=sys.stderr)
        if len(unreadable) == len(inputs):
            raise BadInput("No image could be read, so there are no predictions.")


def _rows(classifier: Classifier, inputs: list[ImageInput], unreadable: Failures) -> Iterator[list[object]]:
    yield ["path", *classifier.columns]
    for image, row in predict_each(classifier, inputs):
        if isinstance(row, str):
            unreadable.append((image.name, row))
        else:
            yield [image.name, *row]


def _why_to_keep(file: Path, sweep_folder: Path) -> str | None:
    """Say why an existing file must not be replaced, if it must not. `sweep_folder` holds the model that predicts."""
    if not is_predictions(file) or _was_saved_by_a_spreadsheet(file):
        return "exists, and is not as `predict` wrote it"
    for sweep_file in _nearby_sweep_files(file, sweep_folder):
        if _is_data_source_of(file, sweep_file):
            return f"is the data.source of {sweep_file}"
    return None


def _was_saved_by_a_spreadsheet(file: Path) -> bool:
    with file.open("rb") as contents:
        first_line = contents.readline()
    return not first_line.startswith(b"path") or first_line.endswith(b"\r\n")


def _nearby_sweep_files(file: Path, sweep_folder: Path) -> Iterator[Path]:
    """Yield the YAML files here and above `file`, then the sweep.json and best.yaml of the sweep folders nearby."""
    folders = dict.fromkeys([Path.cwd(), *file.resolve().parents])
    for folder in folders:
        yield from folder.glob("*.yaml")
        yield from folder.glob("*.yml")
    runs_folders = [sweep_folder.resolve().parent] + [folder / "runs" for folder in folders]
    for runs in dict.fromkeys(runs_folders):
        yield from runs.glob(f"*/{keys.METADATA}")
        yield from runs.glob(f"*/{keys.BEST_YAML}")


def _is_data_source_of(file: Path, sweep_file: Path) -> bool:
    try:
        is_metadata = sweep_file.suffix == ".json"
        tree = json.loads(sweep_file.read_bytes())["spec"] if is_metadata else load_spec(sweep_file).tree
        return file.samefile(locate(tree["data"]["source"], sweep_file.parent))
    except (BadInput, OSError, ValueError, LookupError, TypeError):  # It is no sweep file, or its source is gone.
        return False
