"""One bad trial costs one trial, and a fault of the machine costs none."""

import re
import subprocess
import sys

import pytest
import torch

from spotsweep.errors import DeviceFault, MachineFault
from spotsweep.state.claims import Claims
from spotsweep.worker.faults import Failed, blaming_the_recipe
from spotsweep.worker.main import place_workers
from support import ROOT, begin, tiny, work

MODEL = """
import os, signal, sys, time
from pathlib import Path
import torch
from torch import nn

STRUCK = Path(__file__).with_name("struck")

class Moody(nn.Sequential):
    def forward(self, images):
        if self.training:
            self.misbehave(images)
        elif self.mood in ("calm 1", "calm 2", "calm 3") and not STRUCK.exists():
            time.sleep(0.1)  # So that it is still running when a neighbour strikes.
        return super().forward(images)

    def misbehave(self, images):
        if not self.mood.startswith("calm"):
            STRUCK.touch()
        match self.mood:
            case "hangs":
                time.sleep(1000)
            case "exits with 0":
                os._exit(0)
            case "exits with 7":
                os._exit(7)
            case "is killed":
                os.kill(os.getpid(), signal.SIGKILL)
            case "asserts" if images.is_cuda:
                images[torch.full((1,), 10**6, device=images.device)]
            case "asserts":
                raise RuntimeError("CUDA error: device-side assert triggered")
            case "is too large" if images.is_cuda:
                images.new_empty(2**40)
            case "is too large":
                raise torch.OutOfMemoryError

def build(channels, size, classes, mood):
    if mood == "quits in build":
        sys.exit(0)
    model = Moody(nn.Flatten(), nn.Linear(64, 8), nn.Linear(8, classes))
    model.mood = mood
    return model
"""
MACHINE = """
import sys
from support import *
from spotsweep.worker import main as machine
from spotsweep.worker import pool
from spotsweep.worker import process
from spotsweep.worker.loop import Worker
from spotsweep.training.device import claim_device
from spotsweep.training.lanes import run_in_lanes
from streams import PretendStream

def work_in_pretend_lanes(job, owner, placement, watchdog, stopping):
    print(f"{owner} has {placement.lanes} lanes", flush=True)
    worker = Worker(job, owner, claim_device("cpu", 1), stopping.is_set, watchdog)
    run_in_lanes(worker.work, placement.lanes, PretendStream)

folder, lanes, seconds = sys.argv[1:]
if lanes == "pretend":
    machine.devices, process._work = lambda _: ["cuda:0"], work_in_pretend_lanes
pool.OVERRUN_SECONDS = 1
job = config_for(Sweep(FolderStore(folder)), wrap_up_at=time.time() + float(seconds))
print(machine.run_machine(job, lambda: False))
"""
CALM = ["calm 1", "calm 2", "calm 3"]


def moody_sweep(folder, moods, device="cpu", **search):
    (folder / "moody.py").write_text(MODEL)
    model = {"name": "moody.py:build", "args": {"mood": {"choice": moods}}}
    train = {"device": device, "epochs": 6}
    return begin(folder / "out", tiny(model=model, optimizer={}, train=train, search=search), folder)


def run_machine(sweep, lanes="real", seconds="inf"):
    """Its log."""
    command = [sys.executable, "-c", MACHINE, sweep.store.url, lanes, str(seconds)]
    return subprocess.run(
        command, cwd=ROOT / "tests", check=True, timeout=200, text=True, stdout=subprocess.PIPE
    ).stdout


def errors(sweep):
    return {trial.params["model.args.mood"]: trial.error for trial in sweep.trials().values()}


def test_a_trial_that_exits_is_killed_or_hangs_fails_alone(tmp_path):
    crashes = {
        "exits with 0": "exit code 0",
        "exits with 7": "exit code 7",
        "is killed": "killed, perhaps for lack of memory",
        "hangs": "no progress for 3 s (search.stall_minutes)",
    }
    sweep = moody_sweep(tmp_path, ["calm", "quits in build", *crashes], stall_minutes=0.05, workers=2)
    run_machine(sweep)
    expected = {mood: f"its worker crashed 3 times: {how}" for mood, how in crashes.items()}
    assert errors(sweep) == expected | {"calm": None, "quits in build": "SystemExit: 0"}
    assert sweep.pending() == {} and sweep.outcome(sweep.finals(sweep.trials())[0]).state == "complete"


