"""This computer as a sweep's machine. It is a process of its own, which imports torch while the data is prepared."""

import gc
import json
import os
import select
import signal
import subprocess
import sys
import time
import uuid
from contextlib import suppress
from functools import partial
from pathlib import Path

from spotsweep.errors import SweepError, explain
from spotsweep.search.claims import Claims
from spotsweep.search.job import Job
from spotsweep.store import FolderStore
from spotsweep.sweep import Sweep

GRACE_SECONDS = 2.5


class LocalMachine:
    """It stops when its input closes, and so also when we die. It holds the folder's `lock` until it has."""

    def __init__(self, lock: int) -> None:
        command = [sys.executable, "-P", "-m", __name__]
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, pass_fds=[lock])
        self._name, self._started = f"local-{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}", False

    def start(self, sweep: Sweep, data: Path, storage_url: str | None) -> None:
        Claims(sweep.store).end_all_holders()
        wrap_up_at = time.time() + sweep.spec.config.search.max_seconds
        orders = [sweep.store.url, self._name, str(data), wrap_up_at, storage_url]
        assert self._process.stdin
        with suppress(BrokenPipeError):
            os.write(self._process.stdin.fileno(), json.dumps(orders).encode() + b"\n")
        self._started, self._log = True, f"{sweep.store.url}/logs/{self._name}.log"

    def wait(self) -> None:
        assert self._process.stdout
        self._process.wait()
        if not (line := self._process.stdout.readline()):
            raise SweepError(f"The workers ended with code {self._process.returncode}. See {self._log}.")
        if "error" in (reply := json.loads(line)):
            raise SweepError(reply["error"], exit_code=reply["exit_code"])

    def stop(self) -> None:
        assert self._process.stdin
        self._process.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(GRACE_SECONDS + 0.8 if self._started else 0)
        self._process.kill()
        self._process.wait()


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    gc.disable()  # Until the imports are done.
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    try:
        from spotsweep.search.machine import run_machine

        folder, name, data, wrap_up_at, storage_url = json.loads(sys.stdin.readline())
        store = FolderStore(folder)
        (store.root / "logs").mkdir(exist_ok=True)
        with (store.root / "logs" / f"{name}.log").open("a") as log:
            os.dup2(log.fileno(), sys.stdout.fileno())
            os.dup2(log.fileno(), sys.stderr.fileno())
        job = Job(
            open_store=partial(FolderStore, folder),
            machine=name,
            data=Path(data),
            disk=store.root,
            scratch=store.root / ".scratch",
            grace_seconds=GRACE_SECONDS,
            wrap_up_at=wrap_up_at,
            storage_url=storage_url,
        )
        run_machine(job, lambda: bool(select.select([sys.stdin], [], [], 0)[0] or store.get("cancel")))
        reply: dict[str, object] = {}
    except Exception as error:
        reply = {"error": explain(error), "exit_code": getattr(error, "exit_code", 1)}
    print(json.dumps(reply), file=replies, flush=True)
    os._exit(0)  # Tearing torch down takes most of a second.


if __name__ == "__main__":
    main()
