"""The Prefect flow of a sweep: prepare, supervise each machine, evaluate, publish."""

from typing import Any

from prefect.artifacts import create_markdown_artifact

from spotsweep.errors import SweepError
from spotsweep.evaluation.outputs import retry_failed_test, save_outputs, save_result
from spotsweep.sweep import Sweep
from spotsweep.tracking.tracker import Tracker
from spotsweep_flows.console import say
from spotsweep_flows.controller import control
from spotsweep_flows.display import summary
from spotsweep_flows.machines import Machines
from spotsweep_flows.recording import as_flow, as_task, despite_an_outage
from spotsweep_flows.request import Request


def run_flow(request: Request, sweep: Sweep, machines: Machines, tracker: Tracker) -> dict[str, Any]:
    def steps() -> dict[str, Any]:
        control(sweep, machines, as_task, request.check_folder)
        copy = request.results
        result, files = as_task("evaluate", lambda: save_outputs(sweep, machines.spending(), copy))
        retry_failed_test(sweep)
        result["mlflow"] = as_task("publish to MLflow", lambda: tracker.finish(result, files))
        save_result(sweep, copy, result)
        if result["error"]:
            raise SweepError(result["error"])
        has_finished = result["status"] == "finished" and not sweep.is_cancelled()
        if request.promote and has_finished and (model_uri := result["mlflow"]["model_uri"]):
            as_task("promote", lambda: _promote(request, sweep, model_uri))
        with despite_an_outage():
            create_markdown_artifact(_markdown(sweep, result), description="The outcome of the sweep")
        return result

    return as_flow(sweep.spec.config.name, steps, on_cancel=sweep.cancel)


def _promote(request: Request, sweep: Sweep, model_uri: str) -> None:
    from spotsweep.tracking.promotion import promote

    say(promote(model_uri, sweep, request.inputs.listing.items))


def _markdown(sweep: Sweep, result: dict[str, Any]) -> str:
    """The user's text goes in an indented block, where nothing is markup."""
    mlflow, text = result["mlflow"], summary(sweep.spec.config.name, result).replace("\n", "\n    ")
    hint = "" if mlflow["tracking_uri"].startswith("http") else " (after `spotsweep ui`)"
    return f"    {text}\n\n[The run in MLflow]({mlflow['url']}){hint}\n"
