"""Showing work in Prefect, without making the work depend on Prefect."""

import logging
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from contextvars import copy_context
from typing import Any, Generic, TypeVar

import httpx
from prefect import flow, task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas import StateType
from prefect.context import FlowRunContext
from prefect.states import Cancelled, Completed, Failed, State

from spotsweep.errors import first_line
from spotsweep.state.result import SweepResult
from spotsweep_flows.ui.console import copying_output_to, warn

CANCEL_POLL_SECONDS = 2
FINAL_STATES = {"cancelled": Cancelled, "failed": Failed}  # By the sweep's status. Any other ends as Completed.
T = TypeVar("T")


def as_flow(name: str, work: Callable[[], SweepResult], on_cancel: Callable[[], None]) -> SweepResult:
    """Do `work` as a Prefect flow run, and call `on_cancel` if that run is cancelled in Prefect.

    The flow has no parameters, because Prefect would store them, and ours hold connections and secrets.
    """
    once = Once(work)

    @flow(name="spotsweep", flow_run_name=name, persist_result=False)
    def recorded() -> State:
        with _linked_to_flow_run(on_cancel) as is_cancelled:
            status = once().status
            # Prefect lets a run that is being cancelled end in no other state, however late the request came.
            if is_cancelled():
                status = "cancelled"
            final_state = FINAL_STATES.get(status, Completed)
            return final_state()

    with despite_an_outage():
        recorded(return_state=True)
    return once()


def as_task(name: str, work: Callable[[], T]) -> T:
    """Do `work` as a Prefect task run, or directly if Prefect does not answer."""
    once = Once(work)

    @task(name=name, cache_policy=NO_CACHE, persist_result=False)
    def recorded() -> None:
        once()

    with despite_an_outage():
        recorded()
    return once()


class Once(Generic[T]):
    """Does the work on the first call, be that Prefect's or ours. Later calls return or raise what the first did."""

    def __init__(self, work: Callable[[], T]) -> None:
        self._work = work
        self._outcome = Future[T]()

    def __call__(self) -> T:
        if not self._outcome.done():
            try:
                self._outcome.set_result(self._work())
            except BaseException as error:  # Ctrl-C too, since Prefect may replace it with an error of its own.
                self._outcome.set_exception(error)
        return self._outcome.result()


@contextmanager
def despite_an_outage() -> Iterator[None]:
    """Turn a failure to reach Prefect's server into a warning."""
    try:
        yield
    except httpx.HTTPError as error:
        warn(f"Prefect does not answer, so its record of the sweep is incomplete: {first_line(error)}")


@contextmanager
def _linked_to_flow_run(on_cancel: Callable[[], None]) -> Iterator[Callable[[], bool]]:
    """Copy our output to the flow run's log, and yield a function that says whether Prefect has cancelled the run.

    Prefect itself stops only the runs of a deployment, so a thread polls for a cancellation and calls `on_cancel`.
    """
    run = FlowRunContext.get()
    assert run and run.flow_run
    run_id = run.flow_run.id
    context = copy_context()
    ending = threading.Event()
    client: Any = run.client
    logger = logging.getLogger("prefect.extra.spotsweep")  # A run's own logger would print each line again.

    def is_cancelled() -> bool:
        with suppress(Exception):
            return client.read_flow_run(run_id).state_type in (StateType.CANCELLING, StateType.CANCELLED)
        return False

    def watch() -> None:
        while not ending.wait(CANCEL_POLL_SECONDS):
            with suppress(Exception):
                if is_cancelled():
                    on_cancel()
                    return  # A second request would cancel a run that has since resumed the sweep.

    threading.Thread(target=watch, daemon=True).start()
    try:
        with copying_output_to(lambda text: context.copy().run(logger.info, text)):
            yield is_cancelled
    finally:
        ending.set()
