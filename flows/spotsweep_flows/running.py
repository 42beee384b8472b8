"""One run of a sweep, from the locked folder to the last line of output."""

import shutil
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from spotsweep.errors import BadInput, SweepError
from spotsweep.records import is_tested
from spotsweep.store import Store, put_many
from spotsweep.sweep import Sweep
from spotsweep.tracking.server import is_own
from spotsweep.tracking.tracker import Tracker
from spotsweep_flows.cancelling import Cancelled, CancelWatch, interruptible
from spotsweep_flows.console import say, show
from spotsweep_flows.display import describe_data, leaderboard, result_lines
from spotsweep_flows.inputs import Inputs
from spotsweep_flows.lock import Refused, locked
from spotsweep_flows.machines import Machines
from spotsweep_flows.notify import notifying
from spotsweep_flows.prefect_client import prefect_api, reporting_to
from spotsweep_flows.progress import showing
from spotsweep_flows.request import Request

CANCELLED = "The sweep was cancelled. Run the same command again to resume it."


def run_sweep(request: Request, on_open: Callable[[], None] = lambda: None) -> dict[str, Any]:
    """Returns result.json, unless every trial has failed. `on_open` is called once `cancel` can find the sweep."""
    try:
        return _run(request, on_open)
    except Cancelled:
        raise SweepError(CANCELLED) from None


def _run(request: Request, on_open: Callable[[], None]) -> dict[str, Any]:
    inputs = request.inputs
    with notifying(inputs) as notify, ExitStack() as stack:
        inputs.check_variables()
        lock = stack.enter_context(locked(request.folder))
        prefect_url = stack.enter_context(prefect_api())
        store, machines = request.open(lock, stack)
        stack.callback(machines.stop)
        on_open()
        sweep = _begin(inputs, store, machines, CancelWatch(store, request.results, request.started))
        machines.start(sweep)
        tracker = Tracker(sweep, say)
        try:
            with showing(sweep, 3 if inputs.on == "aws" else 1, keep_summary=True), reporting_to(prefect_url):
                from spotsweep_flows.flow import run_flow

                result = run_flow(request, sweep, machines, tracker)
        except BaseException as error:
            tracker.abandon("failed" if isinstance(error, Exception) else "stopped")
            raise
        _sign_off(request, sweep, result)
        notify(result)
    return result


def _begin(inputs: Inputs, store: Store, machines: Machines, cancels: CancelWatch) -> Sweep:
    is_new = store.get("sweep.json") is None
    if not is_new:
        inputs.keep_splits(Sweep(store).manifest)
    try:
        with interruptible(cancels.is_cancelled):
            describe_data(inputs.data.summary)
    except Cancelled:
        cancels.settle()
        raise
    if is_new:
        weights = inputs.try_models(strict=inputs.on != "local", launch=machines.dry_run)
        put_many(store, {f"files/{name}": data for name, data in weights.items()})
    try:
        sweep = Sweep.begin(store, inputs.spec, inputs.data, inputs.code)
    except BadInput as error:
        raise Refused(str(error)) from None
    if warning := sweep.header.objective.too_few_images(sweep.header.data):
        say(warning)
    cancels.settle()  # Only now, so that a run which is refused leaves a cancelled sweep cancelled.
    say(f"{'Starting' if is_new else 'Resuming'} {inputs.config.name}: {sweep.progress(sweep.trials())}.")
    return sweep


def _sign_off(request: Request, sweep: Sweep, result: dict[str, Any]) -> None:
    show(leaderboard(sweep, sweep.trials()))
    for line in result_lines(result):
        say(line)
    if result["status"] == "failed":
        errors = [trial["error"] for trial in result["trials"] if trial["error"]] or ["they were all pruned."]
        raise SweepError(f"No trial was completed. The commonest cause: {max(errors, key=errors.count)}")
    if result["status"] == "finished":
        shutil.rmtree(request.folder / ".scratch", ignore_errors=True)
    if is_tested(result):
        say(f"Report: {request.folder / 'report.html'}")
    say(f"MLflow: {'run `spotsweep ui`' if is_own() else result['mlflow']['tracking_uri']}")
    if result["status"] == "budget":
        limit = "cloud.max_cost_usd or cloud.max_hours" if result["cloud"] else "search.max_minutes"
        say(f"Stopped by {limit}. To go on, {'raise it and ' * bool(result['cloud'])}run the same command again.")
    if result["status"] == "cancelled":
        say(CANCELLED)
