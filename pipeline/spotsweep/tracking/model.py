"""Packaging a sweep's model for MLflow, and registering it once."""

import json
import warnings
from importlib import metadata
from pathlib import Path

import mlflow.pyfunc
from mlflow import MlflowClient
from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException
from mlflow.models import ModelSignature
from mlflow.types import ColSpec, Schema

from spotsweep.store import on_disk

PACKAGE = Path(__file__).parent.parent
# The model includes these modules, so that it can be served where spotsweep is not installed.
BUNDLED_CODE = {"decode": PACKAGE / "data" / "decode.py", "classifier": PACKAGE / "serving" / "classifier.py"}
REQUIREMENTS = ("mlflow", "numpy", "onnxruntime", "pandas", "pillow", "pillow-heif")
IDENTITY_TAG = "spotsweep.model"


def registered_versions(client: MlflowClient, run_id: str) -> list[ModelVersion]:
    """Return the model versions that spotsweep has registered from a run."""
    versions = client.search_model_versions(f"run_id = '{run_id}'")
    return [version for version in versions if IDENTITY_TAG in version.tags]


def register_model(client: MlflowClient, run_id: str, name: str, identity: str, files: dict[str, bytes]) -> str:
    """Return the URI of the model version with this identity, which is registered first if need be.

    `files` are the sweep's files under `model/`.
    """
    for version in registered_versions(client, run_id):
        if version.name == name and version.tags[IDENTITY_TAG] == identity:
            return f"models:/{name}/{version.version}"
    artifact_path = f"model-{identity[:8]}"
    with on_disk(files) as folder:
        _save_pyfunc(folder / "model", folder / "packed")
        client.log_artifacts(run_id, str(folder / "packed"), artifact_path)
    _ensure_registered_model(client, name)
    source = f"{client.get_run(run_id).info.artifact_uri}/{artifact_path}"
    version = client.create_model_version(name, source, run_id, {IDENTITY_TAG: identity})
    return f"models:/{name}/{version.version}"


def _ensure_registered_model(client: MlflowClient, name: str) -> None:
    try:
        client.create_registered_model(name)
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise


def _save_pyfunc(folder: Path, target: Path) -> None:
    classes = json.loads((folder / "model.json").read_bytes())["classes"]
    signature = _signature(classes)
    code = {name: str(path) for name, path in BUNDLED_CODE.items()}
    with warnings.catch_warnings(action="ignore"):
        mlflow.pyfunc.save_model(
            str(target),
            python_model=str(Path(__file__).with_name("served.py")),
            artifacts={"model": str(folder), **code},
            signature=signature,
            pip_requirements=[f"{name}=={metadata.version(name)}" for name in REQUIREMENTS],
        )


def _signature(classes: list[str]) -> ModelSignature:
    probabilities = [ColSpec("double", f"p_{name}") for name in classes]
    inputs = Schema([ColSpec("string", "image")])
    outputs = Schema([ColSpec("string", "label"), ColSpec("double", "confidence"), *probabilities])
    return ModelSignature(inputs, outputs)
