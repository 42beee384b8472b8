"""`ui`."""

import os
import sys

from spotsweep.home import home
from spotsweep.tracking.server import TRAINING_VIEW, UI_PORT, connect, tracking_uri, ui_url


def ui(*, port: int = UI_PORT) -> None:
    # The process becomes MLflow's own server, unless the user has one.
    print(f"MLflow is at {ui_url(port)}/#/experiments{TRAINING_VIEW}", flush=True)
    if not tracking_uri().startswith("http"):
        connect()
        options = ["--host=127.0.0.1", f"--port={port}", "--workers=1", "--uvicorn-opts=--log-level=warning"]
        settings = {"MLFLOW_BACKEND_STORE_URI": tracking_uri(), "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
        os.chdir(home("mlflow"))
        os.execve(sys.executable, [sys.executable, "-P", "-m", "mlflow", "server", *options], os.environ | settings)
