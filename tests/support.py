"""What tests share: small data, sweeps that run inside the test's process, and the command."""

import json
import os
import re
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import httpx
import numpy as np
import psutil
from PIL import Image

from spotsweep.data.prepare import prepare
from spotsweep.data.sources.detect import read_source
from spotsweep.preflight.checks import user_code
from spotsweep.spec.config import Data
from spotsweep.spec.load import dump
from spotsweep.spec.recipe import Recipe
from spotsweep.spec.resolve import resolve
from spotsweep.spec.spec import Spec
from spotsweep.state.sweep import Sweep
from spotsweep.store import FolderStore, copy_folder
from spotsweep.tasks.classification.task import Classification
from spotsweep.tasks.targets import TargetSummary
from spotsweep.watchdog import Watchdog
from spotsweep.worker.config import WorkerConfig

ROOT = Path(__file__).parent.parent
SPOTSWEEP = [sys.executable, "-P", "-m", "spotsweep_flows"]
TINY = {
    "data": {"source": "digits"},
    "model": {"name": "mlp", "width": 16},
    "optimizer": {"lr": {"choice": [0.003, 0.01]}},
    "train": {"epochs": 2, "batch_size": 128, "device": "cpu"},
    "search": {"threads": 1},
}
# A model whose steps take real time, so that a test can act in the middle of a trial.
SLOW_MODEL = """
import time
from torch import nn

class Slow(nn.Sequential):
    def forward(self, images):
        if self.training:
            time.sleep(self.seconds)
        return super().forward(images)

def build(channels, size, classes, seconds):
    model = Slow(nn.Flatten(), nn.Linear(channels * size * size, 16), nn.ReLU(), nn.Linear(16, classes))
    model.seconds = seconds
    return model
"""


def tiny(**sections):
    """TINY with these sections' keys set. A model or an optimizer is replaced whole."""
    merged = {
        name: TINY.get(name, {}) | keys if isinstance(keys, dict) and name not in ("model", "optimizer") else keys
        for name, keys in sections.items()
    }
    return TINY | merged


def write_spec(folder, name="sweep", **sections):
    (path := Path(folder, f"{name}.yaml")).write_text(dump(tiny(**sections)))
    return path


def slow_spec(folder, seconds=0.02, trials=4, **sections):
    """Each trial takes 96 steps of `seconds`."""
    Path(folder, "slow.py").write_text(SLOW_MODEL)
    slow = {
        "model": {"name": "slow.py:build", "args": {"seconds": seconds}},
        "optimizer": {"lr": {"log": [0.002, 0.02], "steps": trials}},
        "augment": {"rotate_deg": 10},
        "regularize": {"dropout": 0.1},
        "train": {"epochs": 8, "patience": None},
    }
    return write_spec(folder, **(slow | sections))


