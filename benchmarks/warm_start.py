"""Regret of warm and cold sweeps, replayed over the recorded grid of search.py.

The earlier sweep is replayed over a second recording, with another seed, 2,000 of the 5,000 training images and a
narrower range of learning rates.

python benchmarks/warm_start.py FOLDER [REPLAYS [STRATEGY...]]
"""

import sys
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path

import numpy as np
import optuna

from search import GRID, record
from spotsweep.preflight.warm_start import earlier_trials
from spotsweep.search.searcher import Searcher
from spotsweep.spec.spec import Spec
from spotsweep.state.sweep import Sweep
from spotsweep.store import FolderStore

TRIALS = 20
BUDGETS = (1, 5, 10, 20)
EARLIER_SPLITS = {"train": slice(2_000), "val": slice(50_000, 52_000)}
RATES = Spec(GRID).space["optimizer"]["lr"].options
EARLIER_RANGES = {"middle": RATES[2:6], "too low": RATES[:3], "too high": RATES[5:]}


def key_of(params):
    return tuple(sorted((key, f"{value:.5g}" if key == "optimizer.lr" else value) for key, value in params.items()))


@cache
def recorded(folder):
    return {key_of(trial.params): trial for trial in Sweep(FolderStore(folder / "sweep")).trials().values()}


def replay(folder, strategy, seed, rates=RATES, earlier=()):
    """Return the trials of one sweep, by number."""
    optimizer = GRID["optimizer"] | {"lr": {"log": [rates[0], rates[-1]], "steps": len(rates)}}
    spec = Spec(GRID | {"seed": seed, "optimizer": optimizer, "search": {"strategy": strategy, "trials": TRIALS}})
    searcher = Searcher(spec, optuna.storages.InMemoryStorage(), "sweep", earlier=earlier)
    trials = {}
    for number in range(TRIALS):
        _, params = searcher.propose(number)
        trials[number] = recorded(folder)[key_of(params)].model_copy(update={"number": number})
        searcher.tell({number: trials[number]}, 1)
    return trials


def best_so_far(folder, strategy, earlier_rates, seed):
    """Return the best score after each trial. Without `earlier_rates`, the sweep is cold."""
    earlier = []
    if earlier_rates:
        sweep = Sweep(FolderStore(folder / "earlier" / "sweep"))
        replayed = replay(folder / "earlier", "tpe", 10_000 + seed, earlier_rates)
        sweep.trials = lambda: replayed
        earlier = earlier_trials(sweep, None)
    trials = replay(folder, strategy, seed, earlier=earlier)
    return np.maximum.accumulate([trial.score or 0 for trial in trials.values()])


def main(folder, replays, strategies):
    record(folder)
    record(folder / "earlier", EARLIER_SPLITS, seed=1)
    top = max(trial.score or 0 for trial in recorded(folder).values())
    print(f"| Searcher | Earlier range | {' | '.join(map(str, BUDGETS))} | Trials to match {TRIALS} cold ones |")
    with ProcessPoolExecutor() as pool:
        for strategy in strategies:
            for name, rates in {"none (cold)": None, **EARLIER_RANGES}.items():
                scores = list(pool.map(partial(best_so_far, folder, strategy, rates), range(replays)))
                regret = 100 * (top - np.array(scores))
                means = regret.mean(0)
                errors = regret.std(0) / replays**0.5
                if not rates:
                    target = means[-1]
                cells = [f"{means[budget - 1]:.2f} ± {errors[budget - 1]:.2f}" for budget in BUDGETS]
                needed = next((count for count, mean in enumerate(means, 1) if mean <= target), f"over {TRIALS}")
                print(f"| {strategy} | {name} | {' | '.join(cells)} | {needed} |", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 100, sys.argv[3:] or ("tpe", "gp"))
