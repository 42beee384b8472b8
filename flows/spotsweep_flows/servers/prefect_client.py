"""Which Prefect server flows report to: the user's, or one of our own. Prefect reads its settings when imported."""

import os
import sys
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from spotsweep.errors import SweepError, first_line
from spotsweep.filesystem import home
from spotsweep_flows.servers.prefect_server import NO_TELEMETRY
from spotsweep_flows.servers.shared import service

BOOT_SECONDS = 300


def quieten_prefect() -> None:
    """Silence Prefect's logging. Only commands call this: a program that uses the Python API keeps its own setup."""
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    os.environ.setdefault("PREFECT_LOGGING_INTERNAL_LEVEL", "CRITICAL")
    if not os.environ.get("PREFECT_API_URL"):
        os.environ.setdefault("PREFECT_HOME", str(home("prefect-client")))


@contextmanager
def prefect_api(kind: str = "prefect") -> Iterator[str]:
    """Yield the URL of Prefect's API. Unless the user has set one, a server of our own boots in the background."""
    os.environ.update(NO_TELEMETRY | os.environ)
    if url := os.environ.get("PREFECT_API_URL"):
        yield url
        return
    _bypass_proxies()
    with service(kind, home(kind)) as url:
        yield f"{url}/api"


@contextmanager
def reporting_to(url: str) -> Iterator[None]:
    """Make the block's flows report to this server, and send their queued events and logs when the block ends."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker
    from prefect.settings import PREFECT_API_URL, temporary_settings

    with temporary_settings({PREFECT_API_URL: url}):
        if url == os.environ.get("PREFECT_API_URL"):
            _check_answers(url)
        else:
            _await_boot(url)
        try:
            yield
        finally:
            with ThreadPoolExecutor(2) as threads:  # In a notebook's thread, `drain_all` would only return a coroutine.
                for queue in (EventsWorker, APILogWorker):
                    threads.submit(queue.drain_all, timeout=1 if sys.exception() else 5)


def _bypass_proxies() -> None:
    """Exempt loopback from the proxies, which Prefect's client would otherwise use even for that.

    Setting any proxy variable hides macOS's system proxies, so those are copied into the environment too.
    """
    proxies = urllib.request.getproxies()
    exempt_hosts = proxies.get("no", "").split(",")
    if proxies and "*" not in exempt_hosts and "127.0.0.1" not in exempt_hosts:
        proxies["no"] = f"{proxies.get('no', '')},127.0.0.1".lstrip(",")
        os.environ.update({f"{scheme}_proxy": value for scheme, value in proxies.items()})


def _check_answers(url: str) -> None:
    from prefect import get_client

    try:
        with get_client(sync_client=True) as client:
            client.read_flow_runs(limit=1)  # Unlike its health check, this needs the login.
    except Exception as error:
        response = getattr(error, "response", None)
        is_refused = getattr(response, "status_code", None) in (401, 403)
        advice = "Set PREFECT_API_KEY or PREFECT_API_AUTH_STRING." if is_refused else "Start it, or unset the variable."
        raise SweepError(f"PREFECT_API_URL: {url} does not answer ({first_line(error)}). {advice}") from None


def _await_boot(url: str) -> None:
    try:
        urllib.request.urlopen(f"{url}/health", timeout=BOOT_SECONDS).close()
    except OSError as error:
        raise SweepError(f"Prefect's server did not start ({error}). See server.log under {home()}.") from None
