"""What a sweep takes from the earlier ones that its file names: from their folders at first, and then from its own."""

from contextlib import AbstractContextManager, suppress
from functools import cached_property
from pathlib import Path

from spotsweep.errors import BadInput
from spotsweep.preflight.warm_start import WINNER_WEIGHTS, add_trials, add_winner
from spotsweep.spec.config import WARM_START, WEIGHTS, Config
from spotsweep.spec.references import INITIAL_WEIGHTS
from spotsweep.state import keys
from spotsweep.state.sweep import Sweep
from spotsweep.state.warm_start import WarmStart
from spotsweep.store import read
from spotsweep_flows.access.accounts import Account
from spotsweep_flows.access.earlier import open_earlier


class EarlierSweeps:
    """Reads the sweeps that `search.warm_start` and `model.weights` name, when they are first needed."""

    def __init__(self, config: Config, account: Account) -> None:
        self.addresses = config.earlier_sweeps
        self._metric = config.search.metric
        self._account = account
        self._copy: Sweep | None = None

    def use_copy_in(self, stored: Sweep) -> None:
        """Read the copy that a stored sweep has, if it began from the same sweeps. They may be moved or gone since."""
        if not self.addresses:
            return
        began_with = stored.spec.config.earlier_sweeps
        for key in self.addresses:
            if key not in began_with or not self._is_same(key, began_with[key], stored.warm_start.sweeps[key]):
                return
        self.addresses = {key: began_with[key] for key in self.addresses}
        self._copy = stored

    def refuse_itself(self, stored: Sweep) -> None:
        """Raise if the sweep that is about to be resumed is one of the earlier ones."""
        for key in self.addresses:
            if not self._copy and self._id(key) == stored.metadata.id:
                raise BadInput(
                    f"{key}: {self.addresses[key]} is also the folder that this run would write to. "
                    "Give the new sweep another name, or another --out."
                )

    @cached_property
    def warm_start(self) -> WarmStart:
        if self._copy:  # The file may name fewer sweeps than the stored one did, as a best.yaml does.
            stored = self._copy.warm_start
            trials = stored.trials if WARM_START in self.addresses else []
            winner = stored.winner if WEIGHTS in self.addresses else None
            return stored.model_copy(update={"trials": trials, "winner": winner})
        start = WarmStart()
        for key in self.addresses:
            with self._open(key) as earlier:
                start.sweeps[key] = earlier.metadata.id
                if key == WARM_START:
                    add_trials(start, earlier, self._metric)
                else:
                    add_winner(start, earlier)
        return start

    @cached_property
    def code(self) -> dict[str, bytes]:
        """The user's files that build the winner of `model.weights`, by their names under `files/`."""
        winner = self.warm_start.winner
        return {name: self._read(name, keys.file(name)) for name in winner.code} if winner else {}

    def weights(self) -> dict[str, bytes]:
        """Return the weights of that winner, by their name under `files/`."""
        return {INITIAL_WEIGHTS: self._read(INITIAL_WEIGHTS, WINNER_WEIGHTS)}

    def _read(self, name: str, earlier_key: str) -> bytes:
        if self._copy:
            return read(self._copy.store, keys.file(name))
        with self._open(WEIGHTS) as earlier:
            return read(earlier.store, earlier_key)

    def _open(self, key: str) -> AbstractContextManager[Sweep]:
        if Path(self.addresses[key]).is_file():
            raise BadInput(f"{key}: {self.addresses[key]} is a file. Give the folder of an earlier sweep.")
        return open_earlier(key, self.addresses[key], self._account)

    def _is_same(self, key: str, address: str, sweep_id: str) -> bool:
        return self.addresses[key] == address or self._id(key) in (None, sweep_id)

    def _id(self, key: str) -> str | None:
        with suppress(BadInput), self._open(key) as earlier:
            return earlier.metadata.id
        return None
