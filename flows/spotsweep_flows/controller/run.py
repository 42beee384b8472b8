"""One run of a sweep, from the locked folder to the last line of output."""

import shutil
from collections.abc import Callable
from contextlib import ExitStack

from spotsweep.errors import BadInput, SweepError
from spotsweep.git import git_state
from spotsweep.state import keys
from spotsweep.state.cancel import CancelWatch
from spotsweep.state.result import SweepResult
from spotsweep.state.sweep import Sweep, holds_sweep, save_files
from spotsweep.tracking.tracker import Tracker
from spotsweep_flows.access.lock import Refused, locked
from spotsweep_flows.backends.base import Connection, DetachableFleet, Fleet
from spotsweep_flows.controller.interrupt import Cancelled, interruptible
from spotsweep_flows.controller.notify import notifying
from spotsweep_flows.controller.request import RunRequest
from spotsweep_flows.controller.supervise import detach
from spotsweep_flows.servers.prefect_client import prefect_api, reporting_to
from spotsweep_flows.ui.console import say, show
from spotsweep_flows.ui.display import describe_data, describe_probes, leaderboard, result_lines
from spotsweep_flows.ui.progress import showing_progress

CANCELLED = "The sweep was cancelled. Run the same command again to resume it."


def run_sweep(request: RunRequest, on_open: Callable[[], None] = lambda: None) -> SweepResult:
    """Run or resume a sweep, and return its result. Raise if no trial was completed.

    `on_open` is called as soon as `spotsweep cancel` can find the sweep.
    """
    result = run_or_detach(request, on_open, detaches=False)
    assert result
    return result


def run_or_detach(request: RunRequest, on_open: Callable[[], None], *, detaches: bool) -> SweepResult | None:
    """Do as `run_sweep` does, but with `detaches`, return None as soon as the sweep goes on without this computer."""
    try:
        return _run(request, on_open, detaches)
    except Cancelled:
        raise SweepError(CANCELLED) from None


def _run(request: RunRequest, on_open: Callable[[], None], detaches: bool) -> SweepResult | None:
    inputs = request.inputs
    with notifying(inputs) as notify, ExitStack() as stack:
        inputs.check_variables()
        if detaches and not request.backend.can_detach:
            raise Refused(f"--detach: a sweep --on {request.backend.name} ends with its command. Add --on aws.")
        lock = stack.enter_context(locked(request.folder))
        prefect_url = stack.enter_context(prefect_api())
        connection = stack.enter_context(request.connect(lock))
        if detaches and connection.cannot_detach:
            raise Refused(f"--detach: {connection.cannot_detach}")
        on_open()
        sweep = _begin(request, connection)
        fleet = connection.start_fleet(sweep)
        stack.callback(fleet.stop)
        if detaches and _detach(request, sweep, fleet):
            return None
        result = _run_to_the_end(request, sweep, fleet, prefect_url)
        _conclude(request, sweep, result)
        notify(result)
    return result


def _detach(request: RunRequest, sweep: Sweep, fleet: Fleet) -> bool:
    assert isinstance(fleet, DetachableFleet)
    has_detached = detach(sweep, fleet, lambda _, work: work(), request.check_folder)
    if has_detached:
        say(f"The sweep goes on without this computer. Follow it with `spotsweep status {request.folder}`.")
        say("When it has ended, run the same command again to collect the report and fill MLflow.")
    return has_detached


def _run_to_the_end(request: RunRequest, sweep: Sweep, fleet: Fleet, prefect_url: str) -> SweepResult:
    tracker = Tracker(sweep, say)
    try:
        with showing_progress(sweep, request.backend.poll_seconds, keep_summary=True), reporting_to(prefect_url):
            from spotsweep_flows.controller.flow import run_flow

            return run_flow(request, sweep, fleet, tracker)
    except BaseException as error:
        tracker.abandon("failed" if isinstance(error, Exception) else "stopped")
        raise


def _begin(request: RunRequest, connection: Connection) -> Sweep:
    """Prepare the data, and create the sweep in its folder or reopen the one that is there."""
    inputs = request.inputs
    store = connection.store
    cancels = CancelWatch(store, request.results, request.started)
    is_new = not holds_sweep(store)
    if not is_new:
        inputs.resume(Sweep(store))
    try:
        with interruptible(cancels.is_cancelled):
            describe_data(inputs.data.summary)
    except Cancelled:
        cancels.sync_marker()
        raise
    if is_new:
        weights = inputs.dry_run_models(strict=request.backend.refuses_broken_models, launch=connection.launch_dry_run)
        save_files(store, weights)
    git = git_state(inputs.path.parent)
    try:
        sweep = Sweep.begin(
            store, inputs.spec, inputs.data, inputs.code, inputs.defaults_version, inputs.warm_start, git
        )
    except BadInput as error:
        raise Refused(str(error)) from None
    if warning := sweep.task.too_few_images(sweep.served_objective):
        say(warning)
    cancels.sync_marker()  # Only now, so that a run which is refused leaves a cancelled sweep cancelled.
    if note := describe_probes(sweep.spec):
        say(note)
    verb = "Starting" if is_new else "Resuming"
    say(f"{verb} {inputs.config.name}: {sweep.progress(sweep.trials())}.")
    return sweep


def _conclude(request: RunRequest, sweep: Sweep, result: SweepResult) -> None:
    """Print the outcome and what to do next, and remove the scratch files of a finished sweep."""
    show(leaderboard(sweep, sweep.trials()))
    for line in result_lines(result):
        say(line)
    if result.status == "failed":
        errors = [trial.error for trial in result.trials if trial.error] or ["they were all pruned."]
        raise SweepError(f"No trial was completed. The commonest cause: {max(errors, key=errors.count)}")
    if result.status == "finished":
        shutil.rmtree(request.folder / keys.SCRATCH, ignore_errors=True)
    if result.winner:
        say(f"Report: {request.folder / keys.REPORT}")
    if result.mlflow:
        first = "" if result.mlflow.tracking_uri.startswith("http") else "run `spotsweep ui`, and open "
        say(f"MLflow: {first}{result.mlflow.url}")
    if result.status == "budget":
        if result.cloud:
            say("Stopped by cloud.max_cost_usd or cloud.max_hours. To go on, raise it and run the same command again.")
        else:
            say("Stopped by search.max_minutes. To go on, run the same command again.")
    if result.status == "cancelled":
        say(CANCELLED)