def test_the_deadline_holds_against_a_stuck_trial_and_the_best_is_still_tested(tmp_path):
    sweep = moody_sweep(tmp_path, ["hangs", "calm"], workers=1)
    assert run_machine(sweep, seconds=4).endswith("deadline\n")
    assert [trial.state for trial in sweep.trials().values()] == ["complete", "running"]
    assert sweep.pending(finals_only=True) == {} and sweep.store.list("finals")
    assert not any(standing.crashed for standing in Claims(sweep.store).survey().values())


@pytest.mark.parametrize("lanes", ["pretend", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("mood", "cause"),
    [("is killed", "killed, perhaps"), ("asserts", "CUDA error"), ("is too large", "out of memory. Lower train")],
)
def test_of_the_trials_in_a_process_that_dies_only_the_guilty_one_fails(tmp_path, lanes, mood, cause):
    sweep = moody_sweep(tmp_path, [*CALM, mood], "cuda" if lanes == "gpu" else "cpu")
    log = run_machine(sweep, lanes)
    found = errors(sweep)
    assert re.match(f"its worker crashed 3 times: .*{cause}", found.pop(mood)) and found == dict.fromkeys(CALM)
    assert len({trial.weights_sha256 for trial in sweep.trials().values() if not trial.error}) == 1
    retries = sorted(standing.attempts - 1 for standing in Claims(sweep.store).survey().values())
    assert retries[-2:] == [1, 4]  # A neighbour went down with it, but only once.
    assert log.count("now runs alone and eagerly") == sum(retries) - 1  # The last claim only fails the guilty one.
    if lanes == "pretend":
        assert ("machine.1 has 4 lanes" in log) == (mood != "is too large")


@pytest.mark.parametrize(
    ("error", "verdict"),
    [
        (ValueError("no memory of that"), Failed),
        (FileNotFoundError(2, "my weights"), Failed),
        (RuntimeError("Expected all tensors to be on the same device, but found cuda:0 and cpu"), Failed),
        (KeyboardInterrupt(), Failed),
        (RuntimeError("cuDNN error: CUDNN_STATUS_EXECUTION_FAILED"), DeviceFault),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory"), DeviceFault),
        (torch.OutOfMemoryError(), DeviceFault),
        (MemoryError(), DeviceFault),
        (RuntimeError("CUDA error: uncorrectable ECC error encountered"), MachineFault),
        (OSError(28, "No space left on device"), MachineFault),
        (OSError(116, "Stale file handle"), MachineFault),
    ],
)
def test_an_error_in_a_trial_is_blamed_on_its_cause(error, verdict):
    with pytest.raises(verdict), blaming_the_recipe():
        raise error


def test_a_store_that_fails_between_two_steps_fails_no_trial(tmp_path):
    sweep, answers = begin(tmp_path, tiny()), iter([False] * 5)

    def should_stop():
        if (answer := next(answers, None)) is None:
            raise ConnectionError("the network is down")
        return answer

    with pytest.raises(MachineFault, match="the network is down"):
        work(sweep, should_stop=should_stop)
    Claims(sweep.store).declare_machine_ended("machine")
    assert [trial.state for trial in work(sweep, "second").trials().values()] == ["complete"] * 2


@pytest.mark.parametrize(
    ("search", "gpus", "machines", "lanes"),
    [
        ({}, 1, 1, [20]),
        ({}, 4, 1, [5] * 4),
        ({}, 2, 4, [3, 2]),
        ({"trials": 1}, 4, 1, [1]),
        ({"workers": 3}, 2, 1, [2, 1]),
    ],
)
def test_each_gpu_gets_one_process_and_its_share_of_the_trials(tmp_path, search, gpus, machines, lanes):
    sweep = begin(tmp_path, tiny(optimizer={"lr": {"log": [1e-3, 1e-2]}}, search=search))
    placements = place_workers(sweep, [f"cuda:{index}" for index in range(gpus)], machines)
    assert [(each.device, each.lanes) for each in placements] == [(f"cuda:{n}", each) for n, each in enumerate(lanes)]
