"""The stacks that spotsweep is timed against. Each fills the machine: a one-thread process on each core, or a GPU.

    python peers.py U|F|H ROW FOLDER

U: Optuna, Lightning, a torchvision DataLoader and MLflow.
F: Optuna, and a plain loop over resident tensors with kornia.
H: a bare loop tuned by hand, with channels-last, bfloat16, fused Adam and one warp. It saves and tracks nothing.
"""

import copy
import logging
import multiprocessing
import os
import sys
import warnings
from functools import cache
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

import nets
from fashion import fashion_mnist
from work import BRIGHTNESS, PRETRAINED, ROTATE_DEG, ROWS, SHIFT

PEER, WORK, FOLDER = sys.argv[1], ROWS[sys.argv[2]], Path(sys.argv[3])
DEVICE = "cuda" if sys.argv[2].startswith("gpu") else "cpu"
MEAN, STD = ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]) if WORK.on_photos else ([0.286], [0.353])
SPLITS = ("train", "val", "test")


def network():
    if not WORK.on_photos:
        return getattr(nets, WORK.model)(1, 28, 10)
    import timm

    model = timm.create_model(PRETRAINED, pretrained=True, num_classes=10).requires_grad_(WORK.model != "frozen")
    model.fc.requires_grad_(True)
    return model


@cache
def tensors():
    """uint8 images and labels, for each split."""
    if WORK.on_photos:
        from torchvision.datasets import ImageFolder
        from torchvision.transforms import v2

        load = v2.Compose([v2.Resize((224, 224)), v2.ToImage()])
        pairs = (zip(*ImageFolder(FOLDER / "photos" / split, load), strict=True) for split in SPLITS)
        return [(torch.stack(images), torch.tensor(labels)) for images, labels in pairs]
    images, labels, test_images, test_labels = (torch.tensor(array) for array in fashion_mnist())
    pairs = (images[:54_000], labels[:54_000]), (images[54_000:], labels[54_000:]), (test_images, test_labels)
    return [(images[:, None], labels.long()) for images, labels in pairs]


def usual(lr):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.loggers import MLFlowLogger
    from torch.utils.data import DataLoader, Dataset
    from torchvision.datasets import ImageFolder
    from torchvision.transforms import InterpolationMode, v2

    class Arrays(Dataset):
        def __init__(self, split, transform):
            (self.images, self.labels), self.transform = tensors()[SPLITS.index(split)], transform

        def __len__(self):
            return len(self.labels)

        def __getitem__(self, index):
            return self.transform(self.images[index]), self.labels[index]

    def loader(split):
        steps = [v2.Resize((224, 224)), v2.ToImage()] * WORK.on_photos + [v2.RandomHorizontalFlip()] * (
            split == "train"
        )
        if split == "train" and not WORK.on_photos:
            steps += [
                v2.RandomAffine(ROTATE_DEG, (SHIFT, SHIFT), interpolation=InterpolationMode.BILINEAR),
                v2.ColorJitter(BRIGHTNESS),
            ]
        transform = v2.Compose([*steps, v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)])
        dataset = ImageFolder(FOLDER / "photos" / split, transform) if WORK.on_photos else Arrays(split, transform)
        workers = os.cpu_count() if DEVICE == "cuda" else 0
        return DataLoader(
            dataset, WORK.batch_size, shuffle=split == "train", num_workers=workers, pin_memory=bool(workers)
        )

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = network().train(WORK.model != "frozen")

        def training_step(self, batch):
            return F.cross_entropy(self.model(batch[0]), batch[1])

        def validation_step(self, batch):
            self.log("accuracy", (self.model(batch[0]).argmax(1) == batch[1]).float().mean())

        def configure_optimizers(self):
            return torch.optim.Adam([p for p in self.parameters() if p.requires_grad], lr)

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    best, model = ModelCheckpoint(FOLDER / f"checkpoints-{lr}", monitor="accuracy", mode="max"), Classifier()
    logger = MLFlowLogger("Default", tracking_uri=f"sqlite:///{os.environ['SPOTSWEEP_HOME']}/mlflow/mlflow.db")
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}
    trainer = lightning.Trainer(
        accelerator=DEVICE, devices=1, max_epochs=WORK.epochs, callbacks=[best], logger=logger, **quiet
    )
    trainer.fit(model, loader("train"), loader("val"))
    return best.best_model_score.item(), lambda: trainer.validate(model, loader("test"), best.best_model_path, False)[
        0
    ]["accuracy"]


