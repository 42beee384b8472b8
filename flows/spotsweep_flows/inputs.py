"""A sweep file and all that it refers to, checked. Each part is made when it is first needed."""

import os
import re
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from spotsweep.data.dataset import Manifest
from spotsweep.errors import BadInput, SweepError
from spotsweep.preflight.checks import pretrained_weights, try_models, user_code
from spotsweep.preflight.dry_run import Launcher, in_a_new_interpreter
from spotsweep.scoring.objective import Objective
from spotsweep.spec.load import blaming, load
from spotsweep.spec.references import locate
from spotsweep.spec.spec import Spec
from spotsweep.state import keys
from spotsweep.state.sweep import Sweep, holds_sweep
from spotsweep.store import FolderStore
from spotsweep_flows.access.accounts import Account
from spotsweep_flows.ui.console import counting

if TYPE_CHECKING:
    from spotsweep.data.listing import Listing
    from spotsweep.data.prepare import PreparedData

SPLIT_SETTINGS = {"val_fraction", "test_fraction", "split_seed", "group_by"}


class Inputs:
    def __init__(self, path: Path, overrides: Sequence[str], account: Account) -> None:
        self.path = path
        self._account = account
        self._placed: dict[str, str] = {}
        written = load(path, overrides)
        with blaming(path):
            source = locate(written.config.data.source, path.parent)
            self.spec = Spec(written.tree | {"data": written.tree["data"] | {"source": source}})
            self.config, self.code = self.spec.config, user_code(self.spec, path.parent)
        self.written_storage = written.config.search.storage
        self._stored = self._winners_manifest()

    @property
    def storage_url(self) -> str | None:
        """With its password, which the spec no longer has."""
        written = self.written_storage
        return written and re.sub(r"\$\{(\w+)\}", lambda name: self._variable("search.storage", name[1]), written)

    @property
    def webhook_url(self) -> str | None:
        name = self.config.notify.webhook_env
        if (url := name and self._variable("notify.webhook_env", name)) and not url.startswith(("https://", "http://")):
            raise BadInput(f"{self.path}: notify.webhook_env: {name} must hold an https:// URL.")
        return url

    def check_variables(self) -> None:
        """Raises if one that the file names is not set."""
        _ = self.storage_url, self.webhook_url

    def _variable(self, key: str, name: str) -> str:
        if not (value := os.environ.get(name)):
            raise BadInput(f"{self.path}: {key}: the environment variable {name} is not set. Set it.")
        return value

    def keep_splits(self, manifest: Manifest) -> None:
        """Give each image the split and the row that it has in a stored sweep. Call this before using `data`."""
        self._stored = manifest

    def keep_placements(self, placed: dict[str, str]) -> None:
        """Give each image the split that an earlier run of a schedule gave it. Call this before using `data`."""
        self._placed = placed

    def _winners_manifest(self) -> Manifest | None:
        """A best.yaml gets the rows of the sweep that it lies in, unless it now asks for other splits."""
        store = FolderStore(self.path.parent)
        if self.path.name != keys.BEST_YAML or not (holds_sweep(store) and store.get(keys.MANIFEST)):
            return None
        sweep = Sweep(store)
        was, now = (config.data.model_dump(include=SPLIT_SETTINGS) for config in (sweep.spec.config, self.config))
        return sweep.manifest if was == now else None

    @cached_property
    def listing(self) -> "Listing":
        from spotsweep.data.sources.detect import read_source

        with blaming(self.path):
            return read_source(self.config.data, partial(self._account.fetch, stack=self.config.cloud.stack))

    @cached_property
    def data(self) -> "PreparedData":
        from spotsweep.data.prepare import prepare

        listing, pretrained = self.listing, any(recipe.model.timm_name for recipe in self.spec.corners)
        with blaming(self.path), counting("Decoding") as progress:
            prepared = prepare(
                listing,
                self.config.data,
                pretrained=pretrained,
                progress=progress,
                placed=self._placed,
                stored=self._stored,
            )
            Objective.of(self.config, prepared.summary)
        return prepared

    def try_models(self, *, strict: bool, launch: Launcher = in_a_new_interpreter) -> dict[str, bytes]:
        """Returns the pretrained weights. `strict` also refuses a model that only raises."""
        summary = self.data.summary
        with blaming(self.path):
            weights = pretrained_weights(self.spec)
            seconds = 60 * max(1, self.config.search.stall_minutes)
            error = try_models(self.spec, summary, self.code | weights, seconds, launch)
        if error and strict:
            raise SweepError(f"No model of this sweep can be built. {error}")
        return weights
