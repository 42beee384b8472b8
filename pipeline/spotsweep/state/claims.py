"""Who works on what. A claim is for one attempt, and passes on only when its owner is known to have ended.

An owner is called `<machine>.<process>`. Whoever sees a process crash or a machine end says so under `ended/`.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import PurePosixPath

from spotsweep.state import keys
from spotsweep.store import Store, read, read_many

MAX_CRASHES = 3


@dataclass(frozen=True)
class ClaimStatus:
    holder: str | None  # None when the task is free.
    attempts: int
    crashed: list[str]  # The owners that crashed on it. Reclaims and stops are not the task's fault.


def machine_of(owner: str) -> str:
    return owner.partition(".")[0]


class Claims:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._owners: dict[str, str] = {}

    def survey(self, tasks: Iterable[str] | None = None) -> dict[str, ClaimStatus]:
        """Of these tasks, or of all that have ever been claimed."""
        claims: dict[str, list[str]] = defaultdict(list)
        for key in self._store.list(keys.CLAIMS):
            claims[keys.claimed_task(key)].append(key)
        wanted = {task: claims[task] for task in (claims if tasks is None else tasks)}
        unread = [key for attempts in wanted.values() for key in attempts if key not in self._owners]
        self._owners |= zip(unread, map(bytes.decode, read_many(self._store, unread)), strict=True)
        ended = {PurePosixPath(key).name for key in self._store.list(keys.ENDED)}

        def status(owners: list[str]) -> ClaimStatus:
            is_held = owners and ended.isdisjoint((owners[-1], f"{owners[-1]}.stopped", machine_of(owners[-1])))
            return ClaimStatus(owners[-1] if is_held else None, len(owners), [o for o in owners if o in ended])

        return {task: status([self._owners[key] for key in attempts]) for task, attempts in wanted.items()}

    def free(self, tasks: Iterable[str]) -> list[str]:
        return [task for task, status in self.survey(tasks).items() if not status.holder]

    def end_all_holders(self) -> None:
        """For whoever has the folder's lock, and so knows that no earlier machine is left."""
        for machine in {machine_of(status.holder) for status in self.survey().values() if status.holder}:
            self.declare_ended(machine, "ended")

    def take(self, task: str, status: ClaimStatus, owner: str) -> bool:
        return self._store.create(keys.claim(task, status.attempts), owner.encode())

    def forget(self, task: str) -> None:
        """Start a task's count of crashes afresh. Only while no worker runs."""
        for key in self._store.list(keys.CLAIMS):
            if keys.claimed_task(key) == task:
                self._store.delete(key)

    def declare_ended(self, machine_or_owner: str, how: str) -> None:
        self._store.create(keys.ended(machine_or_owner), how.encode())

    def declare_stopped(self, owner: str) -> None:
        """Free a process's claims without counting a crash against their tasks."""
        self.declare_ended(f"{owner}.stopped", "stopped")

    def how_ended(self, owner: str) -> str:
        return read(self._store, keys.ended(owner)).decode()
