"""Which MLflow a sweep is mirrored to."""

import logging
import os
import sqlite3
from contextlib import closing
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

from spotsweep.filesystem import holding, home
from spotsweep.formatting import without_password
from spotsweep.hashing import digest

if TYPE_CHECKING:
    from mlflow import MlflowClient

UI_PORT = 5050  # macOS has a service of its own on MLflow's usual 5000.
TRAINING_VIEW = "?workflowType=machine_learning"  # MLflow otherwise opens on its pages for language models.
DEFAULTS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_DISABLE_AGENT_HINT": "1",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_UV_AUTO_DETECT": "false",  # Or a model takes the lock file of the current folder for its own.
    # The tracker outlasts outages, so MLflow's own retries need only cover a moment's trouble.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",
    "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "1",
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
    if is_own():
        _migrate(home("mlflow") / "mlflow.db")
    return MlflowClient(tracking_uri(), registry_uri=os.environ.get("MLFLOW_REGISTRY_URI") or tracking_uri())


def _migrate(database: Path) -> None:
    """To this MLflow's schema. It is done on a copy, because a kill in a migration leaves a database unusable."""
    done = database.with_name(f"migrated-{version('mlflow')}")
    with holding(database.with_suffix(".lock")):
        if done.exists() and database.exists():
            return
        from mlflow.db import upgrade
        from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

        aside = database.with_name("migrating.db")
        aside.unlink(missing_ok=True)
        done.unlink(missing_ok=True)
        with closing(sqlite3.connect(database)) as live, closing(sqlite3.connect(aside)) as copy:
            live.backup(copy)
            before = copy.execute("PRAGMA data_version").fetchall()
            upgrade([f"sqlite:///{aside}"], standalone_mode=False)
            # This makes the experiment called Default, whose files would otherwise go to the current folder.
            SqlAlchemyStore(f"sqlite:///{aside}", home("mlflow", "artifacts").as_uri()).engine.dispose()
            if copy.execute("PRAGMA data_version").fetchall() != before:  # Otherwise others may be writing to it.
                copy.backup(live)
        aside.unlink()
        done.touch()


def artifact_location(experiment: str) -> str | None:
    """A server has its own. With a bare database, MLflow would use the current folder."""
    is_database = tracking_uri().startswith(("sqlite", "postgresql", "mysql", "mssql"))
    return (home("mlflow", "artifacts") / digest(experiment)).as_uri() if is_database else None
