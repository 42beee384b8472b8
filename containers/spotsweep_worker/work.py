"""A sweep, as the instance supervisors see it."""

from collections.abc import Callable
from functools import partial

from spotsweep.hashing import digest
from spotsweep.state import keys
from spotsweep.state.claims import Claims
from spotsweep.state.sweep import Sweep
from spotsweep_aws.account import Aws
from spotsweep_aws.ec2.context import LaunchContext
from spotsweep_aws.ec2.ledger import Ledger
from spotsweep_aws.stack import Stack
from spotsweep_worker.boot import user_data


class SweepWork:
    """Tells the instance supervisors what they need to know about a sweep's work."""

    def __init__(self, sweep: Sweep) -> None:
        self._sweep = sweep
        self._claims = Claims(sweep.store)

    def has_unclaimed_tasks(self) -> bool:
        return bool(self._claims.unclaimed(self._sweep.pending()))

    def most_tasks_at_once(self) -> int:
        return self._sweep.most_tasks_at_once()

    def progress(self) -> str:
        """Return a digest that changes whenever a worker saves progress."""
        store = self._sweep.store
        trials = sorted((trial.number, trial.state, trial.epochs) for trial in self._sweep.trials().values())
        trained = [(number, state, epochs) for number, state, epochs in trials if epochs or state != "running"]
        return digest(trained, list(store.list(keys.CHECKPOINTS)), list(store.list(keys.FINALS)))

    def is_cancelled(self) -> bool:
        return self._sweep.is_cancelled()

    def machine_ended(self, machine: str) -> None:
        self._claims.declare_machine_ended(machine)


def launch_context(sweep: Sweep, aws: Aws, stack: Stack, say: Callable[[str], None]) -> LaunchContext:
    folder = sweep.store.url
    boot_script = partial(user_data, folder, aws.region)
    return LaunchContext(aws, stack, folder, Ledger(sweep.store), SweepWork(sweep), say, boot_script)
