"""Graphs and lanes. Each test of training runs on pretend streams, and on a GPU where there is one."""

import copy
import itertools
import threading
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pytest
import torch

from spotsweep.errors import DeviceFault
from spotsweep.spec.data_spec import DataSpec
from spotsweep.training import images, lanes
from spotsweep.training import step as step_module
from spotsweep.training.device import claim_device
from spotsweep.training.streams import CudaStream
from spotsweep.training.trainer import TrainingContext
from spotsweep.watchdog import Watchdog, heartbeat
from spotsweep.worker.resources import gpu_lanes
from streams import PretendStream
from training import FAMILIES, context_of, finish, make_context, resumed, start

NOISY = {
    "augment": {"flip": True, "rotate_deg": 9, "erase": 0.3, "mixup": 0.2, "cutmix": 0.5},
    "regularize": {"dropout": 0.2, "l2": 1e-5, "weight_noise": 0.001},
}
STEPS = {"epochs": 2, "batch_size": 4}  # Each epoch has four such batches, and a last one of five.


@dataclass
class Device:
    context: TrainingContext
    open_stream: object

    @property
    def is_gpu(self):
        return self.context.images.device.type == "cuda"

    def together(self, *jobs):
        """What each job gives, when each has a lane."""
        waiting, results = list(enumerate(jobs)), {}

        def work():
            index, job = waiting.pop()
            with lanes.turn():
                results[index] = job()

        lanes.run_in_lanes(work, len(jobs), self.open_stream)
        return [results[index] for index in range(len(jobs))]


@pytest.fixture(scope="module", params=["pretend", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request, tmp_path_factory):
    chosen = claim_device("cuda:0" if request.param == "gpu" else "cpu", 1)
    open_stream = partial(CudaStream, chosen) if request.param == "gpu" else PretendStream
    return Device(make_context(tmp_path_factory.mktemp("files"), chosen), open_stream)


@pytest.fixture(autouse=True)
def short_turns(monkeypatch):
    monkeypatch.setattr(lanes, "STEPS_PER_TURN", 2)


def trained(context, model, stop_at=0, train=None, **sections):
    """The weights, and how many steps were replayed."""
    stream, replays = lanes.current_stream(), itertools.count()
    stream.replay = lambda: (next(replays), type(stream).replay(stream))
    sections["train"] = STEPS | (train or {})
    run = resumed(context, model, stop_at, **sections) if stop_at else start(context, model, **sections)
    return finish(run), next(replays)


def streamed(context, monkeypatch):
    if context.images.device.type == "cuda":
        monkeypatch.setattr(images, "RESIDENT_SHARE", 0)
        return make_context(context.files, context.images.device)
    train = copy.copy(context.images)
    train.is_resident = False
    return replace(context, images=train)


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("optimizer", ["adamw", "nesterov", "muon", "rmsprop", "adagrad", "own.py:adamax"])
def test_weights_are_the_same_replayed_eager_resumed_streamed_or_in_company(device, optimizer, half, monkeypatch):
    if device.is_gpu and half == torch.bfloat16 and not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("this GPU has no bfloat16")
    monkeypatch.setattr(step_module, "half_precision", lambda *_: half)
    model = FAMILIES["cnn" if device.is_gpu else "mlp"]
    job = partial(trained, model=model, optimizer={"name": optimizer}, **NOISY)
    ((alone, replays),) = device.together(partial(job, device.context))
    company = device.together(
        partial(job, device.context),
        partial(job, device.context, train={"cuda_graph": False}),
        partial(job, device.context, stop_at=3),
        partial(job, streamed(device.context, monkeypatch)),
    )
    assert [weights for weights, _ in company] == [alone] * 4
    is_capturable = optimizer != "adagrad" and (device.is_gpu or optimizer not in ("rmsprop", "own.py:adamax"))
    assert [replays, company[1][1], company[3][1]] == [6 * is_capturable, 0, 6 * is_capturable]


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_is_replayed_by_default_one_trial_after_another(device, family):
    job = partial(trained, device.context, FAMILIES[family], augment={"flip": True})
    ((eager, _),) = device.together(partial(job, train={"cuda_graph": False}))
    assert device.together(lambda: [job(), job(), job()]) == [[(eager, 6)] * 3]


@pytest.mark.parametrize(
    ("habit", "reason"),
    [
        ("waits", "waits for the GPU"),
        ("draws", "draws random numbers on the host"),
        ("has its own generator", "changes its own Python attributes"),
        ("counts steps", "changes its own Python attributes"),
        ("counts epochs", "changes its own Python attributes"),
        ("replaces a buffer", "changes its own Python attributes"),
    ],
)
def test_a_model_that_needs_the_host_runs_eagerly_and_disturbs_no_neighbour(device, habit, reason, capsys):
    odd = partial(trained, device.context, {"name": "own.py:Odd", "args": {"habit": habit}})
    neighbour = partial(trained, device.context, {"name": "own.py:Odd", "args": {"habit": "none"}}, **NOISY)
    (weights, _), beside = device.together(odd, neighbour)
    assert capsys.readouterr().out == f"runs without a CUDA graph, because it {reason}.\n"
    assert [beside] == device.together(neighbour) and beside[1] == 6
    assert device.together(partial(odd, train={"cuda_graph": False})) == [(weights, 0)]


def test_a_layer_without_a_deterministic_kernel_trains_and_says_so(device, capsys):
    model = {"name": "own.py:Odd", "args": {"habit": "has no deterministic kernel"}}
    ((_, replays),) = device.together(partial(trained, device.context, model))
    assert (
        capsys.readouterr().out == "will not repeat or resume bit for bit, because put_ has no deterministic kernel.\n"
    )
    assert replays == 6 and not torch.are_deterministic_algorithms_enabled()


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["resnet18", "efficientnet_b0", "convnext_atto", "vit_tiny_patch16_224"])
def test_timm_models_are_replayed_and_resume_exactly(name, tmp_path):
    gpu, random = claim_device("cuda:0", 1), np.random.default_rng(0)
    split = images.Images(random.integers(256, size=(27, 224, 224, 3), dtype=np.uint8), np.arange(27) % 3, gpu)
    context = context_of(split, 21, DataSpec(3, (224, 224), 3, [0.5] * 3, [0.3] * 3), tmp_path)
    sections = {
        "optimizer": {"layer_decay": 0.8, "clip_norm": 1},
        "regularize": {"drop_path": 0.1},
        "augment": {"crop": 0.5},
    }
    job = partial(trained, context, {"name": f"timm/{name}", "pretrained": False}, **sections)
    (whole, replays), (stopped, _) = Device(context, partial(CudaStream, gpu)).together(job, partial(job, stop_at=3))
    assert (stopped, replays) == (whole, 6)


