"""Reading and writing the sweep folder, which is the only truth about a sweep."""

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
from spotsweep.data.dataset import DataSummary, Manifest
from spotsweep.data.earlier import EarlierSplits
from spotsweep.errors import BadInput
from spotsweep.formatting import counted
from spotsweep.git import GitState
from spotsweep.scoring.objective import Objective
from spotsweep.spec.recipe import Recipe
from spotsweep.spec.resolve import DEFAULTS_VERSION, ResolvedRecipe, resolve
from spotsweep.spec.spec import Spec
from spotsweep.state import keys
from spotsweep.state.cancel import is_cancelled, request_cancel
from spotsweep.state.published import read_result
from spotsweep.state.records import Final, FinalKind, FinalOutcome, SweepMetadata, Trial
from spotsweep.state.result import SweepResult
from spotsweep.state.warm_start import WarmStart
from spotsweep.store import Store, put_many, read, read_many

if TYPE_CHECKING:
    from spotsweep.data.prepare import PreparedData
    from spotsweep.tasks.base import Task

RETRAIN_SEEDS = 3
MAX_ARCHITECTURES = 8  # The best ones get their size and speed measured.
RUNNERS_UP = 5  # The report compares so many trials with the winner.


def holds_sweep(store: Store) -> bool:
    """Return whether a sweep has begun in this folder."""
    return store.get(keys.METADATA) is not None


def save_files(store: Store, files: dict[str, bytes]) -> None:
    """Put the user's code, or pretrained weights, where the workers will look for them."""
    put_many(store, {keys.file(name): contents for name, contents in files.items()})


def _read_metadata(store: Store) -> SweepMetadata:
    if (stored := store.get(keys.METADATA)) is None:
        raise BadInput(f"{store.url} holds no sweep. Give the folder that `spotsweep run` wrote.")
    try:
        return SweepMetadata.model_validate_json(stored)
    except ValidationError as invalid:
        found = next((error["input"] for error in invalid.errors() if error["loc"] == ("format",)), None)
    if isinstance(found, int):
        raise BadInput(f"{store.url} has format {found}, from a later spotsweep. Upgrade to open it.")
    raise BadInput(f"{store.url}/{keys.METADATA} is damaged, or spotsweep did not write it.")


def _task_of(data: DataSummary) -> "Task":
    from spotsweep.tasks.registry import task_of  # It needs NumPy, which `status` and the AWS function do without.

    return task_of(data)


def _next_probe_task(numbers: list[int], trials: dict[int, Trial]) -> dict[str, int | Final]:
    """Probes run one at a time, with the whole machine. All are screened first, and then the best go first."""
    losses = {}
    for number in numbers:
        screening = trials[number].screening if number in trials else None
        if screening is None:
            return {f"screening-{number}": number}
        losses[number] = screening.val_loss
    best = min(numbers, key=losses.__getitem__)
    return {f"trial-{best}": best}


