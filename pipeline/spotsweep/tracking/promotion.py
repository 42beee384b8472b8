"""Moving the registry's `champion` alias, on images that neither model was trained or chosen on."""

import json
import math
import tempfile
from pathlib import Path

import numpy as np
from mlflow import MlflowClient
from mlflow.artifacts import download_artifacts

from spotsweep.data.dataset import Manifest
from spotsweep.data.listing import Item
from spotsweep.evaluation import metrics
from spotsweep.evaluation.classifier import Classifier
from spotsweep.evaluation.predict import load_classifier
from spotsweep.objective import Objective
from spotsweep.sweep import Sweep

ALIAS = "champion"
FEWEST_IMAGES = 10
CHUNK = 256


def promote(client: MlflowClient, model_uri: str, sweep: Sweep, items: list[Item]) -> str:
    """Says what was done, and why. `items` are the source's images."""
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
    models = [client.get_model_version(name, version) for version in versions]
    if "spotsweep.model" not in models[0].tags:
        return False, "spotsweep did not make it, so the images that it has seen are unknown"
    with tempfile.TemporaryDirectory() as scratch:
        old, new = (
            Path(download_artifacts(model.source, dst_path=scratch, tracking_uri=client.tracking_uri))
            for model in models
        )
        seen = Path(client.download_artifacts(str(models[0].run_id), "manifest.json", scratch))
        rows = _unseen_rows(sweep.manifest, Manifest.model_validate(json.loads(seen.read_bytes())))
        if len(rows) < FEWEST_IMAGES:
            return False, f"only {len(rows)} test images are new to both models"
        by_name, classes = {item.name: item for item in items}, sweep.header.data.classes
        images = [by_name[sweep.manifest.names[row]] for row in rows]
        objective = sweep.header.objective
        scores = [
            _score(load_classifier(each / "artifacts" / "model"), images, classes, objective) for each in (old, new)
        ]
    metric = _metric(objective)
    why = f"{metric} went from {scores[0]:.4f} to {scores[1]:.4f} on {len(rows):,} images that are new to both"
    return objective.sign * scores[1] > objective.sign * scores[0], why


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
    labels, decisions = (
        np.array([numbers[image.label] for image in images]),
        np.array([numbers[row[0]] for row in rows]),
    )
    return metrics.score(_metric(objective), labels, logits, decisions, objective.positive)
