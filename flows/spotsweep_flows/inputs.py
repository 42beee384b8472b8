"""Loading and checking a sweep file, and the data, code and environment variables that it refers to."""

import os
import re
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from spotsweep.data.folds import check_folds
from spotsweep.errors import BadInput, SweepError
from spotsweep.preflight.checks import dry_run_models, pretrained_weights, user_code
from spotsweep.preflight.dry_run import Launcher, in_a_new_interpreter
from spotsweep.preflight.warm_start import classes_file, with_architecture, with_normalisation
from spotsweep.spec.load import as_spec, blaming, load, parse_yaml, with_changes
from spotsweep.spec.references import absolute, locate
from spotsweep.spec.resolve import DEFAULTS_VERSION
from spotsweep.spec.spec import MACHINE_SETTINGS, TRAINING_SECTIONS, Spec, Tree
from spotsweep.state import keys
from spotsweep.state.sweep import Sweep, holds_sweep
from spotsweep.state.warm_start import WarmStart
from spotsweep.store import FolderStore
from spotsweep.tasks.registry import task_of
from spotsweep_flows.access.accounts import Account
from spotsweep_flows.earlier_sweeps import EarlierSweeps
from spotsweep_flows.ui.console import progress_bar, warn

if TYPE_CHECKING:
    from spotsweep.data.listing import Listing
    from spotsweep.data.prepare import PreparedData

DICT_PATH = Path("<dict>")  # It names settings that are in no file. Their paths start from the current folder.
SPLIT_SETTINGS = {"val_fraction", "test_fraction", "split_seed", "group_by"}


