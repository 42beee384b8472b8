"""A sweep's outcome in its MLflow run: the files, the scores and the registered model."""

import time
from typing import Any

from spotsweep.formatting import describe, without_password
from spotsweep.hashing import digest
from spotsweep.spec.load import dump
from spotsweep.state import keys
from spotsweep.state.published import Files
from spotsweep.state.result import MlflowLinks, SweepResult
from spotsweep.state.sweep import Sweep
from spotsweep.store import on_disk
from spotsweep.tracking.mirror import Mirror, as_metrics
from spotsweep.tracking.model import IDENTITY_TAG, register_model, registered_versions
from spotsweep.tracking.server import TRAINING_VIEW, ui_url

LATER = "latest"  # The folder for the files of a sweep that went on, but whose model stayed the same.


def publish(mirror: Mirror, sweep: Sweep, result: SweepResult, files: Files) -> MlflowLinks:
    """Returns the `mlflow` of result.json. The same outcome is published once.

    A run has one model. Its scores and files are logged before that is registered, and are never written over.
    """
    client, config = mirror.client, sweep.spec.config
    model = {name: data for name, data in files.items() if name.startswith(f"{keys.MODEL}/")}
    documents = {name: data for name, data in files.items() if name not in model} | _records(sweep)
    identity = _identity(sweep, result, model) if model else None
    last = max(registered_versions(client, mirror.run_id), key=lambda each: each.creation_timestamp, default=None)
    is_registered = last is not None and last.tags[IDENTITY_TAG] == identity
    if not is_registered:
        if last:
            mirror.replace_parent(last.version)
        _log_files(mirror, documents, None)
        _log_scores(mirror, result)
    name = config.mlflow.model_name or config.name
    links = MlflowLinks(
        tracking_uri=without_password(client.tracking_uri),
        run_id=mirror.run_id,
        model_uri=identity and register_model(client, mirror.run_id, name, identity, model),
        url=f"{ui_url()}/#/experiments/{mirror.experiment}/runs/{mirror.run_id}{TRAINING_VIEW}",
    )
    _log_result(mirror, result.model_copy(update={"mlflow": links}), documents if is_registered else None)
    return links


def _identity(sweep: Sweep, result: SweepResult, model: Files) -> str:
    assert result.best
    return digest(sweep.metadata.id, sweep.trials()[result.best.number].weights_sha256, model[keys.MODEL_SETTINGS])


def _records(sweep: Sweep) -> Files:
    return {"sweep.yaml": dump(sweep.spec.tree).encode(), keys.MANIFEST: sweep.manifest.model_dump_json().encode()}


def _log_files(mirror: Mirror, files: Files, folder: str | None) -> None:
    with on_disk(files) as scratch:
        mirror.client.log_artifacts(mirror.run_id, str(scratch), folder)


def _log_scores(mirror: Mirror, result: SweepResult) -> None:
    if best := result.best:
        test_scores = result.winner.test if result.winner else {}
        _log_metrics(mirror, {f"test_{name}": value for name, value in test_scores.items()} | {"score": best.score})
        mirror.tag(mirror.run_id, winner=f"{best.number} {describe(best.params)}")


def _log_result(mirror: Mirror, result: SweepResult, later_files: Files | None) -> None:
    """How the sweep ended this time. `later_files` are given if the run already has files that must be kept."""
    if mirror.client.get_run(mirror.run_id).data.tags.get("spotsweep.result") == digest(result.as_dict()):
        return
    cloud = result.cloud
    _log_files(mirror, (later_files or {}) | {keys.RESULT: result.as_bytes()}, LATER if later_files else None)
    _log_metrics(mirror, {"trials": len(result.trials), "cost_usd": cloud and cloud.cost_usd})
    mirror.tag(mirror.run_id, image=cloud and cloud.image, state=result.status, result=digest(result.as_dict()))


def _log_metrics(mirror: Mirror, values: dict[str, Any]) -> None:
    """A sweep that is continued gets a later step, which is the one that MLflow shows."""
    step = len(mirror.client.get_metric_history(mirror.run_id, "trials"))
    mirror.client.log_batch(mirror.run_id, as_metrics(values, time.time(), step))
