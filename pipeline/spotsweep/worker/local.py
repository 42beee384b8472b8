"""The process that trains a sweep on this computer.

It imports torch, and the libraries that its arguments name, at once. Each line of its input is the folder of a dry
run, until one holds the arguments for training. It stops when its input closes.
"""

import gc
import importlib
import json
import os
import select
import signal
import sys
from functools import partial
from pathlib import Path

from spotsweep.data.cache import feature_folder
from spotsweep.errors import explain
from spotsweep.preflight.dry_run import in_a_fork
from spotsweep.state import keys
from spotsweep.state.cancel import is_cancelled
from spotsweep.store import FolderStore
from spotsweep.worker.config import WorkerConfig

GRACE_SECONDS = 2.5


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    gc.disable()  # Until the imports are done.
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    reply: dict[str, object] = {}
    try:
        for library in ("spotsweep.worker.main", "onnx", *sys.argv[1:]):  # While the data is prepared.
            importlib.import_module(library)
        while isinstance(message := json.loads(sys.stdin.readline()), str):
            exit_code = in_a_fork(Path(message))
            print(json.dumps({"exit_code": exit_code}), file=replies, flush=True)
        _train(*message)
    except Exception as error:
        reply = {"error": explain(error), "exit_code": getattr(error, "exit_code", 1)}
    print(json.dumps(reply), file=replies, flush=True)
    os._exit(0)  # Tearing torch down takes most of a second.


def _train(folder: str, name: str, data: str, wrap_up_at: float, storage_url: str | None) -> None:
    from spotsweep.state.sweep import Sweep
    from spotsweep.worker.main import run_machine

    store = FolderStore(folder)
    (store.root / keys.LOGS).mkdir(exist_ok=True)
    with (store.root / keys.log(name)).open("a") as log:
        os.dup2(log.fileno(), sys.stdout.fileno())
        os.dup2(log.fileno(), sys.stderr.fileno())
    spec = Sweep(store).spec
    is_pretrained = any(recipe.model.is_pretrained for recipe in spec.corners)
    config = WorkerConfig(
        open_store=partial(FolderStore, folder),
        machine=name,
        data=Path(data),
        disk=store.root,
        scratch=store.root / keys.SCRATCH,
        feature_store=feature_folder(spec.config.data.source) if is_pretrained else None,
        grace_seconds=GRACE_SECONDS,
        wrap_up_at=wrap_up_at,
        storage_url=storage_url,
    )
    run_machine(config, lambda: _input_has_closed() or is_cancelled(store))


def _input_has_closed() -> bool:
    """Nothing follows the arguments for training, so the input becomes readable only at its end."""
    readable, _, _ = select.select([sys.stdin], [], [], 0)
    return bool(readable)


if __name__ == "__main__":
    main()
