"""The Prefect flow of a sweep: prepare, supervise each machine, evaluate, publish."""

from prefect.artifacts import create_markdown_artifact

from spotsweep.errors import SweepError
from spotsweep.evaluation.outputs import retry_failed_test, save_outputs, save_result
from spotsweep.state.result import MlflowLinks, SweepResult
from spotsweep.state.sweep import Sweep
from spotsweep.tracking.tracker import Tracker
from spotsweep_flows.backends.base import Fleet
from spotsweep_flows.controller.prefect import as_flow, as_task, despite_an_outage
from spotsweep_flows.controller.request import RunRequest
from spotsweep_flows.controller.supervise import control
from spotsweep_flows.ui.console import say
from spotsweep_flows.ui.display import summary


def run_flow(request: RunRequest, sweep: Sweep, fleet: Fleet, tracker: Tracker) -> SweepResult:
    """Take the sweep from its preparations to its published result, with each step shown as a task in Prefect."""

    def steps() -> SweepResult:
        control(sweep, fleet, as_task, request.check_folder)
        local_copy = request.results
        result, files = as_task(
            "evaluate", lambda: save_outputs(sweep, request.backend.spending(sweep.store), local_copy)
        )
        retry_failed_test(sweep)
        links = as_task("publish to MLflow", lambda: tracker.finish(result, files))
        result.mlflow = links
        save_result(sweep, local_copy, result)
        if result.error:
            raise SweepError(result.error)
        has_finished = result.status == "finished" and not sweep.is_cancelled()
        if request.promote and has_finished and (model_uri := links.model_uri):
            as_task("promote", lambda: _promote(request, sweep, model_uri))
        with despite_an_outage():
            create_markdown_artifact(_markdown(sweep, result, links), description="The outcome of the sweep")
        return result

    return as_flow(sweep.spec.config.name, steps, on_cancel=sweep.cancel)


def _promote(request: RunRequest, sweep: Sweep, model_uri: str) -> None:
    from spotsweep.tracking.promotion import promote

    say(promote(model_uri, sweep, request.inputs.listing.items))


def _markdown(sweep: Sweep, result: SweepResult, links: MlflowLinks) -> str:
    """Summarize the result for Prefect. The user's text goes in an indented block, where nothing is markup."""
    text = summary(sweep.spec.config.name, result).replace("\n", "\n    ")
    hint = "" if links.tracking_uri.startswith("http") else " (after `spotsweep ui`)"
    return f"    {text}\n\n[The run in MLflow]({links.url}){hint}\n"
