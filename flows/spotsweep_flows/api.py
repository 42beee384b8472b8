"""Running a sweep, and using its result, from Python."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from spotsweep.errors import BadInput
from spotsweep.evaluation.classifier import Classifier
from spotsweep.evaluation.predict import load_classifier
from spotsweep.evaluation.published import read_model
from spotsweep.store import FolderStore, Store, on_disk
from spotsweep_flows.places import opened
from spotsweep_flows.targets import On


@dataclass(frozen=True)
class Result:
    """`data` is result.json."""

    data: dict[str, Any]
    _store: Store

    @cached_property
    def classifier(self) -> Classifier:
        best = self.data["best"] or {}
        if cause := best.get("export_error"):
            raise BadInput(f"{self._store.url} has no model, since its winner's export to ONNX failed: {cause}")
        if "test" not in best:
            raise BadInput(f"{self._store.url} has no model yet. Run the sweep to its end.")
        with on_disk(read_model(self._store, self.data)) as folder:
            return load_classifier(folder / "model")

    def predict(self, files: Sequence[str | PathLike[str]]) -> list[dict[str, Any]]:
        """For each image file: `label`, `confidence`, and `p_<class>` for each class."""
        rows = self.classifier.predict([Path(file).read_bytes() for file in files])
        return [dict(zip(self.classifier.columns, row, strict=True)) for row in rows]


def load(folder: str | PathLike[str], on: On = "aws") -> Result:
    """The result of a sweep that has run. `on` says where an s3:// address lies."""
    with opened(fspath(folder), on) as place:
        if (result := place.store.get("result.json")) is None:
            raise BadInput(f"{fspath(folder)} has no result yet. Run the sweep to its end.")
        return Result(json.loads(result), place.store)


def run(
    spec: str | PathLike[str],
    on: On = "local",
    out: str | PathLike[str] | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> Result:
    """As `spotsweep run`. A budget stop is a result whose `status` is `budget`; failures raise."""
    from spotsweep_flows.inputs import Inputs
    from spotsweep_flows.request import Request
    from spotsweep_flows.running import run_sweep

    inputs = Inputs(Path(spec), [f"{key}={json.dumps(value)}" for key, value in (overrides or {}).items()], on)
    request = Request.of(inputs, fspath(out) if out else None)
    return Result(run_sweep(request), FolderStore(request.folder))
