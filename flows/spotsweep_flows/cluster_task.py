"""What a Ray task runs: one supervised worker."""

import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from spotsweep.errors import SweepError
from spotsweep.search.job import Job, every
from spotsweep.search.pool import Pool
from spotsweep.search.process import Placement
from spotsweep.store import FolderStore, Store, copy_folder
from spotsweep.sweep import Sweep
from spotsweep_aws.s3 import S3Store

GRACE_SECONDS = 2


@dataclass(frozen=True)
class Orders:
    url: str  # Of the sweep folder, which has the prepared arrays under `data/`.
    stop_key: str  # Workers save their place and end once it exists.
    wrap_up_at: float
    storage_url: str | None
    placement: Placement


def open_store(url: str) -> Store:
    return S3Store(url) if url.startswith("s3://") else FolderStore(url)


def work(machine: str, orders: Orders) -> None:
    store = open_store(orders.url)
    if not store.get("sweep.json"):
        raise SweepError(f"A Ray node cannot see {store.url}. Give --out a shared disk, or an s3:// address.")
    with tempfile.TemporaryDirectory() as scratch:
        disk = store.root if isinstance(store, FolderStore) else Path(scratch)
        if isinstance(store, S3Store):
            S3Store(f"{store.url}/data").download(disk / "data")
        copy_folder(store, FolderStore(scratch), "files")
        job = Job(
            open_store=partial(open_store, store.url),
            machine=machine,
            data=disk / "data",
            disk=disk,
            scratch=Path(scratch),
            grace_seconds=GRACE_SECONDS,
            wrap_up_at=orders.wrap_up_at,
            storage_url=orders.storage_url,
        )
        should_stop = every(1, lambda: store.get(orders.stop_key) is not None)
        Pool(job, Sweep(store), "spawn").run([orders.placement], should_stop)  # Ray's threads rule a fork out.
