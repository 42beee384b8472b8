"""Choosing the backend: from `--on` for a run, and from its own records for a sweep that exists."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

from spotsweep.errors import BadInput
from spotsweep.state.result import Spending
from spotsweep.store import FolderStore, Store
from spotsweep_flows.access.accounts import AwsAccount, RehearsalAccount
from spotsweep_flows.access.sweeps import read_pointer
from spotsweep_flows.backends.base import Backend

BackendName = Literal["local", "moto", "aws", "ray"]


def get_backend(name: str, interruptions: int = 0) -> Backend:
    """Return the backend that `--on` names. Only that backend's libraries are imported."""
    if interruptions and name != "moto":
        raise BadInput("--interrupt simulates spot interruptions, which only a rehearsal can do. Add --on moto.")
    match name:
        case "local":
            from spotsweep_flows.backends.local import LocalBackend

            return LocalBackend(AwsAccount())
        case "ray":
            from spotsweep_flows.backends.ray import RayBackend

            return RayBackend(AwsAccount())
        case "aws" | "moto":
            from spotsweep_flows.backends.ec2 import Ec2Backend

            return Ec2Backend(RehearsalAccount(interruptions) if name == "moto" else AwsAccount())
    raise BadInput(f"There is no backend {name!r}. Choose from: local, moto, aws, ray.")


@dataclass(frozen=True)
class SweepLocation:
    """Says where a sweep's folder is, on a disk or in S3, and which backend the sweep runs on."""

    store: Store
    backend: Backend
    folder: FolderStore | None  # Where the user finds the results, if the sweep was given by its local folder.
    region: str | None = None

    def spending(self) -> Spending | None:
        return self.backend.spending(self.store)


@contextmanager
def open_sweep(address: str, on: str = "aws", *, writing: bool = False) -> Iterator[SweepLocation]:
    """Open a sweep that is given by its local folder or by its s3:// address.

    `on` says which account an s3:// address belongs to. A local folder records that in its pointer.
    """
    folder = None
    region = None
    if not address.startswith("s3://"):
        folder = FolderStore(address)
        pointer = read_pointer(folder)
        if not pointer or not pointer.url:
            yield SweepLocation(folder, get_backend("local"), folder)
            return
        address = pointer.url
        on = pointer.on
        region = pointer.region
    backend = get_backend(on)
    with backend.account.open_folder(address, region, writing=writing) as store:
        yield SweepLocation(store, backend, folder, region)
