"""The sweep folder, which is the only truth about a sweep."""

import hashlib
import json
import threading
import time
import uuid
from functools import cached_property
from pathlib import PurePath
from typing import TYPE_CHECKING, Any, Self

from pydantic import ValidationError

from spotsweep import __version__
from spotsweep.data.dataset import Manifest
from spotsweep.errors import BadInput
from spotsweep.objective import Objective
from spotsweep.records import Final, FinalOutcome, Header, Trial
from spotsweep.spec.spec import Spec
from spotsweep.store import Store, put_many, read, read_many
from spotsweep.wording import counted

if TYPE_CHECKING:
    from spotsweep.data.prepare import Prepared

RIVAL_SEEDS = 3
RUNNERS_UP = 5  # The trials that the report compares with the winner.


def _read_header(store: Store) -> Header:
    if (stored := store.get("sweep.json")) is None:
        raise BadInput(f"{store.url} holds no sweep. Give the folder that `spotsweep run` wrote.")
    try:
        return Header.model_validate_json(stored)
    except ValidationError as invalid:
        found = next((error["input"] for error in invalid.errors() if error["loc"] == ("format",)), None)
    if isinstance(found, int):
        raise BadInput(f"{store.url} has format {found}, from a later spotsweep. Upgrade to open it.")
    raise BadInput(f"{store.url}/sweep.json is damaged, or spotsweep did not write it.")


class Sweep:
    def __init__(self, store: Store) -> None:
        self.store, self.header = store, _read_header(store)
        self.spec = Spec(self.header.spec)
        self._lock = threading.Lock()
        summary = json.loads(store.get("summary.json") or "{}")
        self._known = {key: (version, Trial.model_validate(trial)) for key, (version, trial) in summary.items()}

    @classmethod
    def begin(cls, store: Store, spec: Spec, data: "Prepared", code: dict[str, bytes]) -> Self:
        """Start a sweep, or reopen the same one. `code` holds the user's files."""
        header = Header(
            id=uuid.uuid4().hex,
            created=time.time(),
            version=__version__,
            spec=spec.tree,
            files={name: hashlib.sha256(contents).hexdigest() for name, contents in code.items()},
            data=data.summary,
            objective=Objective.of(spec.config, data.summary),
        )
        if store.get("sweep.json"):
            earlier = cls(store)
            earlier._refuse_changes(spec, header, data.manifest)
            header = earlier.header.model_copy(update={"spec": spec.tree})
        else:
            store.put("manifest.json", data.manifest.model_dump_json().encode())
            put_many(store, {f"files/{name}": contents for name, contents in code.items()})
        store.put("sweep.json", header.model_dump_json(indent=1).encode())
        return cls(store)

    def _differences(self, spec: Spec, header: Header, manifest: Manifest) -> list[str]:
        was, now = self.spec.identity, spec.identity
        lines = [f"{key}: was {was.get(key)}, now {now.get(key)}" for key in was | now if was.get(key) != now.get(key)]
        changed = dict(self.header.files.items() ^ header.files.items())
        lines += [f"{name.partition('/')[2]} has changed" for name in changed]
        if header.data.hash != self.header.data.hash:
            lines.append(f"the data has changed: {self.manifest.describe_change(manifest)}")
        return lines

    def _refuse_changes(self, spec: Spec, header: Header, manifest: Manifest) -> None:
        if lines := self._differences(spec, header, manifest):
            listed = "".join(f"\n  {line}" for line in lines)
            raise BadInput(f"{self.store.url} holds another sweep. Undo the change, or choose another --out.{listed}")
        if (begun := max(self.trials(), default=-1) + 1) > len(spec.plan):
            raise BadInput(f"search.trials: {begun} trials have begun in {self.store.url}. Ask for at least as many.")

    @cached_property
    def manifest(self) -> Manifest:
        return Manifest.model_validate_json(read(self.store, "manifest.json"))

    def trials(self) -> dict[int, Trial]:
        """The trials that have begun. Reads only the records that have changed."""
        with self._lock:
            versions = self.store.list("trials")
            stale = [key for key, version in versions.items() if self._known.get(key, ("",))[0] != version]
            for key, data in zip(stale, read_many(self.store, stale), strict=True):
                self._known[key] = versions[key], Trial.model_validate_json(data)
            return {self._known[key][1].number: self._known[key][1] for key in versions}

    def save(self, trial: Trial) -> None:
        self.store.put(f"trials/{trial.number:05}.json", trial.model_dump_json().encode())

    def save_summary(self) -> None:
        """Lets the next reader start from one read instead of one for each trial."""
        with self._lock:
            summary = {key: (version, trial.model_dump(mode="json")) for key, (version, trial) in self._known.items()}
        self.store.put("summary.json", json.dumps(summary).encode())

    def ranked(self, trials: dict[int, Trial], *states: str) -> list[Trial]:
        """The scored trials in these states, best first."""
        scored = [trial for trial in trials.values() if trial.state in states and trial.score is not None]
        return sorted(scored, key=lambda t: (-self.header.objective.sign * (t.score or 0), t.val_loss, t.number))

    def prune_logits(self, trials: dict[int, Trial]) -> None:
        """Keep the validation logits of only those trials that can still be the winner or a runner-up."""
        leaders = self.ranked(trials, "complete")[: 1 + RUNNERS_UP]
        for key in self.store.list("logits"):
            trial = trials.get(int(PurePath(key).stem))
            if trial and trial.state != "running" and trial not in leaders:
                self.store.delete(key)

    def unfinished(self, trials: dict[int, Trial]) -> list[int]:
        return [n for n in range(len(self.spec.plan)) if n not in trials or trials[n].state == "running"]

    def progress(self, trials: dict[int, Trial]) -> str:
        total = len(self.spec.plan)
        return f"{total - len(self.unfinished(trials))} of {counted(total, 'trial')} done"

    def finals(self, trials: dict[int, Trial]) -> list[Final]:
        """What to test, if the search ended now."""
        if not (ranked := self.ranked(trials, "complete")):
            return []
        config = self.spec.config
        finals = [Final(kind="winner", index=0, trial=ranked[0])]
        finals += [Final(kind="member", index=index, trial=ranked[0]) for index in range(config.evaluate.bagging or 0)]
        if config.search.compare:
            seeds = range(max(RIVAL_SEEDS, config.search.repeats))
            for _, best in sorted({trial.group: trial for trial in reversed(ranked)}.items()):
                finals += [Final(kind="rival", index=index, trial=best) for index in seeds]
        return finals

    def outcome(self, final: Final) -> FinalOutcome | None:
        data = self.store.get(f"finals/{final.name}/outcome.json")
        return FinalOutcome.model_validate_json(data) if data else None

    def pending(self, *, wrapping_up: bool = False) -> dict[str, int | Final]:
        """The work that is left, by name: trials by their number, and once those are over, the finals."""
        trials = self.trials()
        if not wrapping_up and (numbers := self.unfinished(trials)):
            return {f"trial-{number}": number for number in numbers}
        ended = self.store.list("finals")
        return {final.name: final for final in self.finals(trials) if f"finals/{final.name}/outcome.json" not in ended}

    def cancel(self) -> None:
        self.store.put("cancel", b"Every controller and worker stops while this file exists.")

    def is_cancelled(self) -> bool:
        return self.store.get("cancel") is not None

    def result(self) -> dict[str, Any] | None:
        return json.loads(self.store.get("result.json") or "null")
