"""Servers on loopback that commands share, and that end with the last of them, even if that one is killed.

Only a rehearsal with a detached sweep goes on for longer.
"""

import math
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from spotsweep.filesystem import holding, is_held

DETACHED = "detached"  # This file asks the rehearsal to go on until no sweep is left for its function.


@contextmanager
def service(kind: str, folder: Path) -> Iterator[str]:
    """Start the server unless it is running, and yield its URL. It accepts at once, and answers when it has booted."""
    folder.mkdir(parents=True, exist_ok=True)
    process = None
    try:
        with holding(folder / "users.lock", shared=True):
            with holding(folder / "start.lock"):
                with suppress(BlockingIOError), holding(folder / "alive.lock", wait=False) as alive:
                    process = _start(kind, folder, alive)
                url = (folder / "url").read_text()
            yield url
    finally:
        if process:
            with suppress(subprocess.TimeoutExpired):  # Another command is still using it.
                process.wait(0.5)


def up_since(folder: Path) -> float:
    """Return the time at which the server started, or infinity if none is running."""
    with holding(folder / "start.lock"):  # Otherwise testing alive.lock could keep another command from starting it.
        return (folder / "url").stat().st_mtime if is_held(folder / "alive.lock") else math.inf


def outlive_users(folder: Path) -> None:
    (folder / DETACHED).touch()


def _start(kind: str, folder: Path, alive: int) -> subprocess.Popen[bytes]:
    with socket.create_server(("127.0.0.1", 0), backlog=128) as listener, (folder / "server.log").open("w") as log:
        (folder / DETACHED).unlink(missing_ok=True)
        (folder / "url").write_text(f"http://127.0.0.1:{listener.getsockname()[1]}")
        return subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, kind, str(folder), str(listener.fileno())],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            cwd=folder,
            pass_fds=[listener.fileno(), alive],
            start_new_session=True,  # Ctrl-C must not reach it while the command still needs it.
        )


def _end_when_unused(folder: Path, is_busy: Callable[[], bool] = lambda: False) -> None:
    """Kill the server's process group as soon as no command holds users.lock, and it has no detached sweep."""
    while True:
        with holding(folder / "users.lock"):
            if not ((folder / DETACHED).exists() and is_busy()):
                os.killpg(0, signal.SIGKILL)
        time.sleep(1)


def _serve_rehearsal(folder: Path, listener: int) -> None:
    from spotsweep_aws.rehearsal.server import start
    from spotsweep_worker.function import handle

    rehearsal = start(folder, listener, [sys.executable, "-P", "-u", "-m", "spotsweep_worker"], handle)
    _end_when_unused(folder, rehearsal.has_scheduled_runs)


def main(kind: str, folder: Path, listener: int) -> None:
    if kind == "moto":
        _serve_rehearsal(folder, listener)
    else:
        threading.Thread(target=_end_when_unused, args=[folder], daemon=True).start()
        from spotsweep_flows.servers.prefect_server import serve_prefect

        serve_prefect(folder, listener, schedules=kind == "prefect-schedules")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))
