"""Running a sweep, and using its result, from Python."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Any

from spotsweep.errors import BadInput
from spotsweep.serving.classifier import Classifier
from spotsweep.serving.predict import load_classifier
from spotsweep.state import keys
from spotsweep.state.published import read_model, read_result
from spotsweep.state.result import SweepResult
from spotsweep.store import FolderStore, Store, on_disk
from spotsweep_flows.backends.registry import BackendName, get_backend, open_sweep

if TYPE_CHECKING:
    from spotsweep_flows.controller.request import RunRequest


@dataclass(frozen=True)
class Result:
    """Gives the scores and the model of a sweep that has run."""

    _result: SweepResult
    _store: Store

    @cached_property
    def data(self) -> dict[str, Any]:
        """The contents of result.json."""
        return self._result.as_dict()

    @cached_property
    def classifier(self) -> Classifier:
        """The winner's model, loaded from its ONNX export."""
        if (winner := self._result.winner) is None:
            raise BadInput(f"{self._store.url} has no model yet. Run the sweep to its end.")
        if cause := winner.export_error:
            raise BadInput(f"{self._store.url} has no model, since its winner's export to ONNX failed: {cause}")
        with on_disk(read_model(self._store, self._result)) as folder:
            return load_classifier(folder / keys.MODEL)

    def predict(self, files: Sequence[str | PathLike[str]]) -> list[dict[str, Any]]:
        """Return a row for each image file, with its `label`, its `confidence` and a `p_<class>` for each class."""
        rows = self.classifier.predict([Path(file).read_bytes() for file in files])
        return [dict(zip(self.classifier.columns, row, strict=True)) for row in rows]


def load(folder: str | PathLike[str], on: BackendName = "aws") -> Result:
    """Read the result of a sweep that has run. `on` says which account an s3:// address belongs to."""
    with open_sweep(fspath(folder), on) as location:
        if (result := read_result(location.store)) is None:
            raise BadInput(f"{fspath(folder)} has no result yet. Run the sweep to its end.")
        return Result(result, location.store)


def run(
    spec: str | PathLike[str],
    on: BackendName = "local",
    out: str | PathLike[str] | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> Result:
    """Run or resume a sweep, as `spotsweep run` does.

    A sweep that its budget stops returns a result whose `status` is `budget`. A sweep that fails raises an error.
    """
    from spotsweep_flows.controller.run import run_sweep

    request = _request(spec, on, out, overrides)
    return Result(run_sweep(request), FolderStore(request.folder))


def detach(
    spec: str | PathLike[str],
    on: BackendName = "aws",
    out: str | PathLike[str] | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> Result | None:
    """Do as `spotsweep run --detach` does: return None once the sweep is under way, or its result if it has ended."""
    from spotsweep_flows.controller.run import run_or_detach

    request = _request(spec, on, out, overrides)
    result = run_or_detach(request, lambda: None, detaches=True)
    return Result(result, FolderStore(request.folder)) if result else None


def _request(
    spec: str | PathLike[str], on: BackendName, out: str | PathLike[str] | None, overrides: Mapping[str, Any] | None
) -> "RunRequest":
    from spotsweep_flows.controller.request import RunRequest
    from spotsweep_flows.inputs import Inputs

    backend = get_backend(on)
    assignments = [f"{key}={json.dumps(value)}" for key, value in (overrides or {}).items()]
    inputs = Inputs(Path(spec), assignments, backend.account, backend.has_gpu)
    return RunRequest.of(inputs, backend, fspath(out) if out else None)
