"""Logging a sweep's model in MLflow, and registering it once."""

import json
import re
from dataclasses import dataclass

from mlflow import MlflowClient
from mlflow.entities import LoggedModel, LoggedModelOutput, LoggedModelStatus, Metric, Param
from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException

from spotsweep.tracking.descriptions import REGISTERED_MODEL
from spotsweep.tracking.pyfunc import packaged

IDENTITY_TAG = "spotsweep.model"
VERSIONS_TAG = "mlflow.modelVersions"  # The Models tab links a logged model to the registry by it.


@dataclass(frozen=True, kw_only=True)
class SweepModel:
    """A sweep's model, with what MLflow shows beside it."""

    name: str
    identity: str
    files: dict[str, bytes]  # The sweep's files under `model/`.
    params: list[Param]
    metrics: list[str]  # The names of the run's metrics that describe the model.


def registered_versions(client: MlflowClient, run_id: str) -> list[ModelVersion]:
    """Return the model versions that spotsweep has registered from a run."""
    versions = client.search_model_versions(f"run_id = '{run_id}'")
    return [version for version in versions if IDENTITY_TAG in version.tags]


def register_model(client: MlflowClient, run_id: str, model: SweepModel) -> ModelVersion:
    """Return the model's version, having logged and registered the model if need be."""
    logged = _log_model(client, run_id, model)
    _ensure_registered_model(client, model.name)
    versions = [each for each in registered_versions(client, run_id) if each.tags[IDENTITY_TAG] == model.identity]
    version = next((each for each in versions if each.name == model.name), None)
    if version is None:
        source = logged.artifact_location if logged else _log_as_artifacts(client, run_id, model)
        model_id = logged.model_id if logged else None
        tags = {IDENTITY_TAG: model.identity}
        version = client.create_model_version(model.name, source, run_id, tags, model_id=model_id)
        versions.append(version)
    if logged:
        _link_versions(client, logged, versions)
    return version


def _log_model(client: MlflowClient, run_id: str, model: SweepModel) -> LoggedModel | None:
    """Return the model's entry in the experiment's Models tab, or None if the server is too old to have that tab."""
    try:
        logged = _open_logged_model(client, run_id, model)
    except MlflowException as error:
        if error.error_code != "ENDPOINT_NOT_FOUND":
            raise
        return None
    if logged.status != LoggedModelStatus.READY:
        with packaged(model.files, run_id, logged.model_id) as folder:
            client.log_model_artifacts(logged.model_id, folder)
        _attach_to_run(client, run_id, logged, model)
        client.finalize_logged_model(logged.model_id, LoggedModelStatus.READY)
    return logged


def _open_logged_model(client: MlflowClient, run_id: str, model: SweepModel) -> LoggedModel:
    experiment_id = client.get_run(run_id).info.experiment_id
    for logged in client.search_logged_models([experiment_id], f"tags.`{IDENTITY_TAG}` = '{model.identity}'"):
        if logged.source_run_id == run_id:
            return logged
    name = re.sub(r"[^\w -]", "_", model.name)  # A logged model's name may have no dot, among other signs.
    params = {param.key: param.value for param in model.params}
    return client.create_logged_model(experiment_id, name, run_id, {IDENTITY_TAG: model.identity}, params)


def _attach_to_run(client: MlflowClient, run_id: str, logged: LoggedModel, model: SweepModel) -> None:
    """Make the model an output of the run, and give it its scores, unless an interrupted attempt has."""
    run = client.get_run(run_id)
    outputs = run.outputs
    if not (outputs and any(output.model_id == logged.model_id for output in outputs.model_outputs)):
        client.log_outputs(run_id, [LoggedModelOutput(logged.model_id, step=0)])
    if not logged.metrics:
        # A model's metrics are also its run's. At the same time and step, the run does not get a second value.
        shown = [metric for metric in run.data.to_proto().metrics if metric.key in model.metrics]
        linked = [Metric(each.key, each.value, each.timestamp, each.step, logged.model_id) for each in shown]
        client.log_batch(run_id, linked)


def _log_as_artifacts(client: MlflowClient, run_id: str, model: SweepModel) -> str:
    path = f"model-{model.identity[:8]}"
    with packaged(model.files, run_id, None) as folder:
        client.log_artifacts(run_id, folder, path)
    return f"{client.get_run(run_id).info.artifact_uri}/{path}"


def _link_versions(client: MlflowClient, logged: LoggedModel, versions: list[ModelVersion]) -> None:
    names = sorted((version.name, int(version.version)) for version in versions)
    links = json.dumps([{"name": name, "version": number} for name, number in names])
    if logged.tags.get(VERSIONS_TAG) != links:
        client.set_logged_model_tags(logged.model_id, {VERSIONS_TAG: links})


def _ensure_registered_model(client: MlflowClient, name: str) -> None:
    """Create the registered model if there is none, and describe it if nobody has."""
    try:
        registered = client.get_registered_model(name)
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        registered = client.create_registered_model(name)
    if not registered.description:
        client.update_registered_model(name, REGISTERED_MODEL)
