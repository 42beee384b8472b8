"""The interface that every backend implements.

A Backend is chosen once, from `--on`. For each run it opens a Connection, which starts a Fleet of workers.

On each of its machines, a fleet must get the prepared arrays and the sweep's `files/` onto a disk, and run a
`spotsweep.worker.pool.Pool` with a `WorkerConfig`. When a machine has ended, the fleet must say so with
`Claims.declare_machine_ended`, or its tasks stay claimed. `ray.py` and `ray_task.py` are the shortest example.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, runtime_checkable

from spotsweep.hardware import has_gpu
from spotsweep.preflight.dry_run import Launcher, in_a_new_interpreter
from spotsweep.spec.config import Config
from spotsweep.state.result import Spending
from spotsweep.state.sweep import Sweep
from spotsweep.store import FolderStore, Store
from spotsweep_flows.access.accounts import Account

if TYPE_CHECKING:
    from spotsweep_flows.inputs import Inputs

Steps = dict[str, Callable[[], None]]  # Keyed by the task names that Prefect shows.


class Fleet(Protocol):
    """A fleet runs the workers of one sweep, during one run."""

    def preparations(self) -> Steps:
        """Return the steps that must be done, in this order, before any worker can start."""

    def supervisors(self) -> Steps:
        """Return a step for each machine. The controller runs them together, and asks again until it gets none."""

    def stop(self) -> None:
        """Make the supervisors end within a few seconds, with their work saved."""

    def is_out_of_budget(self) -> bool:
        """Whether a limit on time or money has been reached."""


@runtime_checkable
class DetachableFleet(Fleet, Protocol):
    """Such a fleet has a second controller, under which its sweep can go on once the command has ended."""

    def first_supervisors(self) -> Steps:
        """Return a step for each machine, as `supervisors` does, but ones that end once the sweep is under way."""

    def hand_over(self) -> bool:
        """Leave the sweep to the second controller. Return False if this one must go on instead."""


@dataclass(frozen=True, kw_only=True)
class Connection:
    """A connection holds what a run needs from its backend before the sweep has begun."""

    store: Store  # The sweep folder.
    start_fleet: Callable[[Sweep], Fleet]  # It is called before Prefect is up, and may start workers.
    launch_dry_run: Launcher = in_a_new_interpreter
    region: str | None = None
    cannot_detach: str | None = None  # Why this sweep could not go on without the command, though others can.


class Backend(ABC):
    """A backend provides a sweep's storage and workers. The defaults suit one that rents nothing and uses a disk."""

    name: str  # As `--on` takes it.
    # Backends of the same family can resume each other's sweeps on a disk. With None, sweeps must be in S3.
    resume_family: str | None = "local"
    takes_s3_folders = True
    can_detach = False  # If so, its fleets are a DetachableFleet.
    refuses_broken_models = (
        True  # If so, a sweep whose models cannot even be built is refused before any worker starts.
    )

    def __init__(self, account: Account) -> None:
        self.account = account

    @property
    def poll_seconds(self) -> float:
        """The time between two reads of a running sweep's trials."""
        return 1

    @abstractmethod
    def connect(
        self, inputs: "Inputs", folder: FolderStore, address: str | None, lock: int
    ) -> AbstractContextManager[Connection]:
        """Get ready for a run.

        `address` is the sweep's s3:// address, if it has one. `lock` is the file descriptor that locks `folder`.
        """

    def has_gpu(self) -> bool:
        """Whether the workers will have a GPU."""
        return has_gpu()

    def check(self, inputs: "Inputs") -> list[str]:
        """Return the lines that the user should read before a run. Raise if the sweep could not run."""
        return []

    def is_supervised(self, store: Store) -> bool:
        """Whether something other than a command keeps the sweep in this folder going."""
        return False

    def outlook(self, sweep: Sweep, *, is_controlled_here: bool) -> list[str]:
        """Return lines for `status` about an unfinished sweep: who supervises it, and what it will yet take."""
        return []

    def max_cost_usd(self, config: Config) -> float | None:
        """Return the most that one run can cost, if it costs anything."""
        return None

    def spending(self, store: Store) -> Spending | None:
        """Return what the sweep in this folder has cost so far."""
        return None

    def release(self, sweep: Sweep, region: str | None) -> None:
        """End whatever a cancelled sweep still has running, even if its controller is gone."""
        return

    def remote_sweeps(self, stack: str, region: str | None) -> Iterator[Store] | None:
        """Return the folders of the sweeps that the backend stores, or None if they are the user's own folders."""
        return None

    @contextmanager
    def shared_root(self, config: Config) -> Iterator[Callable[[str], Store] | None]:
        """Yield a function that opens a path in storage that all controllers share, or None if there is none.

        A schedule keeps its sweeps and their splits there.
        """
        yield None
