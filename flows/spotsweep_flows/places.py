"""From what the user types for a sweep to its folder, wherever that lives."""

import json
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from spotsweep.data.shelf import cache_folder
from spotsweep.hashing import digest
from spotsweep.home import home
from spotsweep.store import FolderStore, Store
from spotsweep_flows.services import is_up
from spotsweep_flows.targets import ON_EC2, On, rehearsal_folder

POINTER = "remote.json"  # In the local folder of a sweep that lives in S3.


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

        cloud = {"on": self.on, **spending(Ledger(self.store).launches(), time.time())}
        has_ended = self.on == "moto" and not is_up(rehearsal_folder())  # And its instances with it.
        return cloud | {"running": 0} if has_ended else cloud


@contextmanager
def opened(address: str, on: On = "aws", *, writing: bool = False) -> Iterator[Place]:
    folder, region = None, None
    if not address.startswith("s3://"):
        folder = FolderStore(address)
        if (pointer := folder.get(POINTER)) is None:
            yield Place(folder, "local", folder)
            return
        address, on, region = map(json.loads(pointer).get, ("url", "on", "region"))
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
