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
from spotsweep_flows.ui.console import overheard_by, warn

CANCEL_POLL_SECONDS = 2
ENDINGS = {"cancelled": Cancelled, "failed": Failed}
T = TypeVar("T")


def as_flow(name: str, work: Callable[[], SweepResult], on_cancel: Callable[[], None]) -> SweepResult:
    """It has no parameters, because Prefect would store them, and ours hold connections and secrets."""
    once = Once(work)

    @flow(name="spotsweep", flow_run_name=name, persist_result=False)
    def recorded() -> State:
        with _attending(on_cancel) as is_cancelled:
            status = once().status
            # Prefect lets a run that is being cancelled end in no other state, however late the request came.
            return ENDINGS.get("cancelled" if is_cancelled() else status, Completed)()

    with despite_an_outage():
        recorded(return_state=True)
    return once()


def as_task(name: str, work: Callable[[], T]) -> T:
    once = Once(work)

    @task(name=name, cache_policy=NO_CACHE, persist_result=False)
    def recorded() -> None:
        once()

    with despite_an_outage():
        recorded()
    return once()


class Once(Generic[T]):
    """The first call does the work, be it Prefect's or ours. A later one returns or raises the same."""

    def __init__(self, work: Callable[[], T]) -> None:
        self._work, self._outcome = work, Future[T]()

    def __call__(self) -> T:
        if not self._outcome.done():
            try:
                self._outcome.set_result(self._work())
            except BaseException as error:  # Ctrl-C too: Prefect's own error may take its place.
                self._outcome.set_exception(error)
        return self._outcome.result()


@contextmanager
def despite_an_outage() -> Iterator[None]:
    try:
        yield
    except httpx.HTTPError as error:
        warn(f"Prefect does not answer, so its record of the sweep is incomplete: {first_line(error)}")


@contextmanager
def _attending(on_cancel: Callable[[], None]) -> Iterator[Callable[[], bool]]:
    """Copy what is said to the run's log, and watch for a cancel: Prefect itself acts only on a deployment's."""
    run = FlowRunContext.get()
    assert run and run.flow_run
    name, context, ending = run.flow_run.id, copy_context(), threading.Event()
    client: Any = run.client
    logger = logging.getLogger("prefect.extra.spotsweep")  # A run's own logger would print each line again.

    def is_cancelled() -> bool:
        with suppress(Exception):
            return client.read_flow_run(name).state_type in (StateType.CANCELLING, StateType.CANCELLED)
        return False

    def watch() -> None:
        while not ending.wait(CANCEL_POLL_SECONDS):
            with suppress(Exception):
                if is_cancelled():
                    on_cancel()
                    return  # A second request would cancel a run that has since resumed the sweep.

    threading.Thread(target=watch, daemon=True).start()
    try:
        with overheard_by(lambda text: context.copy().run(logger.info, text)):
            yield is_cancelled
    finally:
        ending.set()
