"""This computer as a sweep's machine."""

import json
import os
import subprocess
import sys
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

from spotsweep.errors import SweepError
from spotsweep.search import local
from spotsweep.search.claims import Claims
from spotsweep.search.dry_run import in_a_new_interpreter
from spotsweep.sweep import Sweep
from spotsweep_flows.inputs import Inputs
from spotsweep_flows.machines import Tasks


class ThisComputer:
    """Its process imports torch while the data is prepared. It stops if we die, and holds the `lock` until it has."""

    def __init__(self, inputs: Inputs, lock: int) -> None:
        libraries = ["timm"] if any(recipe.model.timm_name for recipe in inputs.spec.corners) else []
        command, pipe = [sys.executable, "-P", "-m", local.__name__, *libraries], subprocess.PIPE
        self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, pass_fds=[lock])
        assert self._process.stdin and self._process.stdout
        self._inputs, self._orders, self._replies = inputs, self._process.stdin, self._process.stdout
        self._is_working = False
        self._advice = "Check that `import torch` works."

    def dry_run(self, folder: Path) -> int:
        if sys.platform != "linux":  # Where a fork is not safe.
            return in_a_new_interpreter(folder)
        self._send(str(folder))
        return self._receive()["exit_code"]

    def start(self, sweep: Sweep) -> None:
        self._wrap_up_at = wrap_up_at = time.time() + sweep.spec.config.search.max_seconds
        if not sweep.pending() or sweep.is_cancelled():
            self.stop()
            return
        Claims(sweep.store).end_all_holders()
        name = f"local-{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}"
        orders = [sweep.store.url, name, str(self._inputs.data.dataset.folder), wrap_up_at, self._inputs.storage_url]
        self._send(orders)
        self._is_working = True
        self._advice = f"See {sweep.store.url}/logs/{name}.log."

    def _send(self, message: object) -> None:
        with suppress(BrokenPipeError):
            os.write(self._orders.fileno(), json.dumps(message).encode() + b"\n")

    def _receive(self) -> dict[str, Any]:
        if not (line := self._replies.readline()):
            raise SweepError(f"The workers ended with code {self._process.wait()}. {self._advice}")
        if "error" in (reply := json.loads(line)):
            raise SweepError(reply["error"], exit_code=reply["exit_code"])
        return reply

    def preparations(self) -> Tasks:
        return {}

    def supervisors(self) -> Tasks:
        return {"this computer": self._wait} if self._is_working else {}

    def _wait(self) -> None:
        self._process.wait()
        self._is_working = False
        self._receive()

    def stop(self) -> None:
        self._orders.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(local.GRACE_SECONDS + 0.8 if self._is_working else 0)
        self._process.kill()
        self._process.wait()

    def is_out_of_budget(self) -> bool:
        return time.time() >= self._wrap_up_at

    def spending(self) -> None:
        return None
