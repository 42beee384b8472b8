"""Which MLflow a sweep is mirrored to."""

import logging
import os
import sqlite3
import warnings
from contextlib import closing
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

from spotsweep.filesystem import holding, home, replacing
from spotsweep.formatting import without_password
from spotsweep.hashing import digest

if TYPE_CHECKING:
    from mlflow import MlflowClient

UI_PORT = 5050  # macOS has a service of its own on MLflow's usual 5000.
ENVIRONMENT_DEFAULTS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_DISABLE_AGENT_HINT": "1",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_UV_AUTO_DETECT": "false",  # Otherwise a model is saved with the current folder's uv.lock.
    # The tracker retries through outages, so MLflow's own retries need only cover brief failures.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",
    "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "1",
}


# MLflow hides this warning of its own while it is imported, but another thread can undo that.
warnings.filterwarnings("ignore", module=r"mlflow\.types\.type_hints")


def uses_own_database() -> bool:
    """Return whether spotsweep uses its own MLflow database, because the user has named no other."""
    return not os.environ.get("MLFLOW_TRACKING_URI")


def tracking_uri() -> str:
    return f"sqlite:///{home('mlflow') / 'mlflow.db'}" if uses_own_database() else os.environ["MLFLOW_TRACKING_URI"]


def ui_port() -> int:
    """Return the port on which `spotsweep ui` last served."""
    file = home("mlflow") / "ui-port"
    return int(file.read_text()) if file.exists() else UI_PORT


def remember_ui_port(port: int) -> None:
    with replacing(home("mlflow") / "ui-port") as staged:
        staged.write_text(str(port))


def ui_url() -> str:
    uri = tracking_uri()
    return without_password(uri).rstrip("/") if uri.startswith("http") else f"http://127.0.0.1:{ui_port()}"


def connect() -> "MlflowClient":
    """Return a client. Call this before importing MLflow, because it first sets MLflow's environment variables."""
    os.environ.update(ENVIRONMENT_DEFAULTS | os.environ)
    from mlflow import MlflowClient

    logging.getLogger("alembic").setLevel(logging.ERROR)
    if uses_own_database():
        _migrate(home("mlflow") / "mlflow.db")
    return MlflowClient(tracking_uri(), registry_uri=os.environ.get("MLFLOW_REGISTRY_URI") or tracking_uri())


def artifact_location(experiment: str) -> str | None:
    """Return where a new experiment's artifacts go, or None to let a server choose.

    With a database and no server, MLflow would otherwise put them in the current folder.
    """
    if not tracking_uri().startswith(("sqlite", "postgresql", "mysql", "mssql")):
        return None
    folder = home("mlflow", "artifacts") / digest(experiment)
    return folder.as_uri()


def _migrate(database: Path) -> None:
    """Bring the database to the installed MLflow's schema.

    A copy is migrated, because a migration that is killed leaves its database unusable.
    """
    marker = database.with_name(f"migrated-{version('mlflow')}")
    with holding(database.with_suffix(".lock")):
        if marker.exists() and database.exists():
            return
        from mlflow.db import upgrade
        from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

        staging = database.with_name("migrating.db")
        staging.unlink(missing_ok=True)
        marker.unlink(missing_ok=True)
        with closing(sqlite3.connect(database)) as live, closing(sqlite3.connect(staging)) as copy:
            live.backup(copy)
            before = copy.execute("PRAGMA data_version").fetchall()
            upgrade([f"sqlite:///{staging}"], standalone_mode=False)
            # This makes the experiment called Default, whose files would otherwise go to the current folder.
            SqlAlchemyStore(f"sqlite:///{staging}", home("mlflow", "artifacts").as_uri()).engine.dispose()
            # A database that needed no migration is not overwritten, because others may be writing to it.
            if copy.execute("PRAGMA data_version").fetchall() != before:
                copy.backup(live)
        staging.unlink()
        marker.touch()