class Inputs:
    """Holds a checked sweep file. Its data is listed and prepared only when it is first needed."""

    def __init__(
        self, given: Path | Tree, overrides: Sequence[str], account: Account, has_gpu: Callable[[], bool]
    ) -> None:
        """`given` is a sweep file, or its contents. `has_gpu` says whether the workers will have one."""
        self.path = path = given if isinstance(given, Path) else DICT_PATH
        self._account = account
        self._has_gpu = has_gpu
        self._earlier_splits: dict[str, str] = {}
        self._weights: dict[str, bytes] = {}  # Pretrained ones, if they have been fetched already.
        written = load(given, overrides) if isinstance(given, Path) else as_spec(given, "sweep", overrides)
        with blaming(path):
            source = locate(written.config.data.source, path.parent)
            changes = {"data": {"source": source}, "search": {"storage": written.tree["search"]["storage"]}}
            earlier = {key: absolute(address, path.parent) for key, address in written.config.earlier_sweeps.items()}
            self.file_spec = Spec(_naming(with_changes(written.given, changes), earlier))  # It has no password.
            self.config = self.file_spec.config  # It is complete but for `search` and the sections that can be swept.
            self._own_code = user_code(self.file_spec, path.parent)
        self.written_storage = written.config.search.storage
        self._earlier = EarlierSweeps(self.config, account)
        self._stored = self._sweep_of_best_yaml()
        if self._stored:
            self._earlier.use_copy_in(self._stored)

    @property
    def warm_start(self) -> WarmStart:
        """What the sweep takes from the earlier ones that its file names."""
        with blaming(self.path):
            return self._earlier.warm_start

    @property
    def code(self) -> dict[str, bytes]:
        """The user's files, by their names under `files/`. A model that `model.weights` implies brings its own."""
        if self.config.model.awaits_architecture:
            return self._earlier.code | self._own_code
        return self._own_code

    @property
    def storage_url(self) -> str | None:
        """The URL in `search.storage`, with its variables expanded and the password that the spec no longer has."""
        written = self.written_storage
        return written and re.sub(r"\$\{(\w+)\}", lambda match: self._variable("search.storage", match[1]), written)

    @property
    def webhook_url(self) -> str | None:
        name = self.config.notify.webhook_env
        url = name and self._variable("notify.webhook_env", name)
        if url and not url.startswith(("https://", "http://")):
            raise BadInput(f"{self.path}: notify.webhook_env: {name} must hold an https:// URL.")
        return url

    def check_variables(self) -> None:
        """Raise if an environment variable that the sweep file names is not set."""
        _ = self.storage_url
        _ = self.webhook_url

    def _variable(self, key: str, name: str) -> str:
        if not (value := os.environ.get(name)):
            raise BadInput(f"{self.path}: {key}: the environment variable {name} is not set. Set it.")
        return value

    def resume(self, sweep: Sweep) -> None:
        """Keep what a stored sweep has settled: its splits and defaults. Call this before using `spec` or `data`."""
        self._stored = sweep
        self._earlier.use_copy_in(sweep)
        with blaming(self.path):
            self._earlier.refuse_itself(sweep)

    @property
    def defaults_version(self) -> int:
        return self._stored.metadata.defaults if self._stored else DEFAULTS_VERSION

    @cached_property
    def spec(self) -> Spec:
        """The sweep file, with the choices made that it leaves to the data and the machine."""
        spec = self._completed() if self.file_spec.is_minimal else self.file_spec
        if self._earlier.addresses:
            spec = self._building_on_earlier(spec)
        if not spec.backbones and spec.config.search.fine_tune != "auto":
            raise BadInput(f"{self.path}: search.fine_tune: has no effect without search.probe_backbones. Remove it.")
        if spec.backbones and spec.config.search.fine_tune == "auto":
            has_begun = self._stored is not None and not all(map(spec.is_probe, self._stored.trials()))
            return self._changed(spec.given, {"search": {"fine_tune": has_begun or self._trains_on_gpu()}})
        return spec

    def _building_on_earlier(self, spec: Spec) -> Spec:
        given = _naming(spec.given, self._earlier.addresses)
        winner = self.warm_start.winner
        with blaming(self.path):
            return with_architecture(given, winner) if winner else Spec(given)

    def _trains_on_gpu(self) -> bool:
        return self.config.train.device != "cpu" and self._has_gpu()

    def _completed(self) -> Spec:
        """Give a minimal file for photos the sections that `init` would write, or did when the sweep began."""
        given = self.file_spec.given
        if self._stored:
            return self._changed(_probing_sections(self._stored.spec), given)
        from spotsweep.preflight.starter import suits_pretrained, training_sections

        if not suits_pretrained(self.listing, self.config.data):
            return self.file_spec
        sections = training_sections(self.listing, self.config.data, self._trains_on_gpu())
        spec = self._changed(parse_yaml(sections), given)
        try:
            self._weights = pretrained_weights(spec, warn)
        except SweepError:
            warn("No backbone could be downloaded, so a small cnn is trained from scratch. It is far less accurate.")
            return self.file_spec
        return spec

    def _changed(self, tree: Tree, changes: Tree) -> Spec:
        with blaming(self.path):
            return Spec(with_changes(tree, changes))

    def keep_placements(self, splits: dict[str, str]) -> None:
        """Give each image the split that an earlier run of a schedule gave it. Call this before using `data`."""
        self._earlier_splits = splits

    def _sweep_of_best_yaml(self) -> Sweep | None:
        """A best.yaml keeps the splits and defaults of the sweep that it lies in, unless it asks for other splits."""
        store = FolderStore(self.path.parent)
        if self.path.name != keys.BEST_YAML or not (holds_sweep(store) and store.get(keys.MANIFEST)):
            return None
        sweep = Sweep(store)
        if not self.config.earlier_sweeps.items() <= sweep.spec.config.earlier_sweeps.items():
            return None
        stored_settings = sweep.spec.config.data.model_dump(include=SPLIT_SETTINGS)
        wanted_settings = self.config.data.model_dump(include=SPLIT_SETTINGS)
        return sweep if stored_settings == wanted_settings else None

    @cached_property
    def listing(self) -> "Listing":
        from spotsweep.data.sources.detect import read_source

        fetch = partial(self._account.fetch, stack=self.config.cloud.stack)
        with blaming(self.path):
            return read_source(self.config.data, fetch)

    @cached_property
    def data(self) -> "PreparedData":
        from spotsweep.data.prepare import prepare

        listing = self.listing
        pretrained = any(recipe.model.timm_name for recipe in self.spec.corners)
        start = self.warm_start
        with blaming(self.path), progress_bar("Decoding") as progress:
            prepared = prepare(
                listing,
                self.spec.config.data,
                pretrained=pretrained,
                progress=progress,
                placed=self._earlier_splits,
                stored=self._stored.manifest if self._stored else None,
                earlier=start.splits if start.sweeps else None,
            )
            task_of(prepared.summary).objective(self.spec)  # This raises if a setting does not suit the data.
            check_folds(prepared.manifest, self.spec.config.search.folds or 1)
        prepared.summary.notes += start.notes
        if start.winner:
            prepared.summary = with_normalisation(prepared.summary, start.winner)
        return prepared

    def dry_run_models(self, *, strict: bool, launch: Launcher = in_a_new_interpreter) -> dict[str, bytes]:
        """Dry-run the sweep's models, and return the weights that they start from.

        If every model merely raises an exception, the sweep is refused only when `strict` is set.
        """
        summary = self.data.summary
        with blaming(self.path):
            weights = self._weights or pretrained_weights(self.spec, warn)
            if winner := self._earlier.warm_start.winner:
                weights = self._earlier.weights() | classes_file(summary, winner)
            seconds = 60 * max(1, self.config.search.stall_minutes)
            error = dry_run_models(self.spec, summary, self.code | weights, seconds, launch)
        if error and strict:
            raise SweepError(f"No model of this sweep can be built. {error}")
        return weights


def _naming(tree: Tree, earlier_sweeps: dict[str, str]) -> Tree:
    """Return a sweep file in which these dotted keys have these addresses."""
    for key, address in earlier_sweeps.items():
        section, name = key.split(".")
        tree = with_changes(tree, {section: {name: address}})
    return tree


def _probing_sections(stored: Spec) -> Tree:
    if not stored.backbones:
        return {}
    search = {key: stored.tree["search"][key] for key in ("probe_backbones", "folds", "trials")}
    train = {key: value for key, value in stored.tree["train"].items() if f"train.{key}" not in MACHINE_SETTINGS}
    return {name: stored.tree[name] for name in TRAINING_SECTIONS} | {"train": train, "search": search}
