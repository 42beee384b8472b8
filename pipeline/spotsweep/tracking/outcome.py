"""A sweep's outcome in its MLflow run: the files, the scores and the registered model."""

import math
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
from spotsweep.tracking.descriptions import describe_model
from spotsweep.tracking.mirror import Mirror
from spotsweep.tracking.model import IDENTITY_TAG, SweepModel, register_model, registered_versions
from spotsweep.tracking.params import as_params, evaluate_settings, recipe_settings
from spotsweep.tracking.views import runs_url, save_view

NOTE_TAG = "mlflow.note.content"  # MLflow shows it as a run's description.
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
    _retire_score(mirror)
    _log_to_trials(mirror, result)
    model_uri = _publish_model(mirror, sweep, result, identity, model) if identity else None
    save_view(mirror.client, mirror.experiment_id, sweep)
    links = _links(mirror, sweep, model_uri)
    _log_result(mirror, result.model_copy(update={"mlflow": links}), documents if is_registered else None)
    return links


def _spec_and_manifest(sweep: Sweep) -> Files:
    """Return what promotion needs to know which images a model has seen."""
    files = {"sweep.yaml": dump(sweep.spec.tree).encode(), keys.MANIFEST: sweep.manifest.model_dump_json().encode()}
    if sweep.spec.config.model.weights:
        files[keys.WARM_START] = sweep.warm_start.model_dump_json().encode()
    return files


def _model_identity(sweep: Sweep, result: SweepResult, model: Files) -> str:
    assert result.best
    winner = sweep.trials()[result.best.number]
    return digest(sweep.metadata.id, winner.weights_sha256, model[keys.MODEL_SETTINGS])


def _publish_model(mirror: Mirror, sweep: Sweep, result: SweepResult, identity: str, files: Files) -> str:
    """Register and describe the model, and return its URI."""
    assert result.best
    client = mirror.client
    config = sweep.spec.config
    # These keys may change between runs of a sweep, so they are logged only once they have given the run its model.
    mirror.log_settings(evaluate_settings(sweep))
    settings = recipe_settings(sweep.trials()[result.best.number].recipe) | evaluate_settings(sweep)
    model = SweepModel(
        name=config.mlflow.model_name or config.name,
        identity=identity,
        files=files,
        params=as_params(settings),
        metrics=list(_test_scores(result)),
    )
    version = register_model(client, mirror.run_id, model)
    model_uri = f"models:/{version.name}/{version.version}"
    if not version.description:
        description = describe_model(config.name, result, client.tracking_uri, model_uri)
        if NOTE_TAG not in client.get_run(mirror.run_id).data.tags:
            client.set_tag(mirror.run_id, NOTE_TAG, description)
        client.update_model_version(version.name, version.version, description)
    return model_uri


def _links(mirror: Mirror, sweep: Sweep, model_uri: str | None) -> MlflowLinks:
    return MlflowLinks(
        tracking_uri=without_password(mirror.client.tracking_uri),
        run_id=mirror.run_id,
        model_uri=model_uri,
        url=runs_url(mirror.experiment_id, sweep.metadata.id),
    )


def _log_files(mirror: Mirror, files: Files, folder: str | None) -> None:
    with on_disk(files) as scratch:
        mirror.client.log_artifacts(mirror.run_id, str(scratch), folder)


def _test_scores(result: SweepResult) -> dict[str, Any]:
    return {f"test_{name}": value for name, value in result.winner.test.items()} if result.winner else {}


def _log_scores(mirror: Mirror, result: SweepResult) -> None:
    """Log the winner's scores on the parent run. It has no `score`, by which it would sort among the trials."""
    if best := result.best:
        mirror.update_metrics(mirror.run_id, _test_scores(result) | {"best_score": best.score})
        mirror.tag(mirror.run_id, winner=f"{best.number} {describe(best.params)}")
    if result.winner and result.winner.profile:
        mirror.update_metrics(mirror.run_id, dict(result.winner.profile))


def _retire_score(mirror: Mirror) -> None:
    """Move the `score` that earlier versions gave the parent run. A metric cannot be deleted, but NaN sorts last."""
    metrics = mirror.client.get_run(mirror.run_id).data.metrics
    if not math.isnan(metrics.get("score", math.nan)):
        mirror.update_metrics(mirror.run_id, {"best_score": metrics.get("best_score", metrics["score"])})
        mirror.update_metrics(mirror.run_id, {"score": math.nan})


def _log_to_trials(mirror: Mirror, result: SweepResult) -> None:
    if winner := result.winner:
        mirror.log_to_trial(winner.number, _test_scores(result))
        mirror.mark_winner(winner.number)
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
    mirror.update_metrics(mirror.run_id, {"trials": len(result.trials), "cost_usd": cloud.cost_usd if cloud else None})
    mirror.tag(mirror.run_id, image=cloud.image if cloud else None, state=result.status, result=result_hash)
