"""What the flow needs from a place to run."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from spotsweep.sweep import Sweep

Tasks = dict[str, Callable[[], None]]  # By the names that Prefect shows.


class Machines(Protocol):
    def dry_run(self, folder: Path) -> int:
        """Try the sweep's models on this computer, in another process, and give its exit code."""

    def start(self, sweep: Sweep) -> None:
        """Whatever need not wait for Prefect to boot."""

    def preparations(self) -> Tasks:
        """To run one after the other."""

    def supervisors(self) -> Tasks:
        """To run together, one for each machine. Asked again once they end, until there are none."""

    def stop(self) -> None:
        """Make the supervisors end within a few seconds, with their work saved."""

    def is_out_of_budget(self) -> bool:
        """Whether a limit on time or money has been reached."""

    def spending(self) -> dict[str, Any] | None:
        """The `cloud` of result.json."""
