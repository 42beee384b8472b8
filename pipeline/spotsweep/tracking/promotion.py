"""Moving the registry's `champion` alias, on images that neither model was trained or chosen on."""

import math
import tempfile
from pathlib import Path

import numpy as np
from mlflow import MlflowClient
from mlflow.artifacts import download_artifacts
from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException

from spotsweep.data.dataset import Manifest
from spotsweep.data.listing import Item
from spotsweep.errors import SweepError
from spotsweep.evaluation import metrics
from spotsweep.evaluation.classifier import Classifier
from spotsweep.evaluation.predict import load_classifier
from spotsweep.objective import Objective
from spotsweep.sweep import Sweep
from spotsweep.tracking.server import connect

ALIAS = "champion"
FEWEST_IMAGES = 10
CHUNK = 256


def promote(model_uri: str, sweep: Sweep, items: list[Item]) -> str:
    """Says what was done, and why. `items` are the source's images."""
    try:
        return _promote(connect(), model_uri, sweep, items)
    except MlflowException as error:
        raise SweepError(f"{model_uri} is registered, but could not be promoted: {error}\nRun it again.") from None


def _promote(client: MlflowClient, model_uri: str, sweep: Sweep, items: list[Item]) -> str:
    name, version = model_uri.removeprefix("models:/").split("/")
    champion = str(client.get_registered_model(name).aliases.get(ALIAS, ""))
    if champion == version:
        return f"Version {version} of {name} is the champion."
    wins, why = _duel(client, name, (champion, version), sweep, items) if champion else (True, "it is the first")
    if wins:
        client.set_registered_model_alias(name, ALIAS, version)
        return f"Version {version} of {name} is now the champion: {why}."
    return f"Version {champion} of {name} stays the champion: {why}."


def _duel(
    client: MlflowClient, name: str, versions: tuple[str, str], sweep: Sweep, items: list[Item]
) -> tuple[bool, str]:
    old, new = (client.get_model_version(name, version) for version in versions)
    if "spotsweep.model" not in old.tags:
        return False, "spotsweep did not make it, so the images that it has seen are unknown"
    try:
        with tempfile.TemporaryDirectory() as scratch:
            seen = Path(client.download_artifacts(str(old.run_id), "manifest.json", scratch)).read_bytes()
        champion = _load(client, old)
    except (MlflowException, OSError) as error:
        raise SweepError(
            f"Version {new.version} of {name} is registered, but the champion's files cannot be read: {error}\n"
            f"If its run was deleted, remove the alias {ALIAS} from version {old.version}, or move it."
        ) from None
    rows = _unseen_rows(sweep.manifest, Manifest.model_validate_json(seen))
    if len(rows) < FEWEST_IMAGES:
        return False, f"only {len(rows)} test images are new to both models"
    by_name, classes, objective = {item.name: item for item in items}, sweep.header.data.classes, sweep.header.objective
    images = [by_name[sweep.manifest.names[row]] for row in rows]
    was, now = (_score(model, images, classes, objective) for model in (champion, _load(client, new)))
    why = f"{_metric(objective)} went from {was:.4f} to {now:.4f} on {len(rows):,} images that are new to both"
    return objective.sign * now > objective.sign * was, why


def _load(client: MlflowClient, model: ModelVersion) -> Classifier:
    with tempfile.TemporaryDirectory() as scratch:
        packed = download_artifacts(model.source, dst_path=scratch, tracking_uri=client.tracking_uri)
        return load_classifier(Path(packed, "artifacts", "model"))


def _unseen_rows(ours: Manifest, theirs: Manifest) -> list[int]:
    seen = {key for key, split in theirs.placements().items() if split != "test"}
    return [
        row
        for row, (identity, group, split) in enumerate(zip(ours.identities, ours.groups, ours.splits, strict=True))
        if split == "test" and not seen & {identity, f"group {group}"}
    ]


def _metric(objective: Objective) -> str:
    """The rate that a working point leaves free can be won by giving up the other, so both must count."""
    return "balanced_accuracy" if objective.has_working_point else objective.metric


def _score(model: Classifier, images: list[Item], classes: list[str], objective: Objective) -> float:
    chunks = (images[start : start + CHUNK] for start in range(0, len(images), CHUNK))
    rows = [row for chunk in chunks for row in model.predict([image.load() for image in chunk])]
    numbers = {name: number for number, name in enumerate(dict.fromkeys([*classes, *model.classes]))}
    logits = np.full((len(rows), len(numbers)), math.log(1e-12))  # For a class that the model does not know.
    logits[:, [numbers[name] for name in model.classes]] = np.log(np.array([row[2:] for row in rows]).clip(min=1e-12))
    labels = np.array([numbers[image.label] for image in images])
    decisions = np.array([numbers[row[0]] for row in rows])
    return metrics.score(_metric(objective), labels, logits, decisions, objective.positive)
