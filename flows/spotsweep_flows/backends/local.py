"""Running a sweep on this computer."""

import json
import os
import subprocess
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from spotsweep.errors import SweepError
from spotsweep.preflight.dry_run import in_a_new_interpreter
from spotsweep.state import keys
from spotsweep.state.claims import Claims
from spotsweep.state.sweep import Sweep
from spotsweep.store import FolderStore
from spotsweep.worker import local
from spotsweep_flows.backends.base import Backend, Connection, Steps

if TYPE_CHECKING:
    from spotsweep_flows.inputs import Inputs


class LocalBackend(Backend):
    """Runs a sweep's workers on this computer, and stores the sweep in a local folder."""

    name = "local"
    takes_s3_folders = False
    refuses_broken_models = False

    @contextmanager
    def connect(self, inputs: "Inputs", folder: FolderStore, address: str | None, lock: int) -> Iterator[Connection]:
        libraries = ["timm"] if any(recipe.model.timm_name for recipe in inputs.file_spec.corners) else []
        with closing(MachineProcess(libraries, lock)) as process:
            start_fleet = partial(LocalFleet, process, inputs)
            yield Connection(store=folder, start_fleet=start_fleet, launch_dry_run=process.dry_run)


class MachineProcess:
    """Runs `spotsweep.worker.local` in a child process, which starts early to import torch while the data is prepared.

    The child stops if this process dies, and holds the folder's `lock` until it has stopped.
    """

    def __init__(self, libraries: list[str], lock: int) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", local.__name__, *libraries],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            pass_fds=[lock],
        )
        assert self._process.stdin and self._process.stdout
        self._requests = self._process.stdin
        self._replies = self._process.stdout

    def dry_run(self, folder: Path) -> int:
        if sys.platform != "linux":  # Elsewhere, a fork is not safe.
            return in_a_new_interpreter(folder)
        self.send(str(folder))
        return self.receive(advice="Check that `import torch` works.")["exit_code"]

    def send(self, message: object) -> None:
        with suppress(BrokenPipeError):
            os.write(self._requests.fileno(), json.dumps(message).encode() + b"\n")

    def receive(self, advice: str) -> dict[str, Any]:
        """Return the child's next reply. If the child has died, raise an error whose message ends with `advice`."""
        if not (line := self._replies.readline()):
            raise SweepError(f"The workers ended with code {self._process.wait()}. {advice}")
        reply = json.loads(line)
        if "error" in reply:
            raise SweepError(reply["error"], exit_code=reply["exit_code"])
        return reply

    def wait(self) -> None:
        self._process.wait()

    def close(self, grace_seconds: float = 0) -> None:
        """Ask the child to stop, and kill it once `grace_seconds` have passed."""
        self._requests.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(grace_seconds)
        self._process.kill()
        self._process.wait()


class LocalFleet:
    """Uses this computer as a sweep's only machine. Training starts as soon as the fleet is made."""

    def __init__(self, process: MachineProcess, inputs: "Inputs", sweep: Sweep) -> None:
        name = f"local-{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}"
        self._process = process
        self._log = f"{sweep.store.url}/{keys.log(name)}"
        self._wrap_up_at = time.time() + sweep.spec.config.search.max_seconds
        self._is_working = bool(sweep.pending()) and not sweep.is_cancelled()
        if self._is_working:
            Claims(sweep.store).end_all_holders()
            process.send([sweep.store.url, name, str(inputs.data.dataset.folder), self._wrap_up_at, inputs.storage_url])
        else:
            process.close()

    def preparations(self) -> Steps:
        return {}

    def supervisors(self) -> Steps:
        return {"this computer": self._wait} if self._is_working else {}

    def _wait(self) -> None:
        self._process.wait()
        self._is_working = False
        self._process.receive(advice=f"See {self._log}.")

    def stop(self) -> None:
        self._process.close(local.GRACE_SECONDS + 0.8)

    def is_out_of_budget(self) -> bool:
        return time.time() >= self._wrap_up_at
