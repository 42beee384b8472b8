"""The interface of a place where sweeps run.

A Backend is chosen once, from `--on`. For each run it opens a Connection, which starts a Fleet of workers.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from spotsweep.preflight.dry_run import Launcher, in_a_new_interpreter
from spotsweep.spec.config import Config
from spotsweep.state.result import Spending
from spotsweep.state.sweep import Sweep
from spotsweep.store import FolderStore, Store
from spotsweep_flows.access.accounts import Account

if TYPE_CHECKING:
    from spotsweep_flows.inputs import Inputs

Tasks = dict[str, Callable[[], None]]  # By the names that Prefect shows.


class Fleet(Protocol):
    """The machines that work on one sweep, during one run."""

    def preparations(self) -> Tasks:
        """What must be done, in this order, before any machine can work."""

    def supervisors(self) -> Tasks:
        """A task for each machine, to be run together. They are asked for again once they end, until there are none."""

    def stop(self) -> None:
        """Make the supervisors end within a few seconds, with their work saved."""

    def is_out_of_budget(self) -> bool:
        """Whether a limit on time or money has been reached."""


@dataclass(frozen=True, kw_only=True)
class Connection:
    """What a run needs from its backend before the sweep has begun."""

    store: Store  # The sweep folder.
    start_fleet: Callable[[Sweep], Fleet]  # It does whatever need not wait for Prefect to boot.
    launch_dry_run: Launcher = in_a_new_interpreter
    region: str | None = None


class Backend(ABC):
    """The methods that have a body suit a backend that rents nothing, and keeps its sweeps on a disk."""

    name: str  # As `--on` takes it.
    disk_name: str | None = "local"  # Backends that share this can take turns at a sweep on a disk. None needs S3.
    takes_s3_folders = True
    is_remote = True  # If so, a sweep whose models cannot even be built is refused before any machine starts.

    def __init__(self, account: Account) -> None:
        self.account = account

    @property
    def poll_seconds(self) -> float:
        """The time between two looks at a running sweep's trials."""
        return 1

    @abstractmethod
    def connect(
        self, inputs: "Inputs", folder: FolderStore, address: str | None, lock: int
    ) -> AbstractContextManager[Connection]:
        """Get ready for a run. `address` is the sweep's place in S3, if it has one, and `lock` that of its `folder`."""

    def check(self, config: Config) -> list[str]:
        """What the user should know before a run. Raises if the sweep could not run."""
        return []

    def max_cost_usd(self, config: Config) -> float | None:
        """The most that one run can cost, if it costs anything."""
        return None

    def spending(self, store: Store) -> Spending | None:
        """What the sweep in this folder has cost so far."""
        return None

    def release(self, sweep: Sweep, region: str | None) -> None:
        """End whatever a cancelled sweep still has running, even if its controller is gone."""
        return

    def remote_sweeps(self, stack: str, region: str | None) -> Iterator[Store] | None:
        """The folders of the sweeps that the backend keeps, or None if they are the user's own folders."""
        return None

    @contextmanager
    def shared_root(self, config: Config) -> Iterator[Callable[[str], Store] | None]:
        """Gives a function that opens a path where every controller can reach it, or None if a disk must do."""
        yield None
