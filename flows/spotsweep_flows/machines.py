"""What the flow needs from a place to run, and the simplest such place."""

from collections.abc import Callable
from typing import Any, Protocol

from spotsweep.search.local import LocalMachine
from spotsweep.sweep import Sweep
from spotsweep_flows.inputs import Inputs

Tasks = dict[str, Callable[[], None]]  # By the names that Prefect shows.


class Machines(Protocol):
    def start(self, sweep: Sweep) -> None:
        """Whatever need not wait for Prefect to boot."""

    def preparations(self) -> Tasks:
        """To run one after the other."""

    def supervisors(self) -> Tasks:
        """To run together, one for each machine. Asked again once they end, until there are none."""

    def stop(self) -> None:
        """Make the supervisors end within a few seconds, with their work saved."""

    def spending(self) -> dict[str, Any] | None:
        """The `cloud` of result.json."""


class ThisComputer:
    def __init__(self, inputs: Inputs, lock: int) -> None:
        self._inputs, self._machine, self._is_started = inputs, LocalMachine(lock), False

    def start(self, sweep: Sweep) -> None:
        if sweep.pending():
            self._machine.start(sweep, self._inputs.data.dataset.folder, self._inputs.storage_url)
            self._is_started = True
        else:
            self.stop()

    def preparations(self) -> Tasks:
        return {}

    def supervisors(self) -> Tasks:
        is_started, self._is_started = self._is_started, False
        return {"this computer": self._machine.wait} if is_started else {}

    def stop(self) -> None:
        self._machine.stop()

    def spending(self) -> None:
        return None
