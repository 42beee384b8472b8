"""`ui`: serving the MLflow UI."""

import os
import socket
import subprocess
import sys
from typing import Annotated

from cyclopts import Parameter, validators

from spotsweep.errors import SweepError, first_line
from spotsweep.filesystem import home
from spotsweep.tracking.server import connect, remember_ui_port, tracking_uri, ui_port
from spotsweep.tracking.views import experiments_url, latest_sweeps
from spotsweep_flows.ui.console import say, warn

SWEEPS_LISTED = 5

Port = Annotated[
    int | None,
    Parameter(help="By default the port that you used last, or 5050.", validator=validators.Number(gte=1, lte=65535)),
]


def ui(*, port: Port = None) -> None:
    if tracking_uri().startswith("http"):
        _print_links()
        return
    port = port or ui_port()
    _check_free(port)
    remember_ui_port(port)
    _print_links()
    _serve(port)


def _print_links() -> None:
    sweeps = _latest_sweeps()
    if not sweeps:
        say(f"MLflow is at {experiments_url()}")
    for name, url in sweeps:
        say(f"The runs of {name}: {url}")
    say("If MLflow shows its empty GenAI pages, choose Model training at the top left. The browser remembers that.")


def _latest_sweeps() -> list[tuple[str, str]]:
    client = connect()
    from mlflow.exceptions import MlflowException

    try:
        return latest_sweeps(client, SWEEPS_LISTED)
    except MlflowException as error:  # The user's own server may admit a browser, and not us.
        warn(f"MLflow's sweeps cannot be listed: {first_line(error)}")
        return []


def _check_free(port: int) -> None:
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError as error:
        raise SweepError(
            f"Port {port} cannot be used ({os.strerror(error.errno or 0)}). If `spotsweep ui` is already running, "
            f"open http://127.0.0.1:{port}. Otherwise choose another --port."
        ) from None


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
    raise SweepError(f"MLflow's server has ended. See {log_path}.")
