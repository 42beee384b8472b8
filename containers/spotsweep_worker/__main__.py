"""The container's entry point: work on a sweep in S3, then say in its ledger how that ended."""

import argparse
import gc
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path

from spotsweep.errors import BadInput, explain
from spotsweep.state.sweep import Sweep
from spotsweep.worker.config import WorkerConfig, throttled
from spotsweep_aws.account import Aws
from spotsweep_aws.ec2.ledger import Exit, Launch, Ledger, Reason
from spotsweep_aws.s3 import S3Store, cache_address
from spotsweep_aws.secrets import get_secret
from spotsweep_worker.notice import Notice, metadata_url

GRACE_SECONDS = 90  # Of the two minutes that a notice gives.
NOTICE_POLL_SECONDS = 0.5
CANCEL_POLL_SECONDS = 10


def main() -> None:
    signals: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))  # As process 1 we would ignore it.
    arguments = _parse_arguments()
    store = S3Store(arguments.folder)
    has_notice = throttled(NOTICE_POLL_SECONDS, Notice(metadata_url()).is_given)
    ledger = Ledger(store)
    message = ""
    ledger.record(arguments.launch, "booted", time.time())
    try:
        launch = ledger.launches()[arguments.launch]
        reason = _work(store, launch, arguments.disk, arguments.gpu, lambda: bool(signals) or has_notice())
    except Exception as error:
        traceback.print_exc()
        # Another machine may well not meet the same trouble with its disk or its network.
        reason = "failed" if isinstance(error, BadInput) else "crashed"
        message = explain(error)
    if reason == "stopped" and has_notice():
        reason = "reclaimed"
    print(f"The worker has ended: {reason}. {message}", flush=True)
    ledger.record(arguments.launch, "exit", Exit(at=time.time(), reason=reason, message=message))
    sys.stderr.flush()
    os._exit(1 if message else 0)  # Tearing torch down takes most of a second.


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("launch", type=int)
    parser.add_argument("disk", type=Path)
    parser.add_argument("--gpu", action="store_true", help="fail rather than train on the CPU")
    return parser.parse_args()


def _work(store: S3Store, launch: Launch, disk: Path, needs_gpu: bool, is_told_to_stop: Callable[[], bool]) -> Reason:
    gc.disable()  # Until the imports are done.
    from spotsweep.worker.main import run_machine

    sweep = Sweep(store)
    config = sweep.spec.config
    S3Store(cache_address(store.bucket, sweep.metadata.data.hash)).download(disk / "data")
    storage_url = get_secret(Aws.connect(), config.cloud.stack, sweep.metadata.id) if config.search.storage else None
    worker_config = WorkerConfig(
        open_store=partial(S3Store, store.url),
        machine=launch.machine,
        data=disk / "data",
        disk=disk,
        scratch=disk / "scratch",
        grace_seconds=GRACE_SECONDS,
        wrap_up_at=launch.order.wrap_up_at,
        needs_gpu=needs_gpu,
        machine_count=config.cloud.instances,
        storage_url=storage_url,
    )

    def check_in() -> bool:
        """Write a heartbeat, and return whether the sweep has been cancelled."""
        Ledger(store).beat(launch.number)
        return sweep.is_cancelled()

    is_cancelled = throttled(CANCEL_POLL_SECONDS, check_in)
    return run_machine(worker_config, lambda: is_told_to_stop() or is_cancelled())


if __name__ == "__main__":
    main()
