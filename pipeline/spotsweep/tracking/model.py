"""Packing a sweep's model for MLflow, and registering it once."""

import json
import warnings
from importlib.metadata import version
from pathlib import Path

import mlflow.pyfunc
from mlflow import MlflowClient
from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException
from mlflow.models import ModelSignature
from mlflow.types import ColSpec, Schema

from spotsweep.store import on_disk

PACKAGE = Path(__file__).parent.parent
CARRIED = {"decode": PACKAGE / "data" / "decode.py", "classifier": PACKAGE / "serving" / "classifier.py"}
REQUIREMENTS = ("mlflow", "numpy", "onnxruntime", "pandas", "pillow", "pillow-heif")
IDENTITY_TAG = "spotsweep.model"


def registered_versions(client: MlflowClient, run_id: str) -> list[ModelVersion]:
    """Those that spotsweep has registered from a run."""
    return [each for each in client.search_model_versions(f"run_id = '{run_id}'") if IDENTITY_TAG in each.tags]


def register_model(client: MlflowClient, run_id: str, name: str, identity: str, files: dict[str, bytes]) -> str:
    """The URI of the registered version that has this identity. `files` are those under `model/`."""
    for known in registered_versions(client, run_id):
        if known.name == name and known.tags[IDENTITY_TAG] == identity:
            return f"models:/{name}/{known.version}"
    with on_disk(files) as folder:
        _save(folder / "model", folder / "packed")
        client.log_artifacts(run_id, str(folder / "packed"), path := f"model-{identity[:8]}")
    try:
        client.create_registered_model(name)
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise
    source = f"{client.get_run(run_id).info.artifact_uri}/{path}"
    return f"models:/{name}/{client.create_model_version(name, source, run_id, {IDENTITY_TAG: identity}).version}"


def _save(folder: Path, target: Path) -> None:
    classes = json.loads((folder / "model.json").read_bytes())["classes"]
    numbers = (ColSpec("double", name) for name in ["confidence", *(f"p_{each}" for each in classes)])
    signature = ModelSignature(Schema([ColSpec("string", "image")]), Schema([ColSpec("string", "label"), *numbers]))
    with warnings.catch_warnings(action="ignore"):
        mlflow.pyfunc.save_model(
            str(target),
            python_model=str(Path(__file__).with_name("served.py")),
            artifacts={"model": str(folder), **{name: str(path) for name, path in CARRIED.items()}},
            signature=signature,
            pip_requirements=[f"{name}=={version(name)}" for name in REQUIREMENTS],
        )
