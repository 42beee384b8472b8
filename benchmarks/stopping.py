"""Which epoch early stopping should keep: each rule's test accuracy, over tasks, seeds and validation splits.

python benchmarks/stopping.py FOLDER     records the runs there once, and replays the rules over them
"""

import sys
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

from fashion import TEN_CLASSES, fashion_mnist
from spotsweep.spec.data_spec import DataSpec
from spotsweep.spec.recipe import Recipe
from spotsweep.spec.resolve import resolve
from spotsweep.training import early_stopping
from spotsweep.training.context import TrainingContext
from spotsweep.training.device import claim_device
from spotsweep.training.images import Images
from spotsweep.training.trainer import Trainer

SEEDS, SPLITS, PATIENCE = 6, 12, 5
VALIDATION_SIZES = (30, 200, 1800)
HELD_OUT = 6000
CNN, MLP = {"name": "cnn", "width": 8}, {"name": "mlp"}
# Training images, the share of their labels that is wrong, epochs, and the rest of the recipe.
TASKS = {
    "cnn": (4000, 0, 15, {"model": CNN, "optimizer": {"name": "muon"}, "augment": {"flip": True, "shift": 0.07}}),
    "cnn, few images": (300, 0, 20, {"model": CNN}),
    "mlp": (5000, 0, 30, {"model": MLP}),
    "mlp, constant rate": (5000, 0, 30, {"model": MLP, "optimizer": {"schedule": "constant"}}),
    "mlp, wrong labels": (2000, 0.3, 40, {"model": MLP}),
}


def record(count, wrong, epochs, sections, seed):
    """The logits of the held-out images after each epoch."""
    device, random, curve = claim_device("cpu", 1), np.random.default_rng(seed), []
    rows = random.choice(len(IMAGES), count, replace=False)
    labels = np.where(random.random(count) < wrong, random.integers(10, size=count), LABELS[rows])
    images = Images(np.concatenate([IMAGES[rows], TEST_IMAGES]), np.concatenate([labels, TEST_LABELS]), device)
    context = TrainingContext(
        TEN_CLASSES, DataSpec(1, (28, 28), 10, [0.29], [0.35]), images, count, None, Path(), Path()
    )
    recipe = resolve(Recipe(**sections, train={"epochs": epochs, "patience": None}), count)
    run = Trainer(recipe, context, context.holdout, seed, lambda logits: curve.append(logits) or len(curve))
    while not run.done:
        run.run_epoch(lambda: False)
    return np.stack(curve)


def kept_epochs(logits, labels):
    """By each rule, from the validation logits."""

    def accuracy(logits):
        return (logits.argmax(1) == labels).mean()

    losses = [F.cross_entropy(torch.from_numpy(each), torch.from_numpy(labels)).item() for each in logits]
    curve = [{"merit": accuracy(each), "val_loss": loss} for each, loss in zip(logits, losses, strict=True)]

    def stopped(curve, warmup_epochs):
        ends = (end for end in range(len(curve)) if early_stopping.has_stalled(curve[:end], PATIENCE, warmup_epochs))
        return next(ends, len(curve))

    score_alone = stopped([epoch | {"val_loss": 0} for epoch in curve], 0)
    end = stopped(curve, int(np.ceil(0.05 * len(curve))))
    best, last = early_stopping.best_epoch(curve[:end]), end - 1
    kept = {"best, stopping by score alone": early_stopping.best_epoch(curve[:score_alone]), "best": best}
    for early_stopping.NOISE_DEVIATIONS in (0.5, 1, 1.5, 2):
        leads = best != last and early_stopping.leads_beyond_noise(logits[best], logits[last], accuracy)
        kept[f"last, unless {early_stopping.NOISE_DEVIATIONS} deviations behind"] = best if leads else last
    return kept | {"last": last}


def regrets(logits, size):
    """For each rule: points of test accuracy behind the run's best epoch, as the mean over validation splits."""
    is_right, found = logits.argmax(2) == TEST_LABELS, []
    for split in range(SPLITS):
        val, test = np.split(np.random.default_rng(split).permutation(HELD_OUT), [size])
        accuracies = 100 * is_right[:, test].mean(1)
        kept = kept_epochs(logits[:, val], TEST_LABELS[val])
        found.append([accuracies.max() - accuracies[epoch] for epoch in kept.values()])
    return dict(zip(kept, np.mean(found, 0), strict=True))


def main(folder):
    folder.mkdir(exist_ok=True)
    runs = {task: [folder / f"{task} {seed}.npy" for seed in range(SEEDS)] for task in TASKS}
    for task, files in runs.items():
        for seed, file in enumerate(files):
            if not file.exists():
                np.save(file, record(*TASKS[task], seed))
    for size in VALIDATION_SIZES:
        print(f"\n{size} validation images: {', '.join(TASKS)}; their mean, with its standard error over seeds")
        found = [[regrets(np.load(file), size) for file in files] for files in runs.values()]
        for rule in found[0][0]:
            table = np.array([[run[rule] for run in task] for task in found])
            error = table.mean(0).std(ddof=1) / SEEDS**0.5
            print(f"{rule:36}", *(f"{each:5.2f}" for each in table.mean(1)), f"| {table.mean():.2f} ± {error:.2f}")


if __name__ == "__main__":
    IMAGES, LABELS, TEST_IMAGES, TEST_LABELS = fashion_mnist()
    IMAGES, LABELS = IMAGES[..., None], LABELS.astype(np.int64)
    TEST_IMAGES, TEST_LABELS = TEST_IMAGES[:HELD_OUT, ..., None], TEST_LABELS[:HELD_OUT].astype(np.int64)
    main(Path(sys.argv[1]))
