"""A Prefect server of our own, which `shared.service` starts."""

import gc
import os
import socket
from importlib.metadata import version
from pathlib import Path

NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_TELEMETRY_ENABLE_RESOURCE_METRICS": "false",
}


def serve_prefect(folder: Path, listener: int, *, schedules: bool) -> None:
    """Serve Prefect on the socket `listener`. Without `schedules` it only records runs, and boots much sooner."""
    connection = socket.socket(fileno=listener)
    _configure(folder, port=connection.getsockname()[1])
    migrated = folder / f"migrated-{version('prefect')}"
    os.environ["PREFECT_API_DATABASE_MIGRATE_ON_START"] = str(not migrated.exists())
    if not any(folder.glob("migrated-*")):  # Any database here was left half made by a server that was killed.
        for file in folder.glob("prefect.db*"):
            file.unlink()
    gc.disable()  # Otherwise much of the boot would go to garbage collection among what the imports have just made.
    import uvicorn
    from prefect.server.api.server import create_app

    async def on_started() -> None:
        migrated.touch()

    config = uvicorn.Config(create_app(ephemeral=not schedules), log_level="warning", callback_notify=on_started)
    gc.freeze()
    gc.enable()
    uvicorn.Server(config).run([connection])


def _configure(folder: Path, port: int) -> None:
    """Replace the user's Prefect settings in the environment with the server's own."""
    for name in list(os.environ):
        if name.startswith("PREFECT_"):
            del os.environ[name]
    os.environ.update(NO_TELEMETRY, PREFECT_LOGGING_LEVEL="ERROR")
    # If leases were in memory, a restart would lose that of a scheduled run, and its schedule could never run again.
    os.environ["PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE"] = "prefect.server.concurrency.lease_storage.filesystem"
    os.environ["PREFECT_HOME"] = str(folder)
    os.environ["PREFECT_UI_API_URL"] = f"http://127.0.0.1:{port}/api"
    os.environ["PREFECT_UI_STATIC_DIRECTORY"] = str(folder / "ui")
    os.environ["PREFECT_API_BLOCKS_REGISTER_ON_START"] = "false"
