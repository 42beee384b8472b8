"""What a Ray task runs: one supervised worker."""

import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from spotsweep.errors import SweepError
from spotsweep.state import keys
from spotsweep.state.sweep import Sweep, holds_sweep
from spotsweep.store import FolderStore, Store, copy_folder
from spotsweep.worker.config import WorkerConfig, throttled
from spotsweep.worker.pool import Pool
from spotsweep.worker.process import Placement
from spotsweep_aws.s3 import S3Store

GRACE_SECONDS = 2


@dataclass(frozen=True)
class TaskConfig:
    """Holds the settings that the controller sends to each Ray task."""

    url: str  # The sweep folder, which has the prepared arrays under `data/`.
    stop_key: str  # Workers save a checkpoint and end once this key exists.
    wrap_up_at: float
    storage_url: str | None
    placement: Placement


def open_store(url: str) -> Store:
    return S3Store(url) if url.startswith("s3://") else FolderStore(url)


def work(machine: str, config: TaskConfig) -> None:
    store = open_store(config.url)
    if not holds_sweep(store):
        raise SweepError(f"A Ray node cannot see {store.url}. Give --out a shared disk, or an s3:// address.")
    with tempfile.TemporaryDirectory() as scratch:
        disk = store.root if isinstance(store, FolderStore) else Path(scratch)
        if isinstance(store, S3Store):
            S3Store(f"{store.url}/{keys.DATA}").download(disk / keys.DATA)
        copy_folder(store, FolderStore(scratch), keys.FILES)
        worker_config = WorkerConfig(
            open_store=partial(open_store, store.url),
            machine=machine,
            data=disk / keys.DATA,
            disk=disk,
            scratch=Path(scratch),
            grace_seconds=GRACE_SECONDS,
            wrap_up_at=config.wrap_up_at,
            storage_url=config.storage_url,
        )
        should_stop = throttled(1, lambda: store.get(config.stop_key) is not None)
        pool = Pool(worker_config, Sweep(store), "spawn")  # Ray's threads make a fork unsafe.
        pool.run([config.placement], should_stop)
