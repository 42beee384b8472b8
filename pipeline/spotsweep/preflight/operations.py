"""Counting what a model does for one image, in a process of its own, since a user's model may hang or crash."""

import json
import pickle
import subprocess
import sys
from contextlib import suppress
from dataclasses import astuple, dataclass
from pathlib import Path

from spotsweep.data.cache import read_cached, write_cached
from spotsweep.filesystem import home
from spotsweep.hashing import digest
from spotsweep.spec.data_spec import DataSpec
from spotsweep.spec.recipe import Model, Recipe
from spotsweep.spec.resolve import ResolvedRecipe, resolve
from spotsweep.store import on_disk

ARGUMENTS = "job.pickle"
TIMEOUT_SECONDS = 120
MAX_CACHED_COUNTS = 500


@dataclass(frozen=True)
class Operations:
    """The work of a forward pass for one image."""

    flops: float
    activations: float  # The values that the layers write. They stand for the traffic to memory.
    layers: float


def count_operations(
    recipes: list[ResolvedRecipe], shape: DataSpec, code: dict[str, bytes], *, cached_only: bool = False
) -> list[Operations | None]:
    """Return the operations of each recipe's model, or None for one that could not be built.

    `code` holds the user's files. Counting takes a few seconds, to import torch, so the counts are cached.
    """
    folder = home("cache", "operations")
    files = [folder / digest(recipe.model.architecture, shape, code) for recipe in recipes]
    uncounted = {file: recipe for file, recipe in zip(files, recipes, strict=True) if read_cached(file) is None}
    if uncounted and not cached_only:
        with on_disk(code | {ARGUMENTS: pickle.dumps((uncounted, shape))}) as job, suppress(subprocess.TimeoutExpired):
            command = [sys.executable, "-P", "-m", __name__, str(job)]
            subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=TIMEOUT_SECONDS)
    return [Operations(*json.loads(count)) if count else None for count in map(read_cached, files)]


def _count(recipe: ResolvedRecipe, shape: DataSpec, files: Path) -> Operations:
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    from spotsweep.training.network import Network

    untrained = Model(**recipe.model.architecture, pretrained=False if recipe.model.timm_name else None)
    network = Network(resolve(Recipe(model=untrained), train_images=1), shape, files)
    sizes = []

    def record(layer: torch.nn.Module, inputs: object, output: object) -> None:
        if isinstance(output, torch.Tensor) and not isinstance(layer, torch.nn.Identity | torch.nn.Dropout):
            sizes.append(output.numel())

    for layer in network.modules():
        if not list(layer.children()):
            layer.register_forward_hook(record)
    with FlopCounterMode(display=False) as counter:
        network(torch.zeros(1, shape.channels, *shape.size))
    return Operations(counter.get_total_flops(), sum(sizes), len(sizes))


def main(job: Path) -> None:
    uncounted, shape = pickle.loads((job / ARGUMENTS).read_bytes())
    for file, recipe in uncounted.items():
        with suppress(Exception):  # The dry run, or the trial, says what is wrong with the model.
            write_cached(file, json.dumps(astuple(_count(recipe, shape, job))).encode(), room=MAX_CACHED_COUNTS)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
