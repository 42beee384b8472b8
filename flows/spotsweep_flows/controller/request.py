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
from spotsweep_flows.access.presence import register_controller
from spotsweep_flows.access.sweeps import Pointer, read_pointer, results_folder
from spotsweep_flows.backends.base import Backend, Connection
from spotsweep_flows.inputs import Inputs
from spotsweep_flows.ui.console import say


@dataclass(frozen=True)
class RunRequest:
    """Says which sweep a run is to train, on which backend, and in which folder."""

    inputs: Inputs
    backend: Backend
    folder: Path  # The sweep folder; or, when that is in S3, where its results are copied.
    address: str | None = None  # The sweep's s3:// address. Unless it is given, a cloud sweep gets a new one.
    promote: bool = False  # Whether the model may become MLflow's champion.
    started: float = field(default_factory=time.time)  # A cancel from then on is meant for this run.

    @classmethod
    def of(cls, inputs: Inputs, backend: Backend, out: str | None, promote: bool = False) -> Self:
        """Make a request from what `--out` takes: a folder, an s3:// address, or nothing."""
        if not out:
            return cls(inputs, backend, _default_folder(inputs.config.name, backend), promote=promote)
        if not out.startswith("s3://"):
            return cls(inputs, backend, Path(out), promote=promote)
        if not backend.takes_s3_folders:
            raise BadInput(f"--out: a {backend.name} sweep needs a local folder. Add --on aws, or give one.")
        return cls(inputs, backend, results_folder(out), out.rstrip("/"), promote)

    @cached_property
    def results(self) -> FolderStore:
        """The local `folder`, as a store."""
        return FolderStore(self.folder)

    def check_folder(self) -> None:
        """Raise if the local folder has been moved or deleted."""
        check_in_place(self.folder)

    @contextmanager
    def connect(self, lock: int) -> Iterator[Connection]:
        """Connect to the backend. If the sweep lives in S3, leave a pointer to it in the local folder."""
        existing = _existing_sweep(self.folder)
        address = self.address or (existing.url if existing else None)
        if existing and existing.on != _recorded_name(self.backend, address):
            raise Refused(f"{self.folder} holds a sweep that runs --on {existing.on}. Choose another --out.")
        if existing and existing.url not in (None, address):
            raise Refused(f"{self.folder} holds the results of {existing.url}. Work in another folder.")
        with self.backend.connect(self.inputs, self.results, address, lock) as connection:
            if connection.store is not self.results:
                register_controller(connection.store, self.results)
                Pointer(self.backend.name, connection.store.url, connection.region).save(self.results)
                say(f"The sweep lives in {connection.store.url}")
            yield connection


def _existing_sweep(folder: Path) -> Pointer | None:
    """Return the backend and the address of the sweep that the folder already holds, if it holds one."""
    store = FolderStore(folder)
    if pointer := read_pointer(store):
        return pointer
    return Pointer("local", None, None) if holds_sweep(store) else None


def _recorded_name(backend: Backend, address: str | None) -> str:
    """Return the backend name that `_existing_sweep` would give for a sweep that this backend had run."""
    if address:
        return backend.name
    return backend.resume_family or backend.name


def _default_folder(name: str, backend: Backend) -> Path:
    """Return runs/<name>, or runs/<name>-<backend> if the first holds another backend's sweep, such as a rehearsal."""
    usual = Path("runs", name)
    alternative = Path("runs", f"{name}-{backend.name}")
    existing = _existing_sweep(usual)
    is_taken = existing is not None and existing.on != _recorded_name(backend, None)
    return alternative if is_taken or alternative.exists() else usual
