"""A Prefect server of our own, as `services` runs it."""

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
    """Without `schedules` it only records runs, which is much quicker to boot."""
    connection = socket.socket(fileno=listener)
    for name in [name for name in os.environ if name.startswith("PREFECT_")]:
        del os.environ[name]
    os.environ.update(NO_TELEMETRY, PREFECT_LOGGING_LEVEL="ERROR")
    # In memory, a restart would lose a firing's lease, and with it the schedule's one slot for good.
    os.environ["PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE"] = "prefect.server.concurrency.lease_storage.filesystem"
    os.environ["PREFECT_HOME"] = str(folder)
    os.environ["PREFECT_UI_API_URL"] = f"http://127.0.0.1:{connection.getsockname()[1]}/api"
    os.environ["PREFECT_UI_STATIC_DIRECTORY"] = str(folder / "ui")
    os.environ["PREFECT_API_BLOCKS_REGISTER_ON_START"] = "false"
    migrated = folder / f"migrated-{version('prefect')}"
    os.environ["PREFECT_API_DATABASE_MIGRATE_ON_START"] = str(not migrated.exists())
    if not any(folder.glob("migrated-*")):  # A database that is there was killed while it was being made.
        for file in folder.glob("prefect.db*"):
            file.unlink()
    gc.disable()  # Much of the boot would go to looking for garbage among what imports have just made.
    import uvicorn
    from prefect.server.api.server import create_app

    async def on_started() -> None:
        migrated.touch()

    config = uvicorn.Config(create_app(ephemeral=not schedules), log_level="warning", callback_notify=on_started)
    gc.freeze()
    gc.enable()
    uvicorn.Server(config).run([connection])
