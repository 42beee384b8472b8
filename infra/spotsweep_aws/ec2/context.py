"""What launching and supervising instances needs to know about a sweep and its account."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from spotsweep_aws.account import Aws
from spotsweep_aws.ec2.ledger import LaunchRequest, Ledger
from spotsweep_aws.stack import Stack


class Work(Protocol):
    """The sweep's tasks, as an instance supervisor sees them."""

    def has_unclaimed_tasks(self) -> bool:
        """Whether there is a task that no machine holds."""

    def most_tasks_at_once(self) -> int:
        """Return how many of the tasks that are left can run side by side."""

    def progress(self) -> str:
        """A token that changes whenever the sweep gets further."""

    def is_cancelled(self) -> bool: ...

    def machine_ended(self, machine: str) -> None:
        """Free the tasks that the machine had claimed."""


@dataclass(frozen=True)
class Silence:
    """For how long an instance's heartbeat had stayed the same when it was last read."""

    heartbeat: str
    seconds: float
    at: float


@dataclass(frozen=True)
class LaunchContext:
    """The account, stack and sweep that all of a sweep's instance supervisors share."""

    aws: Aws
    stack: Stack
    folder: str  # The sweep folder's S3 address.
    ledger: Ledger
    work: Work
    say: Callable[[str], None]
    user_data: Callable[[LaunchRequest, int], str]  # Writes the boot script for a request and its launch's number.
    silences: dict[int, Silence] = field(default_factory=dict)  # By launch.
