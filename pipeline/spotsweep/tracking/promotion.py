"""Moving the registry's `champion` alias, when there is evidence that a new model is better at the same task."""

import tempfile
from pathlib import Path

from mlflow import MlflowClient
from mlflow.artifacts import download_artifacts
from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException
from ruamel.yaml import YAML

from spotsweep.data.dataset import Manifest
from spotsweep.data.listing import Item
from spotsweep.errors import SweepError
from spotsweep.evaluation.comparison import Comparison, Model, compare, task_difference
from spotsweep.formatting import counted
from spotsweep.scoring.significance import FEWEST_WINS
from spotsweep.serving.classifier import Classifier
from spotsweep.serving.predict import load_classifier
from spotsweep.state import keys
from spotsweep.state.sweep import Sweep
from spotsweep.state.warm_start import WarmStart
from spotsweep.tracking.model import IDENTITY_TAG
from spotsweep.tracking.server import connect

ALIAS = "champion"


def promote(model_uri: str, sweep: Sweep, items: list[Item]) -> str:
    """Make the model the champion if it wins, and return a message that says why. `items` are the source's images."""
    try:
        return _promote(connect(), model_uri, sweep, items)
    except MlflowException as error:
        raise SweepError(f"{model_uri} is registered, but could not be promoted: {error}\nRun it again.") from None


def _promote(client: MlflowClient, model_uri: str, sweep: Sweep, items: list[Item]) -> str:
    name, version = model_uri.removeprefix("models:/").split("/")
    champion = str(client.get_registered_model(name).aliases.get(ALIAS, ""))
    if champion == version:
        return f"Version {version} of {name} is the champion."
    if champion:
        old = client.get_model_version(name, champion)
        new = client.get_model_version(name, version)
        wins, reason = _challenge(client, old, new, sweep, items)
    else:
        wins = True
        reason = "it is the first."
    if wins:
        client.set_registered_model_alias(name, ALIAS, version)
        return f"Version {version} of {name} is now the champion: {reason}"
    return f"Version {champion} of {name} stays the champion: {reason}"


def _challenge(
    client: MlflowClient, old: ModelVersion, new: ModelVersion, sweep: Sweep, items: list[Item]
) -> tuple[bool, str]:
    """Return whether the new version beats the old one, and the reason."""
    by_hand = f"move the alias {ALIAS} to version {new.version} in MLflow"
    if IDENTITY_TAG not in old.tags:
        reason = f"spotsweep did not make it, so the images that it has seen are unknown. To replace it, {by_hand}."
        return False, reason
    try:
        champion = _download_champion(client, old)
    except (MlflowException, OSError, ValueError) as error:
        raise SweepError(
            f"Version {new.version} of {new.name} is registered, but the champion's files cannot be read: {error}\n"
            f"If its run was deleted, remove the alias {ALIAS} from version {old.version}, or move it."
        ) from None
    config = sweep.spec.config
    challenger = Model(_download_classifier(client, new), sweep.manifest, config.data.source)
    if difference := task_difference(champion, challenger, sweep.task):
        return False, (
            f"version {new.version} seems to be for another task, since {difference}. If so, give this sweep an "
            f"mlflow.model_name of its own and run it again. If it is meant to replace the champion, {by_hand}."
        )
    comparison = compare(champion, challenger, items, sweep.task, sweep.served_objective)
    return bool(comparison.test and comparison.test.lead.is_better), _explain(comparison)


def _download_champion(client: MlflowClient, version: ModelVersion) -> Model:
    run_id = str(version.run_id)
    with tempfile.TemporaryDirectory() as scratch:
        manifest = Path(client.download_artifacts(run_id, keys.MANIFEST, scratch)).read_bytes()
        start = WarmStart()
        if any(file.path == keys.WARM_START for file in client.list_artifacts(run_id)):
            file = Path(client.download_artifacts(run_id, keys.WARM_START, scratch))
            start = WarmStart.model_validate_json(file.read_bytes())
        spec = Path(client.download_artifacts(run_id, "sweep.yaml", scratch)).read_bytes()
    source = YAML(typ="safe", pure=True).load(spec)["data"]["source"]
    seen = frozenset(identity for identity, split in start.splits.images.items() if split != "test")
    return Model(_download_classifier(client, version), Manifest.model_validate_json(manifest), source, seen)


def _download_classifier(client: MlflowClient, version: ModelVersion) -> Classifier:
    with tempfile.TemporaryDirectory() as scratch:
        folder = download_artifacts(version.source, dst_path=scratch, tracking_uri=client.tracking_uri)
        return load_classifier(Path(folder, "artifacts", "model"))


def _explain(comparison: Comparison) -> str:
    if comparison.test:
        text = comparison.test.explain(sides=1)
    elif comparison.missing:
        text = "the models could not be compared."
    else:
        text = f"no test image is new to both models. It takes at least {FEWEST_WINS} more images to settle it."
    if comparison.missing:
        text += (
            f" The source has lost or changed {counted(comparison.missing, 'test image')} since the run began. "
            "Run the same command again, with data.source where the images are now, to compare on all of them."
        )
    return text
