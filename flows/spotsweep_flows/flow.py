"""The Prefect flow of a sweep: prepare, supervise each machine, evaluate, publish."""

from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextvars import copy_context
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from prefect import flow, task
from prefect.artifacts import create_markdown_artifact
from prefect.cache_policies import NO_CACHE

from spotsweep.evaluation.outputs import save_outputs, save_result
from spotsweep.store import FolderStore
from spotsweep.sweep import Sweep
from spotsweep.tracking.server import connect
from spotsweep.tracking.tracker import Tracker
from spotsweep_flows.console import say
from spotsweep_flows.display import summary
from spotsweep_flows.machines import Machines, Tasks
from spotsweep_flows.request import Request

if TYPE_CHECKING:
    from spotsweep.tracking.mirror import Mirror

T = TypeVar("T")


def run_flow(request: Request, sweep: Sweep, machines: Machines, tracker: Tracker) -> dict[str, Any]:
    # A closure, because Prefect would store a flow's parameters, and these hold connections and secrets.
    @flow(name="spotsweep", flow_run_name=sweep.spec.config.name, persist_result=False)
    def sweep_flow() -> dict[str, Any]:
        for name, preparation in machines.preparations().items():
            _as_task(name, preparation)
        while supervisors := machines.supervisors():
            _supervise(supervisors, machines)
        copy = FolderStore(request.folder)
        result, files = _as_task("evaluate", lambda: save_outputs(sweep, machines.spending(), copy))
        publishing = partial(_publish, request, sweep, result, files)
        _as_task("publish to MLflow", lambda: tracker.finish(publishing, result["status"]))
        if request.promote and result["status"] == "finished" and (model_uri := result["mlflow"]["model_uri"]):
            _as_task("promote", lambda: _promote(request, sweep, model_uri))
        create_markdown_artifact(_markdown(sweep, result), description="The outcome of the sweep")
        return result

    return sweep_flow()


def _as_task(name: str, work: Callable[[], T]) -> T:
    return task(name=name, cache_policy=NO_CACHE, persist_result=False)(lambda: work())()


def _supervise(supervisors: Tasks, machines: Machines) -> None:
    """Whatever ends the wait, be it an error, Ctrl-C or a cancel in Prefect, the machines are stopped."""
    with ThreadPoolExecutor(len(supervisors)) as threads:
        try:
            futures = [threads.submit(copy_context().run, _as_task, name, work) for name, work in supervisors.items()]
            for future in wait(futures, return_when=FIRST_EXCEPTION).done:
                future.result()
        except BaseException:
            machines.stop()
            raise


def _publish(request: Request, sweep: Sweep, result: dict[str, Any], files: dict[str, bytes], mirror: "Mirror") -> None:
    from spotsweep.tracking.outcome import publish  # Only once the tracker has set MLflow up.

    result["mlflow"] = publish(mirror, sweep, result, files)
    save_result(sweep, FolderStore(request.folder), result, {})


def _promote(request: Request, sweep: Sweep, model_uri: str) -> None:
    from spotsweep.tracking.promotion import promote

    say(promote(connect(), model_uri, sweep, request.inputs.listing.items))


def _markdown(sweep: Sweep, result: dict[str, Any]) -> str:
    """The user's text goes in an indented block, where nothing is markup."""
    mlflow, text = result["mlflow"], summary(sweep.spec.config.name, result).replace("\n", "\n    ")
    hint = "" if mlflow["tracking_uri"].startswith("http") else " (after `spotsweep ui`)"
    return f"    {text}\n\n[The run in MLflow]({mlflow['url']}){hint}\n"
