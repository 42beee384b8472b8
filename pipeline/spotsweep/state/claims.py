"""Who works on what. A claim is for one attempt, and passes on only when its owner is known to have ended.

An owner is called `<machine>.<process>`. Whoever sees a process crash or a machine end says so under `ended/`.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from pathlib import PurePosixPath

from spotsweep.state import keys
from spotsweep.store import Store, read, read_many

MAX_CRASHES = 3


@dataclass(frozen=True)
class ClaimStatus:
    """A task's claims tell who holds it now, how often it has been attempted, and who crashed on it."""

    holder: str | None  # None when the task is free.
    attempts: int
    crashed: list[str]  # The owners that crashed on it. Spot interruptions and stops are not the task's fault.


def machine_of(owner: str) -> str:
    return owner.partition(".")[0]


class Claims:
    """Workers claim tasks through this class, so that each task has at most one owner at a time."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._owners: dict[str, str] = {}  # A cache of the claims that have been read, by their keys.

    def survey(self, tasks: Iterable[str] | None = None) -> dict[str, ClaimStatus]:
        """Return the status of these tasks, or of all that have ever been claimed."""
        claims: dict[str, list[str]] = defaultdict(list)
        for key in self._store.list(keys.CLAIMS):
            claims[keys.claimed_task(key)].append(key)
        wanted = {task: claims[task] for task in (claims if tasks is None else tasks)}
        unread = [key for key in chain.from_iterable(wanted.values()) if key not in self._owners]
        for key, owner in zip(unread, read_many(self._store, unread), strict=True):
            self._owners[key] = owner.decode()
        ended = {PurePosixPath(key).name for key in self._store.list(keys.ENDED)}
        return {task: _status([self._owners[key] for key in attempts], ended) for task, attempts in wanted.items()}

    def unclaimed(self, tasks: Iterable[str]) -> list[str]:
        """Return those of the tasks that nobody holds."""
        return [task for task, status in self.survey(tasks).items() if not status.holder]

    def end_all_holders(self) -> None:
        """Declare that every machine with a claim has ended. Only the holder of the folder's lock can know that."""
        machines = {machine_of(status.holder) for status in self.survey().values() if status.holder}
        for machine in machines:
            self.declare_machine_ended(machine)

    def take(self, task: str, status: ClaimStatus, owner: str) -> bool:
        """Claim a free task's next attempt. It returns False if another owner got there first."""
        return self._store.create(keys.claim(task, status.attempts), owner.encode())

    def delete_claims(self, task: str) -> None:
        """Start a task's count of crashes afresh. Call it only while no worker runs."""
        for key in self._store.list(keys.CLAIMS):
            if keys.claimed_task(key) == task:
                self._store.delete(key)

    def declare_machine_ended(self, machine: str) -> None:
        """Free the claims of all of a machine's processes, without counting a crash against their tasks."""
        self._store.create(keys.ended(machine), b"ended")

    def declare_crashed(self, owner: str, how: str) -> None:
        """Free a process's claims, and count a crash against each of its tasks."""
        self._store.create(keys.ended(owner), how.encode())

    def declare_stopped(self, owner: str) -> None:
        """Free a process's claims without counting a crash against their tasks."""
        self._store.create(keys.ended(f"{owner}.stopped"), b"stopped")

    def how_ended(self, owner: str) -> str:
        return read(self._store, keys.ended(owner)).decode()


def _status(owners: list[str], ended: set[str]) -> ClaimStatus:
    """Work out a task's status from the owners of its attempts, in order."""
    holder = None
    if owners:
        latest = owners[-1]
        if ended.isdisjoint((latest, f"{latest}.stopped", machine_of(latest))):
            holder = latest
    crashed = [owner for owner in owners if owner in ended]  # Only a crash is stored under the bare name.
    return ClaimStatus(holder, len(owners), crashed)