class Sweep:
    """This class reads and writes a sweep that has begun. Any number of processes can have the same one open."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.metadata = _read_metadata(store)
        self.spec = Spec(self.metadata.spec)
        self._lock = threading.Lock()
        summary = json.loads(store.get(keys.TRIALS_SUMMARY) or "{}")
        self._cached_trials = {key: (version, self._parse_trial(record)) for key, (version, record) in summary.items()}

    @classmethod
    def begin(
        cls,
        store: Store,
        spec: Spec,
        data: "PreparedData",
        code: dict[str, bytes],
        defaults: int = DEFAULTS_VERSION,
        warm_start: WarmStart | None = None,
        git: GitState | None = None,
    ) -> Self:
        """Start a sweep, or reopen the same one. `code` holds the user's files."""
        metadata = SweepMetadata(
            id=uuid.uuid4().hex,
            created=time.time(),
            version=__version__,
            spec=spec.tree,
            files={name: hashlib.sha256(contents).hexdigest() for name, contents in code.items()},
            data=data.summary,
            objective=_task_of(data.summary).objective(spec, defaults),
            defaults=defaults,
            git=git,
        )
        if holds_sweep(store):
            earlier = cls(store)
            earlier._refuse_changes(spec, metadata, data.manifest)
            metadata = earlier.metadata.model_copy(update={"spec": spec.tree})
        else:
            store.put(keys.MANIFEST, data.manifest.model_dump_json().encode())
            save_files(store, code)
            if warm_start and warm_start.sweeps:
                store.put(keys.WARM_START, warm_start.model_dump_json().encode())
        store.put(keys.METADATA, metadata.model_dump_json(indent=1).encode())
        return cls(store)

    def _differences(self, spec: Spec, metadata: SweepMetadata, manifest: Manifest) -> list[str]:
        """Return a line for each way in which the settings, the code or the data differ from this sweep's."""
        was = self.spec.identity
        now = spec.identity
        lines = [f"{key}: was {was.get(key)}, now {now.get(key)}" for key in was | now if was.get(key) != now.get(key)]
        changed_files = dict(self.metadata.files.items() ^ metadata.files.items())
        lines += [f"{name.partition('/')[2]} has changed" for name in changed_files]
        if metadata.data.hash != self.metadata.data.hash:
            lines.append(f"the data has changed: {self.manifest.describe_change(manifest)}")
        return lines

    def _refuse_changes(self, spec: Spec, metadata: SweepMetadata, manifest: Manifest) -> None:
        if lines := self._differences(spec, metadata, manifest):
            listed = "".join(f"\n  {line}" for line in lines)
            raise BadInput(f"{self.store.url} holds another sweep. Undo the change, or choose another --out.{listed}")
        begun = max(self.trials(), default=-1) + 1
        if begun > len(spec.plan):
            raise BadInput(f"search.trials: {begun} trials have begun in {self.store.url}. Ask for at least as many.")

    @cached_property
    def task(self) -> "Task":
        return _task_of(self.metadata.data)

    @cached_property
    def manifest(self) -> Manifest:
        return Manifest.model_validate_json(read(self.store, keys.MANIFEST))

    @cached_property
    def warm_start(self) -> WarmStart:
        """What the sweep has taken from earlier ones, which is nothing if its file names none."""
        if not self.spec.config.earlier_sweeps:
            return WarmStart()
        return WarmStart.model_validate_json(read(self.store, keys.WARM_START))

    def is_earlier_winner(self, probe: Trial) -> bool:
        """Whether this probe is of the backbone that won the sweep of `search.warm_start`."""
        earlier = self.warm_start.trials
        return bool(earlier) and earlier[0].settings["model.name"] == probe.recipe.model.name

    @property
    def all_splits(self) -> EarlierSplits:
        """The sweep's splits, with those that it took from earlier sweeps."""
        return self.warm_start.splits.merged(EarlierSplits.of(self.manifest))

    def user_code(self) -> dict[str, bytes]:
        """Return the user's files, by their keys."""
        return {keys.file(name): read(self.store, keys.file(name)) for name in self.metadata.files}

    @property
    def served_objective(self) -> Objective:
        """The objective with the operating point that is now asked for, which may have changed since the search."""
        return self.task.objective(self.spec, self.metadata.defaults)

    def resolve(self, recipe: Recipe) -> ResolvedRecipe:
        """Return the recipe with the defaults that it gets on this sweep's data."""
        return resolve(recipe, self.metadata.data.sizes["train"], self.metadata.defaults, self.task.learning_rates)

    def _parse_trial(self, record: dict[str, Any]) -> Trial:
        """Parse a trial's record and resolve its recipe, which version 0.2 stored with its defaults left open."""
        recipe = resolve(
            Recipe.model_validate(record["recipe"]), self.metadata.data.sizes["train"], self.metadata.defaults
        )
        return Trial.model_validate(record | {"recipe": recipe})

    def trials(self) -> dict[int, Trial]:
        """Return the trials that have begun, by number. Only the records that have changed are read again."""
        with self._lock:
            versions = self.store.list(keys.TRIALS)
            cached_versions = {key: version for key, (version, _) in self._cached_trials.items()}
            stale = [key for key, version in versions.items() if cached_versions.get(key) != version]
            for key, data in zip(stale, read_many(self.store, stale), strict=True):
                self._cached_trials[key] = versions[key], self._parse_trial(json.loads(data))
            trials = [self._cached_trials[key][1] for key in versions]
        return {trial.number: trial for trial in trials}

    def save(self, trial: Trial) -> None:
        self.store.put(keys.trial(trial.number), trial.model_dump_json().encode())

    def save_summary(self) -> None:
        """Store all the trials under one key, so that the next reader need not ask for each."""
        with self._lock:
            summary = {
                key: (version, trial.model_dump(mode="json")) for key, (version, trial) in self._cached_trials.items()
            }
        self.store.put(keys.TRIALS_SUMMARY, json.dumps(summary).encode())

    def ranked(self, trials: dict[int, Trial], *states: str) -> list[Trial]:
        """Return the scored trials that are in these states, best first."""
        sign = self.metadata.objective.sign
        scored = [trial for trial in trials.values() if trial.state in states and trial.score is not None]
        return sorted(scored, key=lambda trial: (-sign * (trial.score or 0), trial.val_loss, trial.number))

    def prune_logits(self, trials: dict[int, Trial]) -> None:
        """Keep the validation logits of only those trials that can still be the winner or a runner-up."""
        leaders = self.ranked(trials, "complete")[: 1 + RUNNERS_UP]
        for key in self.store.list(keys.LOGITS):
            trial = trials.get(int(PurePath(key).stem))
            if trial and trial.state != "running" and trial not in leaders:
                try:
                    self.store.delete(key)
                except Exception:  # It only saves space, and the workers of an older AWS stack may not.
                    return

    def unfinished(self, trials: dict[int, Trial]) -> list[int]:
        """Return the numbers of the planned trials that have not ended."""
        planned = range(len(self.spec.plan))
        return [number for number in planned if number not in trials or trials[number].state == "running"]

    def progress(self, trials: dict[int, Trial]) -> str:
        total = len(self.spec.plan)
        done = total - len(self.unfinished(trials))
        return f"{done} of {counted(total, 'trial')} done"

    def finals(self, trials: dict[int, Trial]) -> list[Final]:
        """Return the networks that would be scored on the test split if the search ended now."""
        ranked = self.ranked(trials, "complete")
        if not ranked:
            return []
        config = self.spec.config
        finals = [Final(kind=FinalKind.WINNER, index=0, trial=ranked[0], refit=config.refits)]
        for index in range(config.evaluate.bagging or 0):
            finals.append(Final(kind=FinalKind.ENSEMBLE_MEMBER, index=index, trial=ranked[0], refit=config.refits))
        if config.search.compare:
            seeds = range(max(RETRAIN_SEEDS, config.search.repeats))
            best_by_group = {trial.group: trial for trial in reversed(ranked)}
            for _, best in sorted(best_by_group.items()):
                finals += [Final(kind=FinalKind.RETRAIN, index=index, trial=best) for index in seeds]
        if self.metadata.defaults > 1:  # An earlier sweep that had finished must stay finished.
            others = self._best_of_each_architecture(trials)[1:]
            finals += [Final(kind=FinalKind.PROFILE, index=0, trial=trial) for trial in others]
        return finals

    def _best_of_each_architecture(self, trials: dict[int, Trial]) -> list[Trial]:
        best: dict[str, Trial] = {}
        for trial in self.ranked(trials, "complete") + self.ranked(trials, "pruned"):
            best.setdefault(repr(trial.recipe.model.architecture), trial)
            if len(best) == MAX_ARCHITECTURES:
                break
        return list(best.values())

    def best_backbone(self) -> str | None:
        """Return the name of the model whose probe has done best, with `search.probe_backbones`."""
        if not self.spec.backbones:
            return None
        probes = {number: trial for number, trial in self.trials().items() if self.spec.is_probe(number)}
        return next((trial.recipe.model.name for trial in self.ranked(probes, "complete")), None)

    def is_probing(self) -> bool:
        """Whether the probes of `search.probe_backbones` still keep the other trials waiting."""
        return bool(self.spec.backbones) and any(map(self.spec.is_probe, self.unfinished(self.trials())))

    def most_tasks_at_once(self) -> int:
        """Return how many tasks can run side by side, now or once the probes are over."""
        if self.is_probing():
            return max(1, len(self.spec.plan) - len(self.spec.backbones))
        return len(self.pending())

    def outcome(self, final: Final) -> FinalOutcome | None:
        data = self.store.get(keys.final_outcome(final.name))
        return FinalOutcome.model_validate_json(data) if data else None

    def pending(self, *, finals_only: bool = False) -> dict[str, int | Final]:
        """Return the tasks that are left, by name.

        They are the numbers of the unfinished trials. Once there are none, or with `finals_only`, they are the finals.
        """
        trials = self.trials()
        if not finals_only and (numbers := self.unfinished(trials)):
            probes = list(filter(self.spec.is_probe, numbers))
            return _next_probe_task(probes, trials) if probes else {f"trial-{number}": number for number in numbers}
        stored = self.store.list(keys.FINALS)
        return {final.name: final for final in self.finals(trials) if keys.final_outcome(final.name) not in stored}

    def cancel(self) -> None:
        request_cancel(self.store)

    def is_cancelled(self) -> bool:
        return is_cancelled(self.store)

    def result(self) -> SweepResult | None:
        return read_result(self.store)
