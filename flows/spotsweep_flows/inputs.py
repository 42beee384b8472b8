"""Loading and checking a sweep file, and the data, code and environment variables that it refers to."""

import os
import re
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from spotsweep.data.dataset import Manifest
from spotsweep.errors import BadInput, SweepError
from spotsweep.preflight.checks import dry_run_models, pretrained_weights, user_code
from spotsweep.preflight.dry_run import Launcher, in_a_new_interpreter
from spotsweep.scoring.objective import Objective
from spotsweep.spec.load import blaming, load
from spotsweep.spec.references import locate
from spotsweep.spec.spec import Spec
from spotsweep.state import keys
from spotsweep.state.sweep import Sweep, holds_sweep
from spotsweep.store import FolderStore
from spotsweep_flows.access.accounts import Account
from spotsweep_flows.ui.console import progress_bar

if TYPE_CHECKING:
    from spotsweep.data.listing import Listing
    from spotsweep.data.prepare import PreparedData

SPLIT_SETTINGS = {"val_fraction", "test_fraction", "split_seed", "group_by"}


class Inputs:
    """Holds a checked sweep file. Its data is listed and prepared only when it is first needed."""

    def __init__(self, path: Path, overrides: Sequence[str], account: Account) -> None:
        self.path = path
        self._account = account
        self._earlier_splits: dict[str, str] = {}
        written = load(path, overrides)
        with blaming(path):
            source = locate(written.config.data.source, path.parent)
            data_section = written.tree["data"] | {"source": source}
            self.spec = Spec(written.tree | {"data": data_section})
            self.config = self.spec.config
            self.code = user_code(self.spec, path.parent)
        self.written_storage = written.config.search.storage
        self._stored_manifest = self._manifest_for_best_yaml()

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

    def keep_splits(self, manifest: Manifest) -> None:
        """Give each image the split and the row that it has in a stored sweep. Call this before using `data`."""
        self._stored_manifest = manifest

    def keep_placements(self, splits: dict[str, str]) -> None:
        """Give each image the split that an earlier run of a schedule gave it. Call this before using `data`."""
        self._earlier_splits = splits

    def _manifest_for_best_yaml(self) -> Manifest | None:
        """A best.yaml reuses the manifest of the sweep folder that it is in, unless it now asks for other splits."""
        store = FolderStore(self.path.parent)
        if self.path.name != keys.BEST_YAML or not (holds_sweep(store) and store.get(keys.MANIFEST)):
            return None
        sweep = Sweep(store)
        stored_settings = sweep.spec.config.data.model_dump(include=SPLIT_SETTINGS)
        wanted_settings = self.config.data.model_dump(include=SPLIT_SETTINGS)
        return sweep.manifest if stored_settings == wanted_settings else None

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
        with blaming(self.path), progress_bar("Decoding") as progress:
            prepared = prepare(
                listing,
                self.config.data,
                pretrained=pretrained,
                progress=progress,
                placed=self._earlier_splits,
                stored=self._stored_manifest,
            )
            Objective.of(self.config, prepared.summary)  # This raises if the metric does not suit the data.
        return prepared

    def dry_run_models(self, *, strict: bool, launch: Launcher = in_a_new_interpreter) -> dict[str, bytes]:
        """Dry-run the sweep's models, and return their pretrained weights.

        If every model merely raises an exception, the sweep is refused only when `strict` is set.
        """
        summary = self.data.summary
        with blaming(self.path):
            weights = pretrained_weights(self.spec)
            seconds = 60 * max(1, self.config.search.stall_minutes)
            error = dry_run_models(self.spec, summary, self.code | weights, seconds, launch)
        if error and strict:
            raise SweepError(f"No model of this sweep can be built. {error}")
        return weights
