"""Which MLflow a sweep is mirrored to."""

import logging
import os
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from spotsweep.hashing import digest
from spotsweep.home import home
from spotsweep.passwords import without_password

if TYPE_CHECKING:
    from mlflow import MlflowClient

UI_PORT = 5050  # macOS has a service of its own on MLflow's usual 5000.
TRAINING_VIEW = "?workflowType=machine_learning"  # MLflow otherwise opens on its pages for language models.
# The mirror tries again by itself, so MLflow's own four minutes of retries would only delay Ctrl-C.
DEFAULTS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_DISABLE_AGENT_HINT": "1",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
}


def is_own() -> bool:
    return not os.environ.get("MLFLOW_TRACKING_URI")


def tracking_uri() -> str:
    return f"sqlite:///{home('mlflow') / 'mlflow.db'}" if is_own() else os.environ["MLFLOW_TRACKING_URI"]


def ui_url(port: int = UI_PORT) -> str:
    uri = tracking_uri()
    return without_password(uri).rstrip("/") if uri.startswith("http") else f"http://127.0.0.1:{port}"


def connect() -> "MlflowClient":
    os.environ.update(DEFAULTS | os.environ)
    from mlflow import MlflowClient

    logging.getLogger("alembic").setLevel(logging.ERROR)
    if is_own() and not (database := home("mlflow") / "mlflow.db").exists():
        # Made aside, because a kill during its migrations would leave it unusable.
        with tempfile.TemporaryDirectory(dir=database.parent) as scratch, suppress(FileExistsError):
            _create_database(Path(scratch, database.name))
            database.hardlink_to(Path(scratch, database.name))
    return MlflowClient(tracking_uri(), registry_uri=os.environ.get("MLFLOW_REGISTRY_URI") or tracking_uri())


def _create_database(path: Path) -> None:
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    SqlAlchemyStore(f"sqlite:///{path}", home("mlflow", "artifacts").as_uri()).engine.dispose()


def artifact_location(experiment: str) -> str | None:
    """MLflow's own default is the current folder."""
    return (home("mlflow", "artifacts") / digest(experiment)).as_uri() if tracking_uri().startswith("sqlite") else None
