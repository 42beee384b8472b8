"""Auditing the labels of a source, or of a sweep file's data."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import pandas as pd

from spotsweep.audit.findings import Findings, find_suspects
from spotsweep.audit.images import open_images
from spotsweep.data.sources.detect import read_source
from spotsweep.errors import BadInput
from spotsweep.spec.backbones import STARTER_BACKBONES
from spotsweep.spec.load import as_assignments, load, with_overrides
from spotsweep.spec.references import locate
from spotsweep.spec.spec import Spec
from spotsweep.tasks.registry import TASKS
from spotsweep_flows.access.accounts import AwsAccount
from spotsweep_flows.ui.console import progress_bar

DEFAULT_BACKBONE = next(iter(STARTER_BACKBONES))


def audit(data: str | PathLike[str], overrides: Mapping[str, Any] | None = None) -> pd.DataFrame:
    """Return each image's `path`, `label`, `suggested` class and `score`, with the likeliest wrong labels first.

    `data` is a source of labelled images, or a sweep file. `overrides` sets keys of a sweep file, as `--set` does.
    """
    with auditing(audit_spec(fspath(data), as_assignments(overrides))) as findings:
        return findings.table


@contextmanager
def auditing(spec: Spec) -> Iterator[Findings]:
    """Audit the data of a spec from `audit_spec`. The images' pixels can be read until the block ends."""
    config = spec.config
    listing = read_source(config.data, partial(AwsAccount().fetch, stack=config.cloud.stack))
    if not TASKS[listing.task].is_auditable:
        raise BadInput(
            f"data.task: an audit needs one class for each image, and this data is for {listing.task}. "
            "After a sweep, its predictions.csv shows where labels and predictions disagree."
        )
    with ExitStack() as stack:
        with progress_bar("Decoding") as progress:
            source = stack.enter_context(open_images(listing, config.data, progress))
        with progress_bar("Computing features") as progress:
            findings = find_suspects(source, spec, progress)
        yield findings


def audit_spec(data: str, overrides: Sequence[str]) -> Spec:
    """Return a spec with the data, the one pretrained model and the machine settings that an audit uses."""
    given, source = _read(data, overrides)
    config = given.config
    overridden = {override.partition("=")[0].strip() for override in overrides}
    section = config.data.model_dump(mode="json") | {"source": source}
    model = next((recipe.model for recipe in given.corners if recipe.model.is_pretrained), None)
    if not model and overridden & {"model", "model.name", "model.pretrained"}:
        raise BadInput(
            f"--set model.name: an audit needs a pretrained model, and {config.model.name} is not one. "
            f"Name one such as {DEFAULT_BACKBONE}, or leave it out."
        )
    if not (model or given.is_minimal or "data.image_size" in overridden):
        section["image_size"] = None  # It was chosen for a network that trains from scratch.
    tree = {
        "data": section,
        "model": model.model_dump(include={"name", "args"}) if model else {"name": DEFAULT_BACKBONE},
        "train": config.train.model_dump(include={"device", "precision"}),
        "search": config.search.model_dump(include={"threads"}),
        "cloud": config.cloud.model_dump(include={"stack"}),
    }
    return Spec(tree)


def _read(data: str, overrides: Sequence[str]) -> tuple[Spec, str]:
    """Return the settings that were given, and the full address of their source."""
    path = Path(data)
    if path.suffix.lower() in (".yaml", ".yml") and not path.is_dir():
        spec = load(path, overrides)
        return spec, locate(spec.config.data.source, path.parent)
    source = locate(data, Path.cwd())
    spec = Spec(with_overrides({"data": {"source": source}}, overrides))
    if spec.config.data.source != source:
        raise BadInput("--set data.source: audit takes the source as its first argument. Give it there.")
    return spec, source
