"""The Prefect flow of a sweep: prepare, supervise each machine, evaluate, publish."""

from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextvars import copy_context
from typing import Any

from prefect.artifacts import create_markdown_artifact

from spotsweep.errors import SweepError
from spotsweep.evaluation.outputs import retry_failed_test, save_outputs, save_result
from spotsweep.store import FolderStore
from spotsweep.sweep import Sweep
from spotsweep.tracking.tracker import Tracker
from spotsweep_flows.console import say
from spotsweep_flows.display import summary
from spotsweep_flows.machines import Machines, Tasks
from spotsweep_flows.recording import as_flow, as_task, despite_an_outage
from spotsweep_flows.request import Request


def run_flow(request: Request, sweep: Sweep, machines: Machines, tracker: Tracker) -> dict[str, Any]:
    def steps() -> dict[str, Any]:
        for name, preparation in machines.preparations().items():
            as_task(name, preparation)
        while supervisors := machines.supervisors():
            _supervise(supervisors, machines)
        copy = FolderStore(request.folder)
        result, files = as_task("evaluate", lambda: save_outputs(sweep, machines.spending(), copy))
        retry_failed_test(sweep)
        result["mlflow"] = as_task("publish to MLflow", lambda: tracker.finish(result, files))
        save_result(sweep, copy, result)
        if result["error"]:
            raise SweepError(result["error"])
        if request.promote and result["status"] == "finished" and (model_uri := result["mlflow"]["model_uri"]):
            as_task("promote", lambda: _promote(request, sweep, model_uri))
        with despite_an_outage():
            create_markdown_artifact(_markdown(sweep, result), description="The outcome of the sweep")
        return result

    return as_flow(sweep.spec.config.name, steps, on_cancel=sweep.cancel)


def _supervise(supervisors: Tasks, machines: Machines) -> None:
    """Whatever ends the wait, be it an error, Ctrl-C or a crash in Prefect, the machines are stopped."""
    with ThreadPoolExecutor(len(supervisors)) as threads:
        try:
            left = {threads.submit(copy_context().run, as_task, name, work) for name, work in supervisors.items()}
            while left:  # Prefect's exceptions cannot break into a wait that has no timeout.
                done, left = wait(left, timeout=1, return_when=FIRST_EXCEPTION)
                for future in done:
                    future.result()
        except BaseException:
            machines.stop()
            raise


def _promote(request: Request, sweep: Sweep, model_uri: str) -> None:
    from spotsweep.tracking.promotion import promote

    say(promote(model_uri, sweep, request.inputs.listing.items))


def _markdown(sweep: Sweep, result: dict[str, Any]) -> str:
    """The user's text goes in an indented block, where nothing is markup."""
    mlflow, text = result["mlflow"], summary(sweep.spec.config.name, result).replace("\n", "\n    ")
    hint = "" if mlflow["tracking_uri"].startswith("http") else " (after `spotsweep ui`)"
    return f"    {text}\n\n[The run in MLflow]({mlflow['url']}){hint}\n"
