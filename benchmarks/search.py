"""Regret against compute for each strategy and pruner, replayed over one recorded grid of learning curves.

python benchmarks/search.py FOLDER [REPLAYS [STRATEGY...]]
"""

import sys
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from itertools import product
from pathlib import Path

import numpy as np
import optuna

import spotsweep_flows
from fashion import fashion_mnist
from spotsweep.search.searcher import Searcher
from spotsweep.spec.load import dump
from spotsweep.spec.spec import Spec
from spotsweep.state.sweep import Sweep
from spotsweep.store import FolderStore

EPOCHS = 12
BUDGETS = (5, 10, 20)  # In trials of full length.
GRID = {
    "name": "search-benchmark",
    "data": {"source": "subset.npz"},
    "model": {"name": "mlp"},
    "optimizer": {"name": {"choice": ["rmsprop", "adamw"]}, "lr": {"log": [3e-5, 1e-1], "steps": 8}},
    "augment": {"shift": {"choice": [0, 0.04]}},
    "regularize": {"dropout": {"uniform": [0, 0.6], "steps": 3}, "l2": {"log": [1e-6, 1e-2], "steps": 3}},
    "train": {"epochs": EPOCHS, "patience": None},
    "search": {"strategy": "grid"},
}
SPLITS = {"train": slice(5_000), "val": slice(50_000, 55_000)}


def record(folder, splits=SPLITS, seed=0):
    folder.mkdir(exist_ok=True, parents=True)
    if not (folder / "sweep" / "result.json").exists():
        images, labels, test_images, test_labels = fashion_mnist()
        arrays = {f"{n}_{s}": a[rows] for s, rows in splits.items() for n, a in (("x", images), ("y", labels))}
        np.savez(folder / "subset.npz", **arrays, x_test=test_images[:500], y_test=test_labels[:500])
        (folder / "grid.yaml").write_text(dump(GRID | {"seed": seed}))
        spotsweep_flows.run(folder / "grid.yaml", out=folder / "sweep")


@cache
def recorded(folder):
    return {
        tuple(sorted(trial.params.items())): trial for trial in Sweep(FolderStore(folder / "sweep")).trials().values()
    }


def replay(folder, strategy, pruner, seed):
    """The best completed score within each budget, and whether a pruned trial would have beaten the last of those."""
    spec = Spec(GRID | {"seed": seed, "search": {"strategy": strategy, "pruner": pruner, "trials": 200}})
    search, spent, best, pruned, scores = Searcher(spec, optuna.storages.InMemoryStorage(), "sweep"), 0, 0.1, 0, {}
    for number in range(len(spec.plan)):
        trial = recorded(folder)[tuple(sorted(search.propose(number)[1].items()))]
        state = trial.state
        for epoch, values in enumerate(trial.curves[0], 1):
            spent += 1
            if epoch < EPOCHS and search.should_prune(number, epoch, values.val_score):
                state = "pruned"
                break
        scores |= {budget: best for budget in BUDGETS if spent > budget * EPOCHS and budget not in scores}
        if len(scores) == len(BUDGETS):
            break
        best, pruned = (
            (max(best, trial.score), pruned) if state == "complete" else (best, max(pruned, trial.score or 0))
        )
        search.tell({number: trial.model_copy(update={"state": state})}, 1)
    return [*scores.values(), pruned > best]


def main(folder, replays, strategies):
    record(folder)
    top = max(trial.score or 0 for trial in recorded(folder).values())
    print(f"| Searcher | Pruner | {' | '.join(f'{budget} trials' for budget in BUDGETS)} | Winner lost |")
    with ProcessPoolExecutor() as pool:
        for strategy, pruner in product(strategies, ("none", "median", "halving", "hyperband")):
            rows = np.array(
                list(pool.map(replay, *zip(*((folder, strategy, pruner, s) for s in range(replays)), strict=True)))
            )
            regret = 100 * (top - rows[:, :-1])
            cells = [
                f"{mean:.2f} ± {error:.2f}"
                for mean, error in zip(regret.mean(0), regret.std(0) / replays**0.5, strict=True)
            ]
            print(f"| {strategy} | {pruner} | {' | '.join(cells)} | {rows[:, -1].mean():.0%} |", flush=True)


if __name__ == "__main__":
    main(
        Path(sys.argv[1]),
        int(sys.argv[2]) if len(sys.argv) > 2 else 100,
        sys.argv[3:] or ("grid", "random", "tpe", "gp"),
    )
