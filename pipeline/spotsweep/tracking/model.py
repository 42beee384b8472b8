"""Packing a sweep's model for MLflow, and registering it once."""

import json
import tempfile
import warnings
from importlib.metadata import version
from pathlib import Path

import mlflow.pyfunc
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException
from mlflow.models import ModelSignature
from mlflow.types import ColSpec, Schema

PACKAGE = Path(__file__).parent.parent
CARRIED = {"decode": PACKAGE / "data" / "decode.py", "classifier": PACKAGE / "evaluation" / "classifier.py"}
REQUIREMENTS = ("mlflow", "numpy", "onnxruntime", "pandas", "pillow", "pillow-heif")


def register_model(client: MlflowClient, run_id: str, name: str, identity: str, folder: Path) -> str:
    """The URI of the registered version that has this identity."""
    for known in client.search_model_versions(f"run_id = '{run_id}'"):
        if known.name == name and known.tags.get("spotsweep.model") == identity:
            return f"models:/{name}/{known.version}"
    with tempfile.TemporaryDirectory() as scratch:
        _save(folder, Path(scratch, "model"))
        client.log_artifacts(run_id, str(Path(scratch, "model")), path := f"model-{identity[:8]}")
    if not _has_model(client, name):
        client.create_registered_model(name)
    source = f"{client.get_run(run_id).info.artifact_uri}/{path}"
    return f"models:/{name}/{client.create_model_version(name, source, run_id, {'spotsweep.model': identity}).version}"


def _has_model(client: MlflowClient, name: str) -> bool:
    try:
        client.get_registered_model(name)
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        return False
    return True


def _save(folder: Path, target: Path) -> None:
    classes = json.loads((folder / "model.json").read_bytes())["classes"]
    outputs = [
        ColSpec("string", "label"),
        *(ColSpec("double", name) for name in ["confidence", *(f"p_{c}" for c in classes)]),
    ]
    with warnings.catch_warnings(action="ignore"):
        mlflow.pyfunc.save_model(
            str(target),
            python_model=str(Path(__file__).with_name("served.py")),
            artifacts={"model": str(folder), **{name: str(path) for name, path in CARRIED.items()}},
            signature=ModelSignature(Schema([ColSpec("string", "image")]), Schema(list(outputs))),
            pip_requirements=[f"{name}=={version(name)}" for name in REQUIREMENTS],
        )
