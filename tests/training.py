"""What the tests of training share: tiny data, a model of each family, and runs on them."""

import itertools
from pathlib import Path

import numpy as np
import timm
import torch

from spotsweep.spec.data_spec import DataSpec
from spotsweep.spec.references import bundle_path
from spotsweep.store import FolderStore
from spotsweep.training.checkpoint import as_safetensors, pack, unpack, weights_sha256
from spotsweep.training.context import TrainingContext
from spotsweep.training.images import Images
from spotsweep.training.probe import ProbeTrainer
from spotsweep.training.trainer import Trainer
from support import classes_task, picture, resolved

TIMM = "timm/test_resnet.r160_in1k"
USER_CODE = """
import random, threading
import numpy as np
import torch
from torch import nn

class Viewing(nn.Module):
    def __init__(self, channels, size, classes, units=4):
        super().__init__()
        self.conv, self.head = nn.Conv2d(channels, units, 3, padding=1), nn.Linear(units * size[0] * size[1], classes)

    def forward(self, images):
        return self.head(self.conv(images).relu().view(images.shape[0], -1))

def linear(channels, size, classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(channels * size[0] * size[1], classes))

class Odd(nn.Sequential):
    def __init__(self, channels, size, classes, habit):
        super().__init__(nn.Flatten(), nn.Linear(channels * size[0] * size[1], 8), nn.ReLU(), nn.Linear(8, classes))
        self.habit, self.calls, self.epochs, self.own, self.lock = habit, 0, 0, random.Random(0), threading.Lock()
        self.register_buffer("mean", torch.zeros(()))

    def train(self, mode=True):
        self.epochs += mode and self.habit == "counts epochs"
        return super().train(mode)

    def forward(self, images):
        if self.training:
            match self.habit:
                case "waits":
                    images = images / images.max().item()
                case "draws":
                    images = images * random.random() * np.random.rand()
                case "has its own generator":
                    images = images * self.own.random()
                case "counts steps":
                    self.calls += 1
                case "replaces a buffer":
                    self.mean = 0.5 * self.mean + images.mean()
                case "has no deterministic kernel":
                    images = images + images.new_zeros(1).put_(images.new_zeros(1).long(), images.new_ones(1))
        return super().forward(images * (1 + 0.1 * self.calls + self.epochs) - self.mean)

def adamax(parameters, lr, eps=1e-8):
    return torch.optim.Adamax(parameters, lr, eps=eps)
"""
FAMILIES = {
    "mlp": {"name": "mlp", "width": 6},
    "cnn": {"name": "cnn", "width": 4},
    "resnet9": {"name": "resnet9", "width": 2},
    "timm": {"name": TIMM},
    "frozen": {"name": TIMM, "freeze": "backbone"},
    "own": {"name": "own.py:Viewing"},
}


def make_context(folder, device):
    files = FolderStore(folder)
    files.put(bundle_path("own.py:any"), USER_CODE.encode())
    torch.manual_seed(0)
    files.put(bundle_path(TIMM), as_safetensors(timm.create_model(TIMM[5:], zero_init_last=False).state_dict()))
    labels = np.array([0] * 12 + [1] * 6 + [2] * 3 + [0, 1, 2] * 2)
    seeds = [*range(21), *range(50, 56)]
    pixels = np.stack([picture(label, seed, (8, 12)) for label, seed in zip(labels, seeds, strict=True)])
    return context_of(Images(pixels, labels, device), 21, DataSpec(3, (8, 12), 3, [0.3] * 3, [0.2] * 3), folder)


def context_of(images, train_count, data_spec, folder, task=None):
    def folds(count):
        return np.arange(len(images)) % count

    task = task or classes_task([1] * data_spec.classes)
    return TrainingContext(task, data_spec, images, train_count, folds, Path(folder), Path(folder))


def start(context, model, objective=None, **sections):
    rising = itertools.count()
    train = {"epochs": 2, "batch_size": 10} | sections.pop("train", {})
    recipe = resolved(context.task.learning_rates, model=model, train=train, **sections)
    kind = ProbeTrainer if recipe.model.is_probe_only else Trainer
    return kind(recipe, context, context.holdout, 1, objective or (lambda _: next(rising)))


def finish(run):
    while not run.done:
        run.run_epoch(lambda: False)
    assert not run.progress.diverged
    return weights_sha256({key: value.cpu() for key, value in run.network.state_dict().items()})


def resumed(context, model, steps, **sections):
    run = start(context, model, **sections)
    while run.position < steps and not run.done:
        run.run_epoch(lambda: True)
    state, run = pack(run.state_dict()), start(context, model, **sections)
    run.load_state_dict(unpack(state))
    return run
