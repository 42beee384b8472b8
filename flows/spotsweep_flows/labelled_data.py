"""Reading a labelled source for a finished sweep's model, to score it or to compare it with another."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from spotsweep.data.dataset import Manifest
from spotsweep.data.overlap import DecodedSource, ListedSource, decoded_against
from spotsweep.data.sources.detect import read_source
from spotsweep.errors import BadInput
from spotsweep.evaluation.source_scores import refuse_other_classes
from spotsweep.spec.config import Data
from spotsweep.spec.load import with_overrides
from spotsweep.spec.references import locate
from spotsweep.spec.spec import validate
from spotsweep.state.sweep import Sweep
from spotsweep_flows.access.accounts import Account
from spotsweep_flows.ui.console import progress_bar, warn

LABEL_SETTINGS = {"label_pattern", "image_column", "label_column", "tag_separator", "exclude", "keep_masks"}
BY_FOLDER = {"label_pattern": "([^/]+)/[^/]+$"}  # Detection would not take a lone folder for a class.


def list_source(sweep: Sweep, source: str, overrides: Sequence[str], account: Account) -> ListedSource:
    """List a source with all the sweep's `data` settings, or else those for labels, or else none, and `overrides`."""
    address = locate(source, Path.cwd())
    if strays := [override for override in overrides if not override.startswith("data.")]:
        raise BadInput(f"--set {strays[0]}: only keys under data apply here, such as data.label_column.")
    own = sweep.spec.config.data.model_dump(exclude_defaults=True)

    def read(settings: dict[str, Any]) -> ListedSource:
        tree = {"data": settings | {"source": address, "task": sweep.task.name}}
        listed = _listed(validate(with_overrides(tree, overrides)).data, sweep, account)
        if listed.listing.task != sweep.task.name:
            raise BadInput(f"--set data.task: the model is for {sweep.task.name}. Remove it.")
        refuse_other_classes(sweep.task, [item.label for item in listed.listing.items])
        return listed

    for settings in filter(None, [own, {key: own[key] for key in own.keys() & LABEL_SETTINGS}]):
        with suppress(BadInput):
            return read(settings)
    try:
        return read({})
    except BadInput:
        with suppress(BadInput):
            listed = read(BY_FOLDER)
            if len({item.label for item in listed.listing.items}) == 1:
                return listed
        raise


def own_source(sweep: Sweep, account: Account) -> ListedSource:
    """List the source that a sweep was trained on."""
    data = sweep.spec.config.data
    locate(data.source, Path.cwd())
    return _listed(data.model_copy(update={"task": sweep.task.name}), sweep, account)


def _listed(data: Data, sweep: Sweep, account: Account) -> ListedSource:
    return ListedSource(data.source, read_source(data, partial(account.fetch, stack=sweep.spec.config.cloud.stack)))


@contextmanager
def decoded_for(sweep: Sweep, source: ListedSource, account: Account) -> Iterator[tuple[DecodedSource, Manifest]]:
    """Decode a source for a sweep's model. The manifest says in which split the sweep has seen each image."""

    def own() -> ListedSource | None:
        address = sweep.spec.config.data.source
        with suppress(BadInput):
            if not address.startswith("s3://"):
                return own_source(sweep, account)
        warn(f"{address} is not on this computer, so only exact copies of its training images can be recognised.")
        return None

    others = own if source.address != sweep.spec.config.data.source else lambda: None
    with (
        progress_bar("Decoding") as progress,
        decoded_against(source, sweep.metadata.data, sweep.all_splits, others, progress) as decoded,
    ):
        yield decoded
