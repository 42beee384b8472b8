"""What coordination costs real workers whose epochs are 10 s of sleep, on a store that takes 30 ms a request.

python benchmarks/coordination.py
"""

import contextlib
import io
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path

from spotsweep.spec.spec import Spec
from spotsweep.state.sweep import Sweep
from spotsweep.store import FolderStore

LATENCY, EPOCHS = 0.03, 6


class Distant:
    def __init__(self, root, latency):
        self._store, self._latency, self.url = FolderStore(root), latency, str(root)

    def __getattr__(self, name):
        def request(*arguments, **options):
            time.sleep(self._latency / 2)
            reply = getattr(self._store, name)(*arguments, **options)
            time.sleep(self._latency / 2 + self._latency * (len(reply) // 1000 if name == "list" else 0))  # Pages.
            return reply

        return request


def begin(folder, trials):
    from spotsweep.data.prepare import prepare
    from spotsweep.data.sources.detect import read_source

    ranges = {key: {"uniform": [0, 0.5]} for key in ("dropout", "input_dropout", "label_smoothing", "l1", "l2")}
    search = {"trials": trials, "pruner": "median"}
    spec = Spec({"data": {"source": "digits"}, "regularize": ranges, "train": {"epochs": EPOCHS}, "search": search})
    data = prepare(read_source(spec.config.data, None), spec.config.data, pretrained=False, progress=max, placed={})
    return Sweep.begin(FolderStore(folder / "sweep"), spec, data, {}), data.dataset.folder


def work(folder, data, name, latency, epoch_seconds, epochs):
    """Run one worker for so many epochs. Returns the seconds until its first epoch, and from then to its last."""
    import torch

    from spotsweep.training.progress import TrainingProgress
    from spotsweep.training.trainer import Trainer
    from spotsweep.watchdog import Watchdog
    from spotsweep.worker import runner
    from spotsweep.worker.config import WorkerConfig
    from spotsweep.worker.loop import Worker

    class Sleeping(Trainer):
        def __init__(self, recipe, context, split, *_):
            self._split = split
            self._recipe, self._steps, self.progress, self._last_counts_as_best = recipe, 1, TrainingProgress(), False
            self.best_weights, self.best_logits, self._begun = {}, torch.zeros(1), begun_by[context.scratch.parent.name]

        def run_epoch(self, _):
            self._begun.append(time.monotonic())
            time.sleep(epoch_seconds)
            values = dict.fromkeys(("train_loss", "val_loss", "lr", "seconds", "time"), 1.0)
            self.progress.curve.append(values | {"merit": len(self.progress.curve) + random.random()})
            return True

        def state_dict(self):
            return {}

    runner.Trainer, begun_by[name], began = Sleeping, [], time.monotonic()
    job = WorkerConfig(
        open_store=partial(Distant, folder / "sweep", latency),
        machine=name,
        data=data,
        disk=folder / name,
        scratch=folder / name / "scratch",
        grace_seconds=0,
    )
    job.scratch.mkdir(parents=True)
    Worker(job, f"{name}.0", torch.device("cpu"), lambda: len(begun_by[name]) > epochs, Watchdog(1)).work()
    return begun_by[name][0] - began, begun_by[name][-1] - begun_by[name][0]


begun_by = {}


def overhead(workers, epochs=12):
    def staggered(index):
        time.sleep(random.uniform(0, 10))
        return work(folder, data, f"m{index}", LATENCY, 10, epochs)[1]

    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(io.StringIO()):
        _, data = begin(folder := Path(scratch), 10 * workers)
        import spotsweep.worker.loop  # noqa: F401  Before the threads.

        with ThreadPoolExecutor(workers) as threads:
            return sum(threads.map(staggered, range(workers))) / (workers * epochs * 10) - 1


def joining():
    with tempfile.TemporaryDirectory() as scratch:
        sweep, data = begin(folder := Path(scratch), 600)
        with contextlib.redirect_stdout(io.StringIO()):
            while len(sweep.trials()) < 500:
                work(folder, data, f"m{len(sweep.trials())}", 0, 0, max(8, 500 - len(sweep.trials())))
        for summary in ("without", "with"):
            for what in ("join", "status"):
                began = time.monotonic()
                subprocess.run(
                    [sys.executable, __file__, what, folder, data, summary], check=True, stdout=subprocess.DEVNULL
                )
                print(f"{what}, {len(sweep.trials())} trials, {summary} a summary: {time.monotonic() - began:.1f} s")
            sweep.save_summary()


def status(folder):
    from spotsweep_aws.account import Aws
    from spotsweep_flows.access import sweeps as places
    from spotsweep_flows.commands import watching

    Aws.connect("us-east-1").client("s3")  # What reaching S3 would cost, besides its requests.
    watching.opened = lambda *_: contextlib.nullcontext(places.Place(Distant(folder / "sweep", LATENCY), "aws", None))
    watching.status(str(folder))


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["join", folder, data, name]:
            work(Path(folder), Path(data), name, LATENCY, 0, 0)
        case ["status", folder, *_]:
            status(Path(folder))
        case _:
            with ProcessPoolExecutor(4) as pool:
                for workers, share in zip(counts := (1, 4, 16, 64), pool.map(overhead, counts), strict=True):
                    print(f"{workers} workers: {share:.1%}", flush=True)
            joining()
