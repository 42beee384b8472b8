"""From what the user types for a sweep to its folder, wherever that lives."""

import json
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, get_args

from spotsweep.data.shelf import cache_folder
from spotsweep.errors import BadInput
from spotsweep.hashing import digest
from spotsweep.home import home
from spotsweep.store import FolderStore, Store
from spotsweep_flows.services import up_since
from spotsweep_flows.targets import ON_EC2, On, rehearsal_folder

POINTER = "remote.json"  # In the local folder of a sweep that lives in S3.
LOCK = ".lock"  # In the local folder of any sweep.


@dataclass(frozen=True)
class Pointer:
    on: On
    url: str | None
    region: str | None

    def save(self, folder: Store) -> None:
        folder.put(POINTER, json.dumps({"format": 1, **asdict(self)}).encode())


def read_pointer(folder: Store) -> Pointer | None:
    if (data := folder.get(POINTER)) is None:
        return None
    with suppress(ValueError, TypeError, KeyError):
        fields = json.loads(data)
        if fields["on"] in get_args(On):
            return Pointer(fields["on"], fields.get("url"), fields.get("region"))
    raise BadInput(f"{folder.url}/{POINTER} is damaged, or is not spotsweep's. Give the sweep's s3:// address instead.")


@dataclass(frozen=True)
class Place:
    store: Store
    on: On
    folder: FolderStore | None  # Where the user finds the results, if the sweep was given by its local folder.
    region: str | None = None

    def spending(self) -> dict[str, Any] | None:
        """The `cloud` of result.json, as it stands now."""
        if self.on not in ON_EC2:
            return None
        from spotsweep_aws.budget import spending
        from spotsweep_aws.ledger import Ledger

        launches, now = Ledger(self.store).launches(), time.time()
        cloud = {"on": self.on, **spending(launches, now)}
        if self.on == "moto":  # Its instances end with the server that launched them.
            since = up_since(rehearsal_folder())
            cloud["running"] = sum(launch.is_running(now) and launch.order.at >= since for launch in launches)
        return cloud


@contextmanager
def opened(address: str, on: On = "aws", *, writing: bool = False) -> Iterator[Place]:
    folder, region = None, None
    if not address.startswith("s3://"):
        folder = FolderStore(address)
        if not (pointer := read_pointer(folder)) or not pointer.url:
            yield Place(folder, "local", folder)
            return
        address, on, region = pointer.url, pointer.on, pointer.region
    if on == "moto" and not writing:  # Its buckets are on this disk, so it need not be started.
        yield Place(FolderStore(rehearsal_folder() / "buckets" / address.removeprefix("s3://")), on, folder)
        return
    from spotsweep_flows.accounts import in_s3

    with in_s3(address, on, region) as store:
        yield Place(store, on, folder, region)


def fetch(url: str, on: On, stack: str) -> Path:
    """A local copy of what an s3:// address names."""
    from spotsweep_aws.s3 import S3Store
    from spotsweep_flows.accounts import account

    with account(on, stack=stack) as aws:
        return S3Store(url, aws).fetch(cache_folder(home("cache", "s3") / digest(url, on == "moto")))


def results_folder(address: str) -> Path:
    """Where the results of a sweep that was given by its s3:// address are copied."""
    return Path("runs", address.rstrip("/").rpartition("/")[2])


def key_name(name: str) -> str:
    """A sweep's name as S3 keys and EC2 tags can hold it."""
    return re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)
