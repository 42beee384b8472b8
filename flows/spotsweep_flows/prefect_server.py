"""Which Prefect server flows report to: the user's, or one of our own."""

import gc
import os
import socket
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

from spotsweep.errors import SweepError
from spotsweep.home import home
from spotsweep.passwords import without_password
from spotsweep_flows.services import service

QUIET = {
    "DO_NOT_TRACK": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_TELEMETRY_ENABLE_RESOURCE_METRICS": "false",
    "PREFECT_LOGGING_LEVEL": "CRITICAL",
    "PREFECT_LOGGING_INTERNAL_LEVEL": "CRITICAL",
}
BOOT_SECONDS = 300


@contextmanager
def prefect_api(kind: str = "prefect") -> Iterator[str]:
    """The URL of the API. A server of our own boots in the background. Enter it before importing Prefect."""
    os.environ.update(QUIET | os.environ)
    if url := os.environ.get("PREFECT_API_URL"):
        yield url
    else:
        os.environ.setdefault("PREFECT_HOME", str(home("prefect-client")))
        with service(kind, home(kind)) as url:
            yield f"{url}/api"


@contextmanager
def reporting_to(url: str) -> Iterator[None]:
    from prefect import get_client
    from prefect.events.worker import EventsWorker
    from prefect.settings import PREFECT_API_URL, temporary_settings

    with temporary_settings({PREFECT_API_URL: url}):
        if url == os.environ.get("PREFECT_API_URL"):
            with get_client(sync_client=True) as client:
                if error := client.api_healthcheck():
                    raise SweepError(f"PREFECT_API_URL: {without_password(url)} does not answer ({error}).")
        else:
            _await_boot(url)
        yield
        EventsWorker.drain_all(timeout=5)


def _await_boot(url: str) -> None:
    try:
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{url}/health", timeout=BOOT_SECONDS).close()
    except OSError as error:
        raise SweepError(f"Prefect's server did not start ({error}). See server.log under {home()}.") from None


def serve_prefect(folder: Path, listener: int, *, schedules: bool) -> None:
    """Without `schedules` it only records runs, which is much quicker to boot."""
    connection = socket.socket(fileno=listener)
    for name in [name for name in os.environ if name.startswith("PREFECT_") and name not in QUIET]:
        del os.environ[name]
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
