"""Packaging a sweep's model in MLflow's format."""

import base64
import io
import json
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path

import mlflow.pyfunc
import pandas as pd
from mlflow.models import Model, ModelSignature
from mlflow.types import ColSpec, Schema
from PIL import Image

from spotsweep.scoring.rules import Rule, load_rule
from spotsweep.store import on_disk

PACKAGE = Path(__file__).parent.parent
# The model includes these modules, so that it can be served where spotsweep is not installed.
BUNDLED_CODE = {
    "decode": PACKAGE / "data" / "decode.py",
    "classifier": PACKAGE / "serving" / "classifier.py",
    "rules": PACKAGE / "scoring" / "rules.py",
}
REQUIREMENTS = ("mlflow", "numpy", "onnxruntime", "pandas", "pillow", "pillow-heif")


@contextmanager
def packaged(files: dict[str, bytes], run_id: str, model_id: str | None) -> Iterator[str]:
    """Yield a folder that holds an MLflow model. `files` are the sweep's files under `model/`."""
    with on_disk(files) as folder:
        _save_pyfunc(folder / "model", folder / "packed", Model(run_id=run_id, model_id=model_id))
        yield str(folder / "packed")


def _save_pyfunc(folder: Path, target: Path, model: Model) -> None:
    signature = _signature(load_rule(json.loads((folder / "model.json").read_bytes())))
    code = {name: str(path) for name, path in BUNDLED_CODE.items()}
    with warnings.catch_warnings(action="ignore"):
        mlflow.pyfunc.save_model(
            str(target),
            mlflow_model=model,
            python_model=str(Path(__file__).with_name("served.py")),
            artifacts={"model": str(folder), **code},
            signature=signature,
            input_example=_input_example(),
            pip_requirements=[f"{name}=={metadata.version(name)}" for name in REQUIREMENTS],
        )


def _signature(rule: Rule) -> ModelSignature:
    outputs = [ColSpec(rule.LABEL_TYPE if name == "label" else "double", name) for name in rule.columns]
    return ModelSignature(Schema([ColSpec("string", "image")]), Schema([*outputs]))


def _input_example() -> pd.DataFrame:
    """Return a plain grey image. One of the user's would go wherever the model goes."""
    file = io.BytesIO()
    Image.new("RGB", (8, 8), "grey").save(file, "PNG")
    return pd.DataFrame({"image": [base64.b64encode(file.getvalue()).decode()]})
