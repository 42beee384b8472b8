"""`ui`: serving the MLflow UI."""

import os
import subprocess
import sys

from spotsweep.errors import SweepError
from spotsweep.filesystem import home
from spotsweep.tracking.server import TRAINING_VIEW, UI_PORT, connect, tracking_uri, ui_url


def ui(*, port: int = UI_PORT) -> None:
    print(f"MLflow is at {ui_url(port)}/#/experiments{TRAINING_VIEW}", flush=True)
    if not tracking_uri().startswith("http"):
        connect()
        _serve(port)


def _serve(port: int) -> None:
    """Run MLflow's server until Ctrl-C. Its output goes to a log file."""
    command = [sys.executable, "-P", "-m", "mlflow", "server", "--host=127.0.0.1", f"--port={port}", "--workers=1"]
    command.append("--uvicorn-opts=--log-level=warning")
    settings = {"MLFLOW_BACKEND_STORE_URI": tracking_uri(), "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    log_path = home("mlflow") / "ui.log"
    with (
        log_path.open("a") as log,
        subprocess.Popen(command, stdout=log, stderr=log, cwd=log_path.parent, env=os.environ | settings) as server,
    ):
        try:
            server.wait()
        except KeyboardInterrupt:
            server.terminate()
            server.wait()
            return
    raise SweepError(f"MLflow's server has ended. If the port is taken, choose another --port. See {log_path}.")
