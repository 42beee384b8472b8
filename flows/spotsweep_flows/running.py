"""One run of a sweep, from the locked folder to the last line of output."""

import shutil
from contextlib import ExitStack
from typing import Any

from spotsweep.errors import SweepError
from spotsweep.records import is_tested
from spotsweep.store import Store, put_many
from spotsweep.sweep import Sweep
from spotsweep.tracking.server import is_own
from spotsweep.tracking.tracker import Tracker
from spotsweep_flows.console import say, show
from spotsweep_flows.display import describe_data, leaderboard, result_lines
from spotsweep_flows.inputs import Inputs
from spotsweep_flows.lock import locked
from spotsweep_flows.notify import notifying
from spotsweep_flows.prefect_client import prefect_api, reporting_to
from spotsweep_flows.progress import showing
from spotsweep_flows.request import Request


def run_sweep(request: Request) -> dict[str, Any]:
    """Returns result.json, unless every trial has failed."""
    inputs = request.inputs
    with notifying(inputs) as notify, ExitStack() as stack:
        inputs.check_variables()
        lock = stack.enter_context(locked(request.folder))
        prefect_url = stack.enter_context(prefect_api())
        store, machines = request.open(lock, stack)
        stack.callback(machines.stop)
        sweep = _begin(inputs, store)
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


def _begin(inputs: Inputs, store: Store) -> Sweep:
    is_new = store.get("sweep.json") is None
    if not is_new:
        inputs.keep_splits(Sweep(store).manifest)
    describe_data(inputs.data.summary)
    if is_new:
        weights = inputs.try_models(strict=inputs.on != "local")
        put_many(store, {f"files/{name}": data for name, data in weights.items()})
    sweep = Sweep.begin(store, inputs.spec, inputs.data, inputs.code)
    if warning := sweep.header.objective.too_few_images(sweep.header.data):
        say(warning)
    store.delete("cancel")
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
        say("The sweep was cancelled. Run the same command again to resume it.")
