"""A Ray cluster as a sweep's machines. Each Ray task is one worker."""

import logging
import shutil
import tempfile
import threading
import time
import uuid
from functools import partial
from pathlib import Path
from typing import Any

from spotsweep.errors import BadInput, SweepError, explain
from spotsweep.search.claims import MAX_CRASHES, Claims
from spotsweep.search.job import Job, every
from spotsweep.store import FolderStore, Store, copy_folder
from spotsweep.sweep import Sweep
from spotsweep_flows.display import say
from spotsweep_flows.inputs import Inputs
from spotsweep_flows.machines import Tasks

STOP_SECONDS = 3


class Cluster:
    def __init__(self) -> None:
        try:
            import ray
        except ImportError:
            raise BadInput(
                "--on ray needs Ray. Install spotsweep with its `ray` extra, here and on the cluster."
            ) from None
        try:
            ray.init("auto", log_to_driver=False, logging_level=logging.ERROR, ignore_reinit_error=True)
        except ConnectionError:
            raise BadInput("No Ray cluster answers. Run on one of its nodes, or set RAY_ADDRESS.") from None
        self._ray: Any = ray
        self._stopping, self._stop_key, self._has_run = threading.Event(), f"stops/{uuid.uuid4().hex}", False

    def start(self, sweep: Sweep, inputs: Inputs) -> None:
        self._sweep, self._inputs, self._claims = sweep, inputs, Claims(sweep.store)
        self._claims.end_all_holders(sweep.pending() | sweep.pending(wrapping_up=True))  # Tasks die with their driver.
        self._wrap_up_at = time.time() + 60 * (sweep.spec.config.search.max_minutes or float("inf"))

    def preparations(self) -> Tasks:
        return {"share the data": self._share} if self._sweep.pending() else {}

    def _share(self) -> None:
        source, url = self._inputs.data.dataset.folder, f"{self._sweep.store.url}/data"
        if url.startswith("s3://"):
            _open(url).upload(source)
        elif not Path(url).exists():
            shutil.copytree(source, f"{url}.new", dirs_exist_ok=True)
            Path(f"{url}.new").rename(url)

    def supervisors(self) -> Tasks:
        has_run, self._has_run = self._has_run, True
        return {} if has_run or not self._sweep.pending() else {"ray": self._supervise}

    def _supervise(self) -> None:
        ray, running, stopped_at, crashes = self._ray, dict[Any, str](), float("inf"), 0
        while time.monotonic() < stopped_at + STOP_SECONDS:
            if stopped_at == float("inf") and (self._stopping.is_set() or self._sweep.store.get("cancel")):
                self._sweep.store.put(self._stop_key, b"stop")
                stopped_at = time.monotonic()
            if stopped_at == float("inf"):
                running |= self._submit(len(running))
            if not running:
                return
            for task in ray.wait(list(running), timeout=1)[0]:
                machine = running.pop(task)
                try:
                    ray.get(task)
                except ray.exceptions.RayTaskError as error:
                    raise SweepError(explain(error.cause)) from None
                except ray.exceptions.RayError as error:
                    say(f"Ray lost a worker: {type(error).__name__}.")
                    if not isinstance(error, ray.exceptions.NodeDiedError):
                        self._claims.declare_ended(f"{machine}.0", type(error).__name__)
                        if (crashes := crashes + 1) > MAX_CRASHES * (len(self._sweep.spec.plan) + 1):
                            raise SweepError(f"Ray's workers keep dying: {error}") from None
                self._claims.declare_ended(machine, "ended")

    def _submit(self, running: int) -> dict[Any, str]:
        """A worker for each task that waits, as far as the cluster has room."""
        config, resources = self._sweep.spec.config, self._ray.cluster_resources()
        device = "cuda" if resources.get("GPU") and config.train.device != "cpu" else "cpu"
        threads = config.search.threads or 1
        room = int(resources["GPU"] if device == "cuda" else resources.get("CPU", 0) // threads) or 1
        pending = self._sweep.pending(wrapping_up=time.time() >= self._wrap_up_at)
        count = min(config.search.workers or room, len(pending)) - running
        remote = self._ray.remote(num_cpus=threads, num_gpus=device == "cuda", max_retries=0, max_calls=1)(_work)
        machines = [f"ray-{uuid.uuid4().hex[:12]}" for _ in range(count)]
        orders = (self._sweep.store.url, self._wrap_up_at, self._inputs.storage_url, device, threads, self._stop_key)
        return {remote.remote(machine, *orders): machine for machine in machines}

    def stop(self) -> None:
        self._stopping.set()

    def spending(self) -> None:
        return None


def _open(url: str) -> Any:
    from spotsweep_aws.s3 import S3Store

    return S3Store(url) if url.startswith("s3://") else FolderStore(url)


def _work(
    machine: str, url: str, wrap_up_at: float, storage_url: str | None, device: str, threads: int, stop_key: str
) -> None:
    from spotsweep.search.worker import Worker
    from spotsweep.training.device import claim_device

    store: Store = _open(url)
    if not store.get("sweep.json"):
        raise SweepError(f"A node of the cluster cannot see {url}. Give --out a shared disk, or an s3:// address.")
    with tempfile.TemporaryDirectory() as scratch:
        is_shared = not url.startswith("s3://")
        disk, data = (Path(url), Path(url, "data")) if is_shared else (Path(scratch), Path(scratch, "data"))
        if not is_shared:
            _open(f"{url}/data").download(data)
        job = Job(
            open_store=partial(_open, url),
            machine=machine,
            data=data,
            disk=disk,
            scratch=Path(scratch),
            grace_seconds=0,
            wrap_up_at=wrap_up_at,
            storage_url=storage_url,
        )
        copy_folder(store, FolderStore(job.scratch), "files")
        Worker(
            job,
            f"{machine}.0",
            claim_device("cuda:0" if device == "cuda" else device, threads),
            every(1, lambda: store.get(stop_key) is not None),
        ).work()
