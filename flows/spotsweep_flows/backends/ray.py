"""Running a sweep on a Ray cluster. Each Ray task is one worker."""

import logging
import shutil
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from spotsweep.errors import BadInput, SweepError, explain
from spotsweep.state import keys
from spotsweep.state.claims import MAX_CRASHES, Claims
from spotsweep.state.sweep import Sweep
from spotsweep.store import FolderStore
from spotsweep.worker.pool import share_of_tasks
from spotsweep.worker.process import Placement
from spotsweep_aws.s3 import S3Store
from spotsweep_flows.backends.base import Backend, Connection, Steps
from spotsweep_flows.backends.ray_task import TaskConfig, work
from spotsweep_flows.ui.console import say

if TYPE_CHECKING:
    from spotsweep_flows.inputs import Inputs

STOP_SECONDS = 4  # Time for the workers to save their checkpoints when they are asked to stop.


class RayBackend(Backend):
    """Runs a sweep's workers on a Ray cluster, and stores the sweep on a shared disk or in S3."""

    name = "ray"

    def has_gpu(self) -> bool:
        return bool(_join_cluster().cluster_resources().get("GPU"))

    @contextmanager
    def connect(self, inputs: "Inputs", folder: FolderStore, address: str | None, lock: int) -> Iterator[Connection]:
        start_fleet = partial(RayFleet, _join_cluster(), inputs)
        if address is None:
            yield Connection(store=folder, start_fleet=start_fleet)
            return
        with self.account.connect(inputs.config.cloud.region) as aws:
            yield Connection(store=S3Store(address, aws), start_fleet=start_fleet, region=aws.session.region_name)


def _join_cluster() -> Any:
    """Connect to the cluster, and return the `ray` module."""
    try:
        import ray
    except ImportError:
        raise BadInput("--on ray needs spotsweep's `ray` extra. Install it here and on the cluster.") from None
    try:
        ray.init("auto", log_to_driver=False, logging_level=logging.ERROR, ignore_reinit_error=True)
    except ConnectionError:
        raise BadInput("No Ray cluster answers. Run on one of its nodes, or set RAY_ADDRESS.") from None
    return ray


class RayFleet:
    """Keeps a Ray task running for each pending task of the sweep, as far as the cluster has room."""

    def __init__(self, ray: Any, inputs: "Inputs", sweep: Sweep) -> None:
        self._ray = ray
        self._inputs = inputs
        self._sweep = sweep
        self._claims = Claims(sweep.store)
        self._wrap_up_at = time.time() + sweep.spec.config.search.max_seconds
        self._stop_key = keys.stop_request(uuid.uuid4().hex)
        self._stopping = threading.Event()
        self._running: dict[Any, str] = {}  # The machine name of each Ray task.
        self._crashes = 0
        self._has_run = False
        self._claims.end_all_holders()  # Tasks die with their driver.

    def preparations(self) -> Steps:
        return {"share the data": self._share} if self._sweep.pending() else {}

    def _share(self) -> None:
        """Copy the prepared data into the sweep folder, where every node can read it."""
        source = self._inputs.data.dataset.folder
        url = f"{self._sweep.store.url}/{keys.DATA}"
        if url.startswith("s3://"):
            S3Store(url).upload(source)
        elif not Path(url).exists():
            shutil.copytree(source, f"{url}.new", dirs_exist_ok=True)
            Path(f"{url}.new").rename(url)

    def supervisors(self) -> Steps:
        if self._has_run:
            return {}
        self._has_run = True
        return {"ray": self._supervise} if self._sweep.pending() else {}

    def _supervise(self) -> None:
        while not (self._stopping.is_set() or self._sweep.is_cancelled()):
            self._submit()
            if not self._running:
                return
            self._collect(1)
        self._sweep.store.put(self._stop_key, b"stop")
        deadline = time.monotonic() + STOP_SECONDS
        while self._running and time.monotonic() < deadline:
            self._collect(0.2)

    def _submit(self) -> None:
        """Start a worker for each pending task, as far as the cluster has room."""
        config = self._sweep.spec.config
        resources = self._ray.cluster_resources()
        on_gpu = bool(resources.get("GPU")) and config.train.device != "cpu"
        threads = config.search.threads or self._default_threads(on_gpu)
        capacity = resources["GPU"] if on_gpu else resources.get("CPU", 0) // threads
        max_workers = config.search.workers or int(capacity) or 1
        pending = self._sweep.pending(finals_only=time.time() >= self._wrap_up_at)
        device = "cuda:0" if on_gpu else "cpu"  # Ray shows each task only its own GPU.
        lanes = share_of_tasks(self._sweep, max_workers) if on_gpu and not config.search.workers else 1
        task_config = self._task_config(Placement(device, threads, lanes))
        for _ in range(min(max_workers, len(pending)) - len(self._running)):
            remote = self._ray.remote(num_cpus=threads, num_gpus=int(on_gpu), max_retries=0, max_calls=1)(work)
            machine = f"ray-{uuid.uuid4().hex[:12]}"
            self._running[remote.remote(machine, task_config)] = machine

    def _default_threads(self, on_gpu: bool) -> int:
        """Probes run one at a time, so on CPUs their sweep's workers each get a whole node."""
        if on_gpu or not self._sweep.spec.backbones:
            return 1
        return max(1, *(int(node["Resources"].get("CPU", 0)) for node in self._ray.nodes() if node["Alive"]))

    def _task_config(self, placement: Placement) -> TaskConfig:
        return TaskConfig(self._sweep.store.url, self._stop_key, self._wrap_up_at, self._inputs.storage_url, placement)

    def _collect(self, seconds: float) -> None:
        """Wait up to `seconds` for a worker to end, and free its claims."""
        errors = self._ray.exceptions
        ended, _ = self._ray.wait(list(self._running), timeout=seconds)
        for task in ended:
            machine = self._running.pop(task)
            try:
                self._ray.get(task)
            except errors.RayTaskError as error:
                raise SweepError(explain(error.cause)) from None
            except errors.RayError as error:
                say(f"Ray lost a worker: {type(error).__name__}.")
                if not isinstance(error, errors.NodeDiedError):
                    self._crashes += 1
                if self._crashes > MAX_CRASHES * (len(self._sweep.spec.plan) + 1):
                    raise SweepError(f"Ray's workers keep dying: {error}") from None
            self._claims.declare_machine_ended(machine)

    def stop(self) -> None:
        self._stopping.set()

    def is_out_of_budget(self) -> bool:
        return time.time() >= self._wrap_up_at
