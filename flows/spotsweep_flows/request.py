"""What a run was asked to do, and where: the sweep's folder and its machines."""

import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Self

from spotsweep.errors import BadInput
from spotsweep.store import FolderStore, Store
from spotsweep_flows.computer import ThisComputer
from spotsweep_flows.console import say
from spotsweep_flows.inputs import Inputs
from spotsweep_flows.lock import Refused, check_in_place
from spotsweep_flows.machines import Machines
from spotsweep_flows.places import Pointer, read_pointer, results_folder
from spotsweep_flows.presence import announce
from spotsweep_flows.targets import ON_EC2, On


@dataclass(frozen=True)
class Request:
    inputs: Inputs
    folder: Path  # The sweep folder; or, when that is in S3, where its results are copied.
    address: str | None = None  # In S3. Unless given, a cloud sweep gets a new one.
    interrupt: int = 0
    promote: bool = False
    started: float = field(default_factory=time.time)  # A cancel from then on is meant for this run.

    @classmethod
    def of(cls, inputs: Inputs, out: str | None, interrupt: int = 0, promote: bool = False) -> Self:
        if interrupt and inputs.on != "moto":
            raise BadInput("--interrupt reclaims pretend instances. Add --on moto.")
        if not out or not out.startswith("s3://"):
            return cls(inputs, Path(out) if out else _default_folder(inputs), None, interrupt, promote)
        if inputs.on == "local":
            raise BadInput("--out: a local sweep needs a local folder. Add --on aws, or give one.")
        return cls(inputs, results_folder(out), out.rstrip("/"), interrupt, promote)

    @cached_property
    def results(self) -> FolderStore:
        return FolderStore(self.folder)

    def check_folder(self) -> None:
        check_in_place(self.folder)

    def open(self, lock: int, resources: ExitStack) -> tuple[Store, Machines]:
        inputs, (held_on, held_address) = self.inputs, _holdings(self.folder)
        address = self.address or held_address
        if held_on not in (None, _held_as(inputs.on, address)) or held_address not in (None, address):
            raise Refused(f"{self.folder} holds a sweep that runs --on {held_on}. Choose another --out.")
        if address or inputs.on in ON_EC2:
            return self._open_in_s3(address, resources)
        return self.results, ThisComputer(inputs, lock) if inputs.on == "local" else _cluster(inputs)

    def _open_in_s3(self, address: str | None, resources: ExitStack) -> tuple[Store, Machines]:
        from spotsweep_aws.s3 import S3Store
        from spotsweep_flows.accounts import account
        from spotsweep_flows.cloud import Instances

        on, cloud = self.inputs.on, self.inputs.config.cloud
        aws = resources.enter_context(account(on, cloud.region, cloud.stack, self.interrupt))
        if on == "ray":
            address, machines = str(address), _cluster(self.inputs)
        else:
            machines = Instances(aws, self.inputs)
            address = machines.address(address)
        store = S3Store(address, aws)
        announce(store, self.results)
        Pointer(on, address, aws.session.region_name).save(self.results)
        say(f"The sweep lives in {address}")
        return store, machines


def _cluster(inputs: Inputs) -> Machines:
    from spotsweep_flows.cluster import Cluster

    return Cluster(inputs)


def _holdings(folder: Path) -> tuple[str | None, str | None]:
    """Where the sweep that a folder already holds runs, and its address if it lives in S3."""
    store = FolderStore(folder)
    if pointer := read_pointer(store):
        return pointer.on, pointer.url
    return "local" if store.get("sweep.json") else None, None


def _held_as(on: On, address: str | None) -> str:
    """A sweep on a disk can pass between this computer and Ray."""
    return on if address or on in ON_EC2 else "local"


def _default_folder(inputs: Inputs) -> Path:
    """runs/<name>, unless that holds the sweep as it ran somewhere else, such as its rehearsal."""
    usual, other = (Path("runs", inputs.config.name + suffix) for suffix in ("", f"-{inputs.on}"))
    is_taken = _holdings(usual)[0] not in (None, _held_as(inputs.on, None))
    return other if is_taken or other.exists() else usual
