"""Images a second in the training loop alone.

python benchmarks/steps.py cpu     the small networks on one thread, against a DataLoader with torchvision
python benchmarks/steps.py cuda    resnet50 at 224 pixels streamed from disk, against synthetic tensors
"""

import itertools
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader
from torch.utils.flop_counter import FlopCounterMode
from torchvision.transforms import InterpolationMode, v2

import nets
from fashion import TEN_CLASSES, fashion_mnist
from spotsweep.spec.data_spec import DataSpec
from spotsweep.spec.recipe import Recipe
from spotsweep.spec.references import bundle_path
from spotsweep.spec.resolve import resolve
from spotsweep.store import FolderStore
from spotsweep.training import images as images_module
from spotsweep.training import lanes
from spotsweep.training.context import TrainingContext
from spotsweep.training.device import claim_device, half_precision
from spotsweep.training.images import Images
from spotsweep.training.streams import CudaStream
from spotsweep.training.trainer import Trainer
from spotsweep.worker.resources import keep_freed_memory
from work import BRIGHTNESS, ROTATE_DEG, SHIFT

AUGMENT = {"flip": True, "rotate_deg": ROTATE_DEG, "shift": SHIFT, "brightness": BRIGHTNESS}


def ours(model, pixels, labels, device, folder):
    FolderStore(folder).put(bundle_path("nets.py:any"), Path(nets.__file__).read_bytes())
    channels, split = pixels.shape[3], Images(pixels, labels.astype(np.int64), device)
    context = TrainingContext(
        TEN_CLASSES,
        DataSpec(channels, pixels.shape[1:3], 10, [0.3] * channels, [0.3] * channels),
        split,
        len(split),
        None,
        folder,
        folder,
    )
    run = Trainer(
        resolve(Recipe(model=model, optimizer={"name": "adam"}, augment=AUGMENT, train={"batch_size": 128}), 0),
        context,
        context.holdout,
        0,
        float,
    )
    run.train_steps(lambda: run.position >= 10).item()
    began = time.monotonic()
    run.train_steps(lambda: False).item()
    return (len(pixels) - 10 * 128) / (time.monotonic() - began)


def plain(model, batches, steps, half=None, **options):
    optimizer = torch.optim.Adam(model.parameters(), **options)
    for step, (images, labels) in enumerate(itertools.islice(batches, steps + 10)):
        with torch.autocast(images.device.type, half, enabled=bool(half)):
            loss = F.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step == 9:
            loss.item()
            began = time.monotonic()
    loss.item()
    return 128 * steps / (time.monotonic() - began)


def peak(dtype):
    matrix = torch.randn(2048, 2048).to(dtype)
    matrix @ matrix
    began = time.monotonic()
    for _ in range(5):
        matrix @ matrix
    return 5 * 2 * 2048**3 / (time.monotonic() - began)


def on_cpu(folder):
    device, (images, labels, *_) = claim_device("cpu", 1), fashion_mnist()
    warp = v2.RandomAffine(ROTATE_DEG, (SHIFT, SHIFT), interpolation=InterpolationMode.BILINEAR)
    floats = v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.3], [0.3])
    transform = v2.Compose([v2.RandomHorizontalFlip(), warp, v2.ColorJitter(BRIGHTNESS), *floats])

    def collate(rows):
        return torch.stack([transform(torch.tensor(images[row, None])) for row in rows]), torch.tensor(
            labels[rows]
        ).long()

    keep_freed_memory()
    limit = peak(half_precision(device, True) or torch.float32)
    for name in ("cnn", "mlp"):
        with FlopCounterMode(display=False) as flops:
            getattr(nets, name)(1, 28, 10)(torch.zeros(1, 1, 28, 28)).sum().backward()
        speed = ours({"name": f"nets.py:{name}"}, images[..., None], labels, device, folder)
        usual = plain(getattr(nets, name)(1, 28, 10), DataLoader(range(len(images)), 128, True, collate_fn=collate), 60)
        share = speed * flops.get_total_flops() / limit
        print(
            f"{name}: {speed:,.0f} against {usual:,.0f}, {speed / usual:.1f}x; {share:.0%} of {limit / 1e9:.0f} GFLOP/s"
        )


def on_gpu(folder):
    import timm

    device, random = claim_device("cuda:0", 4), np.random.default_rng(0)
    np.save(folder / "images.npy", random.integers(256, size=(12_800, 224, 224, 3), dtype=np.uint8))
    images_module.RESIDENT_SHARE = 0
    pixels, labels = np.load(folder / "images.npy", mmap_mode="r"), random.integers(10, size=12_800)
    speeds, resnet = [], {"name": "timm/resnet50", "pretrained": False}

    def in_a_lane():
        with lanes.turn():
            speeds.append(ours(resnet, pixels, labels, device, folder))

    lanes.run_in_lanes(in_a_lane, 1, lambda: CudaStream(device))
    (speed,) = speeds
    model = timm.create_model("resnet50", num_classes=10).to(device, memory_format=torch.channels_last)
    batch = torch.randn(128, 224, 224, 3, device=device).permute(0, 3, 1, 2), torch.zeros(128, device=device).long()
    synthetic = plain(model, itertools.repeat(batch), 90, half_precision(device, True), fused=True)
    print(f"resnet50: {speed:,.0f} streamed against {synthetic:,.0f} synthetic, {speed / synthetic:.0%}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        {"cpu": on_cpu, "cuda": on_gpu}[sys.argv[1]](Path(scratch))