@pytest.mark.gpu
def test_a_compiled_model_is_replayed_and_resumes_exactly(tmp_path):
    gpu = claim_device("cuda:0", 1)
    device = Device(make_context(tmp_path, gpu), partial(CudaStream, gpu))
    job = partial(trained, device.context, FAMILIES["timm"], train={"compile": True}, **NOISY)
    (whole, replays), (stopped, _) = device.together(job, partial(job, stop_at=3))
    assert (stopped, replays) == (whole, 6)


class Diary(PretendStream):
    """Notes which of its events a lane waits for."""

    def __init__(self):
        self.recorded, self.awaited = 0, []

    def record(self):
        self.recorded += 1
        return type("Event", (), {"synchronize": partial(self.awaited.append, self.recorded)})


def test_lanes_take_turns_in_order_and_wait_only_for_their_turn_before(monkeypatch):
    monkeypatch.setattr(lanes, "SECONDS_PER_TURN", 1e9)
    monkeypatch.setattr(lanes, "QUEUED_SECONDS", 1e9)
    ready, steps, streams = threading.Barrier(3), [], []

    def work():
        streams.append(stream := lanes.current_stream())
        ready.wait()
        with lanes.turn():
            for _ in range(199):  # A first turn of one step, then turns of two.
                steps.append(stream)
                assert PretendStream.holder == threading.get_ident()
                threading.Event().wait(0.0002)
                lanes.count_step()
            lanes.wait_for_device()

    lanes.run_in_lanes(work, 3, Diary)
    turns = [(stream, len(list(group))) for stream, group in itertools.groupby(steps)]
    assert len(turns) > 150
    assert all(stream.awaited == [*range(1, 101), 102] for stream in streams)


@pytest.mark.parametrize(("queued_seconds", "waits"), [(1e9, 6), (-1, 63)])
def test_a_lane_queues_few_steps_when_the_device_is_slow(monkeypatch, queued_seconds, waits):
    monkeypatch.setattr(lanes, "STEPS_PER_TURN", 32)
    monkeypatch.setattr(lanes, "SECONDS_PER_TURN", 1e9)
    monkeypatch.setattr(lanes, "QUEUED_SECONDS", queued_seconds)
    stream = Diary()

    def work():
        with lanes.turn():
            for _ in range(63):
                lanes.count_step()

    lanes.run_in_lanes(work, 1, lambda: stream)
    assert len(stream.awaited) == waits


def test_a_lane_that_waits_for_a_busy_neighbour_has_not_stalled():
    watchdog, is_busy, is_watched, silences = Watchdog(2), iter([True, False]), threading.Event(), []

    def work():
        if not next(is_busy):
            with lanes.turn(), watchdog.watching(is_trial=True):
                is_watched.set()
                while not silences:
                    lanes.wait_for_device()
            return
        is_watched.wait()
        with lanes.turn(), watchdog.watching(is_trial=True):
            threading.Event().wait(0.2)  # For the other to queue up behind us.
            watchdog.tick(600)
            heartbeat()
            silences.append(watchdog.silence())

    lanes.run_in_lanes(work, 2, PretendStream)
    assert silences == [0]


def test_after_a_device_fault_no_other_lane_takes_another_step():
    is_guilty, has_begun, steps = iter([True, False]), threading.Event(), []

    def work():
        if next(is_guilty):
            has_begun.wait()
            with lanes.turn():
                steps.append("fault")
                raise DeviceFault
        with lanes.turn():
            has_begun.set()
            while "fault" not in steps[:-1]:
                steps.append("step")
                lanes.count_step()

    with pytest.raises(DeviceFault):
        lanes.run_in_lanes(work, 2, PretendStream)
    threading.Event().wait(0.1)
    assert steps[-1] == "fault"


@pytest.mark.parametrize(
    ("side", "free_gib", "count"), [(28, 139, 8), (28, 7, 4), (64, 14, 4), (224, 22, 2), (224, 5, 1), (1024, 139, 1)]
)
def test_the_number_of_lanes_follows_the_image_size_and_the_free_memory(side, free_gib, count):
    assert gpu_lanes((side, side), free_gib * 2**30) == count
