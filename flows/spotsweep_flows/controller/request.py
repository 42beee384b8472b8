"""What a run was asked to do, and where: the sweep's folder and its backend."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Self

from spotsweep.errors import BadInput
from spotsweep.state.sweep import holds_sweep
from spotsweep.store import FolderStore
from spotsweep_flows.access.lock import Refused, check_in_place
from spotsweep_flows.access.presence import announce
from spotsweep_flows.access.sweeps import Pointer, read_pointer, results_folder
from spotsweep_flows.backends.base import Backend, Connection
from spotsweep_flows.inputs import Inputs
from spotsweep_flows.ui.console import say


@dataclass(frozen=True)
class RunRequest:
    inputs: Inputs
    backend: Backend
    folder: Path  # The sweep folder; or, when that is in S3, where its results are copied.
    address: str | None = None  # In S3. Unless it is given, a cloud sweep gets a new one.
    promote: bool = False
    started: float = field(default_factory=time.time)  # A cancel from then on is meant for this run.

    @classmethod
    def of(cls, inputs: Inputs, backend: Backend, out: str | None, promote: bool = False) -> Self:
        """`out` is what `--out` takes: a folder, an s3:// address, or nothing."""
        if not out:
            return cls(inputs, backend, _default_folder(inputs.config.name, backend), promote=promote)
        if not out.startswith("s3://"):
            return cls(inputs, backend, Path(out), promote=promote)
        if not backend.takes_s3_folders:
            raise BadInput(f"--out: a {backend.name} sweep needs a local folder. Add --on aws, or give one.")
        return cls(inputs, backend, results_folder(out), out.rstrip("/"), promote)

    @cached_property
    def results(self) -> FolderStore:
        return FolderStore(self.folder)

    def check_folder(self) -> None:
        check_in_place(self.folder)

    @contextmanager
    def connect(self, lock: int) -> Iterator[Connection]:
        """Connect to the backend. If the sweep lives in S3, leave a pointer to it in the local folder."""
        held = _held_sweep(self.folder)
        address = self.address or (held.url if held else None)
        if held and (held.on != _recorded_name(self.backend, address) or held.url not in (None, address)):
            raise Refused(f"{self.folder} holds a sweep that runs --on {held.on}. Choose another --out.")
        with self.backend.connect(self.inputs, self.results, address, lock) as connection:
            if connection.store is not self.results:
                announce(connection.store, self.results)
                Pointer(self.backend.name, connection.store.url, connection.region).save(self.results)
                say(f"The sweep lives in {connection.store.url}")
            yield connection


def _held_sweep(folder: Path) -> Pointer | None:
    """Where the sweep that a folder already holds runs, if it holds one."""
    store = FolderStore(folder)
    return read_pointer(store) or (Pointer("local", None, None) if holds_sweep(store) else None)


def _recorded_name(backend: Backend, address: str | None) -> str:
    return backend.name if address else backend.disk_name or backend.name


def _default_folder(name: str, backend: Backend) -> Path:
    """runs/<name>, unless that holds the sweep as it ran somewhere else, such as its rehearsal."""
    usual = Path("runs", name)
    other = Path("runs", f"{name}-{backend.name}")
    held = _held_sweep(usual)
    is_taken = held is not None and held.on != _recorded_name(backend, None)
    return other if is_taken or other.exists() else usual
