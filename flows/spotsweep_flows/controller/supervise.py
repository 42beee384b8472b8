"""The controller's loop: prepare the fleet, then supervise its workers until they have nothing more to do."""

from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import suppress
from contextvars import copy_context
from functools import partial

from spotsweep.errors import SweepError
from spotsweep.state.sweep import Sweep
from spotsweep_flows.backends.base import DetachableFleet, Fleet, Steps
from spotsweep_flows.controller.interrupt import Cancelled, interruptible

RunTask = Callable[[str, Callable[[], None]], None]  # Runs a task, given its name and its work.


def control(sweep: Sweep, fleet: Fleet, run_task: RunTask, check: Callable[[], None]) -> None:
    """Return once the sweep is finished, cancelled or out of budget. `check` raises if the run must end at once."""
    _prepare(sweep, fleet, run_task)
    while supervisors := fleet.supervisors():
        _supervise(supervisors, fleet, run_task, check)
    check()
    if sweep.pending() and not sweep.is_cancelled() and not fleet.is_out_of_budget():
        raise SweepError(
            f"The workers ended early, with {sweep.progress(sweep.trials())} and no limit reached. "
            f"`spotsweep logs {sweep.store.url}` shows why. Run the same command again to resume."
        )


def detach(sweep: Sweep, fleet: DetachableFleet, run_task: RunTask, check: Callable[[], None]) -> bool:
    """Get the sweep under way, and leave it to the fleet's second controller. If this returns False, call `control`."""
    _prepare(sweep, fleet, run_task)
    if supervisors := fleet.first_supervisors():
        _supervise(supervisors, fleet, run_task, check)
    return fleet.hand_over()


def _prepare(sweep: Sweep, fleet: Fleet, run_task: RunTask) -> None:
    for name, preparation in fleet.preparations().items():
        run_task(name, partial(_unless_cancelled, sweep, preparation))


def _unless_cancelled(sweep: Sweep, preparation: Callable[[], None]) -> None:
    if not sweep.is_cancelled():
        with suppress(Cancelled), interruptible(sweep.is_cancelled):
            preparation()


def _supervise(supervisors: Steps, fleet: Fleet, run_task: RunTask, check: Callable[[], None]) -> None:
    """Run the supervisors together. If an error, Ctrl-C or a crash in Prefect ends the wait, stop the fleet."""
    with ThreadPoolExecutor(len(supervisors)) as threads:
        try:
            running = {threads.submit(copy_context().run, run_task, name, work) for name, work in supervisors.items()}
            while running:  # Prefect's exceptions cannot break into a wait that has no timeout.
                done, running = wait(running, timeout=1, return_when=FIRST_EXCEPTION)
                check()
                for future in done:
                    future.result()
        except BaseException:
            fleet.stop()
            raise
