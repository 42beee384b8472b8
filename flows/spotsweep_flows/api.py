"""Running a sweep, and using its result, from Python."""

from collections.abc import Mapping
from os import fspath
from pathlib import Path
from typing import TYPE_CHECKING, Any

from spotsweep.errors import BadInput
from spotsweep.spec.load import as_assignments, as_plain
from spotsweep.state.published import read_result
from spotsweep.store import FolderStore
from spotsweep_flows.backends.registry import BackendName, get_backend, open_sweep
from spotsweep_flows.result import Address, Overrides, Result

if TYPE_CHECKING:
    from spotsweep_flows.controller.request import RunRequest


def load(folder: Address, on: BackendName = "aws") -> Result:
    """Read the result of a sweep that has run. `on` says which account an s3:// address belongs to."""
    with open_sweep(fspath(folder), on) as location:
        if (result := read_result(location.store)) is None:
            raise BadInput(f"{fspath(folder)} has no result yet. Run the sweep to its end.")
        return Result(result, location.store, (location.folder or location.store).url, on)


def run(
    spec: Address | Mapping[str, Any],
    on: BackendName = "local",
    out: Address | None = None,
    overrides: Overrides = None,
) -> Result:
    """Run or resume a sweep, as `spotsweep run` does. `spec` is a sweep file, or its contents as a dict.

    A sweep that its budget stops returns a result whose `status` is `budget`. A sweep that fails raises an error.
    """
    from spotsweep_flows.controller.run import run_sweep

    request = _request(spec, on, out, overrides)
    results = FolderStore(request.folder)
    return Result(run_sweep(request), results, results.url, on)


def detach(
    spec: Address | Mapping[str, Any], on: BackendName = "aws", out: Address | None = None, overrides: Overrides = None
) -> Result | None:
    """Do as `spotsweep run --detach` does: return None once the sweep is under way, or its result if it has ended."""
    from spotsweep_flows.controller.run import run_or_detach

    request = _request(spec, on, out, overrides)
    results = FolderStore(request.folder)
    result = run_or_detach(request, lambda: None, detaches=True)
    return Result(result, results, results.url, on) if result else None


def _request(
    spec: Address | Mapping[str, Any], on: BackendName, out: Address | None, overrides: Overrides
) -> "RunRequest":
    from spotsweep_flows.controller.request import RunRequest
    from spotsweep_flows.inputs import Inputs

    backend = get_backend(on)
    given = as_plain(dict(spec)) if isinstance(spec, Mapping) else Path(spec)
    inputs = Inputs(given, as_assignments(overrides), backend.account, backend.has_gpu)
    return RunRequest.of(inputs, backend, fspath(out) if out else None)


def evaluate(folder: Address, data: Address, overrides: Overrides = None) -> dict[str, Any]:
    """Score a sweep's model on a labelled source, and return what `spotsweep evaluate --json` prints."""
    return load(folder).evaluate(data, overrides)


def compare(
    first: Address | Result, second: Address | Result, data: Address | None = None, overrides: Overrides = None
) -> dict[str, Any]:
    """Test two sweeps' models against each other, and return what `spotsweep compare --json` prints."""
    old, new = (sweep if isinstance(sweep, Result) else load(sweep) for sweep in (first, second))
    return new.compare_with(old, fspath(data) if data else None, as_assignments(overrides)).as_dict()
