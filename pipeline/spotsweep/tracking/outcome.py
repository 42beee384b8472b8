"""A sweep's outcome in its MLflow run: the files, the scores and the registered model."""

import time
from typing import Any

from spotsweep.formatting import describe, without_password
from spotsweep.hashing import digest
from spotsweep.spec.load import dump
from spotsweep.state import keys
from spotsweep.state.published import Files
from spotsweep.state.records import Profile
from spotsweep.state.result import MlflowLinks, SweepResult
from spotsweep.state.sweep import Sweep
from spotsweep.store import on_disk
from spotsweep.tracking.mirror import Mirror, as_metrics
from spotsweep.tracking.model import IDENTITY_TAG, register_model, registered_versions
from spotsweep.tracking.server import TRAINING_VIEW, ui_url

LATEST_FOLDER = "latest"  # It holds the newer files of a sweep that was continued, but whose model stayed the same.


def publish(mirror: Mirror, sweep: Sweep, result: SweepResult, files: Files) -> MlflowLinks:
    """Publish the outcome, unless MLflow already has it, and return the links for result.json.

    A run has one model. The run's scores and files are logged before the model is registered, and never overwritten.
    """
    model = {name: data for name, data in files.items() if name.startswith(f"{keys.MODEL}/")}
    documents = {name: data for name, data in files.items() if name not in model} | _spec_and_manifest(sweep)
    identity = _model_identity(sweep, result, model) if model else None
    versions = registered_versions(mirror.client, mirror.run_id)
    latest = max(versions, key=lambda version: version.creation_timestamp, default=None)
    is_registered = latest is not None and latest.tags[IDENTITY_TAG] == identity
    if not is_registered:
        if latest:
            mirror.replace_parent(latest.version)
        _log_files(mirror, documents, None)
        _log_scores(mirror, result)
    config = sweep.spec.config
    name = config.mlflow.model_name or config.name
    model_uri = register_model(mirror.client, mirror.run_id, name, identity, model) if identity else None
    links = _links(mirror, model_uri)
    _log_result(mirror, result.model_copy(update={"mlflow": links}), documents if is_registered else None)
    return links


def _spec_and_manifest(sweep: Sweep) -> Files:
    return {"sweep.yaml": dump(sweep.spec.tree).encode(), keys.MANIFEST: sweep.manifest.model_dump_json().encode()}


def _model_identity(sweep: Sweep, result: SweepResult, model: Files) -> str:
    assert result.best
    winner = sweep.trials()[result.best.number]
    return digest(sweep.metadata.id, winner.weights_sha256, model[keys.MODEL_SETTINGS])


def _links(mirror: Mirror, model_uri: str | None) -> MlflowLinks:
    return MlflowLinks(
        tracking_uri=without_password(mirror.client.tracking_uri),
        run_id=mirror.run_id,
        model_uri=model_uri,
        url=f"{ui_url()}/#/experiments/{mirror.experiment_id}/runs/{mirror.run_id}{TRAINING_VIEW}",
    )


def _log_files(mirror: Mirror, files: Files, folder: str | None) -> None:
    with on_disk(files) as scratch:
        mirror.client.log_artifacts(mirror.run_id, str(scratch), folder)


def _log_scores(mirror: Mirror, result: SweepResult) -> None:
    if best := result.best:
        test_scores = result.winner.test if result.winner else {}
        _log_metrics(mirror, {f"test_{name}": value for name, value in test_scores.items()} | {"score": best.score})
        mirror.tag(mirror.run_id, winner=f"{best.number} {describe(best.params)}")
    if result.winner and result.winner.profile:
        _log_metrics(mirror, dict(result.winner.profile))
    for architecture in result.architectures:
        mirror.log_to_trial(architecture.trial, architecture.model_dump(include=set(Profile.model_fields)))


def _log_result(mirror: Mirror, result: SweepResult, newer_files: Files | None) -> None:
    """Log how the sweep ended this time. `newer_files` are given if the run has files that must not be overwritten."""
    result_hash = digest(result.as_dict())
    if mirror.client.get_run(mirror.run_id).data.tags.get("spotsweep.result") == result_hash:
        return
    files = (newer_files or {}) | {keys.RESULT: result.as_bytes()}
    _log_files(mirror, files, LATEST_FOLDER if newer_files else None)
    cloud = result.cloud
    _log_metrics(mirror, {"trials": len(result.trials), "cost_usd": cloud.cost_usd if cloud else None})
    mirror.tag(mirror.run_id, image=cloud.image if cloud else None, state=result.status, result=result_hash)


def _log_metrics(mirror: Mirror, values: dict[str, Any]) -> None:
    """Log metrics on the parent run. A sweep that is continued logs at a later step, which is the one MLflow shows."""
    step = len(mirror.client.get_metric_history(mirror.run_id, "trials"))
    mirror.client.log_batch(mirror.run_id, as_metrics(values, time.time(), step))