def picture(kind, seed, size=(12, 12)):
    """Noise in which each kind is brighter in a band of its own."""
    pixels = np.random.default_rng([kind, seed]).integers(0, 120, (*size, 3), dtype=np.uint8)
    band = size[0] // 4
    pixels[kind % 4 * band : (kind % 4 + 1) * band, :, kind // 4 % 3] += 100
    return Image.fromarray(pixels)


def write_photos(folder, classes=("ant", "bee"), count=10, start=0, size=(12, 12), suffix=".png"):
    for kind, name in enumerate(classes):
        Path(folder, name).mkdir(parents=True, exist_ok=True)
        for seed in range(start, start + count):
            picture(kind, seed, size).save(Path(folder, name, f"{kind}-{seed}{suffix}"))
    return Path(folder)


def classes_task(counts):
    return Classification(TargetSummary(classes=list(map(str, range(len(counts)))), counts={"train": counts}))


def resolved(learning_rates=None, **sections):
    return resolve(Recipe(**sections), train_images=100, learning_rates=learning_rates)


def inputs_of(spec, *overrides, has_gpu=False):
    from spotsweep_flows.access.accounts import AwsAccount
    from spotsweep_flows.inputs import Inputs

    return Inputs(spec, overrides, AwsAccount(), has_gpu=lambda: has_gpu)


def local_request(spec, folder, **options):
    from spotsweep_flows.backends.registry import get_backend
    from spotsweep_flows.controller.request import RunRequest

    return RunRequest(inputs_of(spec), get_backend("local"), Path(folder), **options)


def prepared(source, placed=None, fetch=None, **settings):
    data = Data(source=str(source), **settings)
    return prepare(read_source(data, fetch), data, pretrained=False, progress=lambda *_: None, placed=placed or {})


def begin(folder, tree, base=ROOT):
    spec = Spec(tree)
    data = prepared(**spec.config.data.model_dump())
    return Sweep.begin(FolderStore(folder), spec, data, user_code(spec, Path(base)))


def config_for(sweep, machine="machine", **settings):
    from spotsweep.data.dataset import Dataset
    from spotsweep.filesystem import home

    data = Dataset(sweep.metadata.data, home("cache", "data") / sweep.metadata.data.hash)
    store = partial(FolderStore, sweep.store.url)
    return WorkerConfig(
        open_store=store,
        machine=machine,
        data=data.folder,
        disk=sweep.store.root,
        scratch=sweep.store.root / ".scratch",
        grace_seconds=2,
        **settings,
    )


def work(sweep, machine="machine", should_stop=lambda: False, lanes=0, **settings):
    """Run one worker here and now, in so many pretend lanes."""
    from spotsweep.training.device import claim_device
    from spotsweep.training.lanes import run_in_lanes
    from spotsweep.worker.loop import Worker
    from streams import PretendStream

    job = config_for(sweep, machine, **settings)
    job.scratch.mkdir(exist_ok=True)
    copy_folder(sweep.store, FolderStore(job.scratch), "files")
    worker = Worker(job, f"{machine}.0", claim_device("cpu", 1), should_stop, Watchdog(lanes or 1))
    if lanes:
        run_in_lanes(worker.work, lanes, PretendStream)
    else:
        worker.work()
    return sweep


def concluded(folder, tree, base=ROOT):
    from spotsweep.evaluation.outputs import save_outputs

    sweep = work(begin(folder, tree, base))
    return save_outputs(sweep, None, sweep.store)[0].as_dict()


def undisturbed(spec_path, folder):
    """The weights of each trial, when nothing interrupts the sweep."""
    from spotsweep.spec.load import load

    tree = load(spec_path, ["model.args.seconds=0"]).tree
    return [trial.weights_sha256 for trial in work(begin(folder, tree, spec_path.parent)).trials().values()]


def spotsweep(*arguments, expect=0, env=None):
    """Run the command, and return all that it printed."""
    done = subprocess.run(
        [*SPOTSWEEP, *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=400,
        env=os.environ | (env or {}),
    )
    assert done.returncode == expect, done.stdout
    assert "Traceback" not in done.stdout and "Warning" not in done.stdout, done.stdout
    return done.stdout


@contextmanager
def started(*command, env=None):
    """A process in a group of its own, which does not outlive the block."""
    with subprocess.Popen(
        list(map(str, command)),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        env=os.environ | (env or {}),
    ) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, 9)


def group_members(group):
    def is_member(process):
        try:
            return os.getpgid(process.pid) == group and process.status() != psutil.STATUS_ZOMBIE
        except (ProcessLookupError, psutil.Error):
            return False

    return list(filter(is_member, psutil.process_iter()))


def wait_for(condition, seconds=150):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.1)
    return value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def answers(url):
    import urllib.request

    try:
        return urllib.request.urlopen(url, timeout=5).status == 200
    except OSError:
        return False


def ask_prefect(api, path, body=None):
    """Its SQLite answers 503 when it is busy, and its own client then tries again."""

    def reply():
        answer = httpx.request("GET" if body is None else "POST", api + path, json=body, timeout=200)
        return answer.status_code != 503 and answer.raise_for_status()

    return wait_for(reply).json()


def result_in(folder):
    return json.loads(Path(folder, "result.json").read_text())


def weights_in(folder):
    return [trial["weights_sha256"] for trial in result_in(folder)["trials"]]


def assert_mirrored(result, client=None):
    """One run for each trial, one value for each step, and none running."""
    from spotsweep.tracking.server import connect

    client = client or connect()
    parent = client.get_run(result["mlflow"]["run_id"])
    query = f"tags.`spotsweep.sweep` = '{parent.data.tags['spotsweep.sweep']}'"
    runs = client.search_runs([parent.info.experiment_id], query)
    assert len(runs) == len(result["trials"]) + 1
    assert all(run.info.status != "RUNNING" for run in runs)
    children = {int(run.data.tags["spotsweep.trial"]): run for run in runs if run.info.run_id != parent.info.run_id}
    for trial in result["trials"]:
        child = children[trial["number"]]
        curves = [key for key in child.data.metrics if re.fullmatch(r"(fold\d+/)?val_loss", key)]
        steps = [sorted(metric.step for metric in client.get_metric_history(child.info.run_id, key)) for key in curves]
        assert all(curve == list(range(1, len(curve) + 1)) for curve in steps)
        assert sum(map(len, steps)) == trial["epochs"]
        assert child.data.tags["mlflow.parentRunId"] == parent.info.run_id
    return parent
