"""Where one sweep's machines run."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from spotsweep_aws.account import Aws
from spotsweep_aws.ec2.ledger import Ledger
from spotsweep_aws.stack import Stack


class Work(Protocol):
    def is_waiting(self) -> bool:
        """Whether there is a task that no machine holds."""

    def progress(self) -> str:
        """A token that changes whenever the sweep gets further."""

    def is_cancelled(self) -> bool: ...

    def machine_ended(self, machine: str) -> None: ...


@dataclass(frozen=True)
class LaunchContext:
    aws: Aws
    stack: Stack
    folder: str
    ledger: Ledger
    work: Work
    say: Callable[[str], None]