def with_kornia():
    from kornia import augmentation as K

    steps = [K.RandomHorizontalFlip()]
    if not WORK.on_photos:
        brightness = (1 - BRIGHTNESS, 1 + BRIGHTNESS)
        steps += [K.RandomAffine(ROTATE_DEG, (SHIFT, SHIFT), p=1), K.RandomBrightness(brightness, p=1)]
    return torch.nn.Sequential(*steps)


def one_warp(images):
    angle, x, y, flip, light = torch.rand(5, len(images), device=DEVICE) * 2 - 1
    cos, sin, flip = (angle * np.radians(ROTATE_DEG)).cos(), (angle * np.radians(ROTATE_DEG)).sin(), flip.sign()
    theta = torch.stack([cos * flip, sin * flip, 2 * SHIFT * x, -sin, cos, 2 * SHIFT * y], 1).view(-1, 2, 3)
    images = F.grid_sample(images, F.affine_grid(theta, images.shape, align_corners=False), align_corners=False)
    return images.mul_(1 + BRIGHTNESS * light.view(-1, 1, 1, 1)).clamp_(max=1)


def resident(lr):
    tuned = PEER == "H"
    train, val, test = ((images.to(DEVICE), labels.to(DEVICE)) for images, labels in tensors())
    mean, std = (torch.tensor(values, device=DEVICE).view(-1, 1, 1) for values in (MEAN, STD))
    model, augment = network().to(DEVICE), one_warp if tuned else with_kornia()
    model.to(memory_format=torch.channels_last if tuned else torch.contiguous_format)
    groups = [{"params": [p for name, p in model.named_parameters() if not name.startswith("fc.")]}]
    if WORK.on_photos:  # A new classifier gets ten times the rate, as in spotsweep.
        groups.append({"params": model.fc.parameters(), "lr": 10 * lr})
    optimizer, best = torch.optim.Adam(groups, lr, fused=tuned or None), (0, None)

    @torch.no_grad()
    def accuracy(model, images, labels):
        logits = torch.cat([model.eval()((part / 255 - mean) / std) for part in images.split(WORK.batch_size)])
        return (logits.argmax(1) == labels).float().mean().item()

    for _ in range(WORK.epochs):
        model.train()
        for rows in torch.randperm(len(train[1]), device=DEVICE).split(WORK.batch_size):
            images = (augment(train[0][rows] / 255) - mean) / std
            with torch.autocast(
                DEVICE, torch.bfloat16, enabled=tuned and torch.cpu.get_capabilities().get("avx512_bf16")
            ):
                loss = F.cross_entropy(model(images), train[1][rows])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        if (score := accuracy(model, *val)) > best[0]:
            best = score, copy.deepcopy(model)
    return best[0], lambda: accuracy(best[1], *test)


def share(rates, results):
    """Train some of the rates, and report the validation and test accuracy of the best."""
    torch.set_num_threads(1)
    outcomes = []

    def objective(lr):
        outcomes.append((usual if PEER == "U" else resident)(lr))
        return outcomes[-1][0]

    if PEER == "H":
        list(map(objective, rates))
    else:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        study = optuna.create_study(direction="maximize", sampler=optuna.samplers.GridSampler({"lr": rates}))
        study.optimize(lambda trial: objective(trial.suggest_categorical("lr", rates)))
    score, test = max(outcomes, key=lambda outcome: outcome[0])
    results.put((score, test()))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    # What the processes share is loaded once, before they fork.
    import torch._dynamo

    for module in {"U": ["lightning", "mlflow", "torchvision"], "F": ["kornia"], "H": []}[PEER]:
        __import__(module)
    if PEER != "H":
        import optuna
    if not WORK.on_photos:
        tensors()
    count, context = min(WORK.trials, 1 if DEVICE == "cuda" else os.cpu_count()), multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    processes = [context.Process(target=share, args=(WORK.rates[index::count], results)) for index in range(count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert not any(process.exitcode for process in processes)
    print(max(results.get() for _ in processes)[1])
