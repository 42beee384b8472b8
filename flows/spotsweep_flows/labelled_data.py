"""Reading a labelled source for a finished sweep's model, to score it or to compare it with another."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from spotsweep.data.dataset import Manifest
from spotsweep.data.overlap import DecodedSource, ListedSource, decoded_against
from spotsweep.data.sources.detect import LABEL_KEYS, read_source
from spotsweep.errors import BadInput
from spotsweep.evaluation.source_scores import refuse_other_labels
from spotsweep.spec.config import Data
from spotsweep.spec.load import with_overrides
from spotsweep.spec.references import locate
from spotsweep.spec.spec import validate
from spotsweep.state.sweep import Sweep
from spotsweep_flows.access.accounts import Account
from spotsweep_flows.ui.console import progress_bar, warn

BY_FOLDER = {"label_pattern": "([^/]+)/[^/]+$"}  # Detection would not take a lone folder for a class.


def list_source(sweep: Sweep, source: str, overrides: Sequence[str], account: Account) -> ListedSource:
    """List a source as the sweep read its own, as far as those settings fit it. `overrides` always apply."""
    address = locate(source, Path.cwd())
    given = with_overrides({}, overrides)
    if given.keys() - {"data"} or given.get("data", {}).keys() & {"source", "task"}:
        raise BadInput("--set: only the keys that say how to read the data apply here, such as data.label_column.")
    settings = _inherited_settings(sweep, address, given.get("data", {}))
    fixed = {"source": address, "task": sweep.task.name} | given.get("data", {})
    try:
        listed = _without_misfits(settings, fixed, sweep, account)
    except BadInput:
        with suppress(BadInput):
            listed = _listed(validate({"data": BY_FOLDER | fixed}).data, sweep, account)
            labels = {item.label for item in listed.listing.items}
            if len(labels) == 1 and labels <= set(sweep.task.classes):
                return listed
        raise
    refuse_other_labels(sweep.task, listed.listing, settings.get("label_column"))
    return listed


def _inherited_settings(sweep: Sweep, address: str, given: dict[str, Any]) -> dict[str, Any]:
    data = sweep.spec.config.data
    settings = sweep.metadata.data.detected | data.model_dump(exclude_defaults=True)
    if address != data.source or given.keys() & set(LABEL_KEYS):
        settings.pop("labels", None)
    if given.keys() & {"labels", "label_pattern", "label_column"}:
        settings.pop("label_pattern", None)
        settings.pop("label_column", None)
    if address != data.source and not re.search("[ ,]", "".join(sweep.task.classes)):
        settings.pop("tag_separator", None)  # Detection cannot split a known tag, and allows for another separator.
    return settings


def _without_misfits(settings: dict[str, Any], fixed: dict[str, Any], sweep: Sweep, account: Account) -> ListedSource:
    """Leave out each setting that the source refuses by name, such as a column that it lacks."""
    try:
        return _listed(validate({"data": settings | fixed}).data, sweep, account)
    except BadInput as error:
        misfit = str(error).partition(":")[0].removeprefix("data.")
        if misfit not in settings or misfit in fixed:
            raise
    listed = _without_misfits({key: settings[key] for key in settings if key != misfit}, fixed, sweep, account)
    if misfit == "group_by":
        listed.listing.notes.append(
            f"The sweep grouped its images by {settings[misfit]}, which this data lacks. So images of the same group "
            "as a training image cannot be recognised, and the scores may be too high."
        )
    return listed


def own_source(sweep: Sweep, account: Account) -> ListedSource:
    """List the source that a sweep was trained on."""
    return list_source(sweep, sweep.spec.config.data.source, (), account)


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
