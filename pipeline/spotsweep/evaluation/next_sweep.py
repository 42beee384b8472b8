"""The sweep file to run next: it warm-starts from this sweep, and widens each range whose edge won."""

import math
import re
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

from spotsweep.errors import BadInput
from spotsweep.formatting import brief
from spotsweep.spec import space
from spotsweep.spec.config import Config
from spotsweep.spec.load import dump, with_changes
from spotsweep.spec.nearest import Pick, nearest
from spotsweep.spec.references import relocated
from spotsweep.spec.spec import DEFAULT_TRIALS, Spec, Tree
from spotsweep.state.records import Trial

EDGE = 0.1  # The share of a range, at each end, that counts as its edge.
EXTENSIONS = (1 / 2, 1 / 4, 1 / 8)  # As shares of a range's length. The first that the setting allows is taken.
HEADER = "# Written with the sweep's report, and replaced with it. To change it, copy it first.\n"

Change = tuple[Tree, str]  # A changed sweep file, and a sentence that says what has changed and why.


@dataclass(frozen=True)
class NextSweep:
    text: str
    changes: list[str]


def next_sweep(spec: Spec, winner: Trial, remedies: dict[str, Any], folder: Path) -> NextSweep:
    """Return a sweep file that works from any folder. `remedies` are values to try beside the winner's."""
    tree = _warm_started(spec, folder)
    settings = space.flatten(winner.recipe.model_dump(mode="json")) | winner.params
    changes = []

    def take_first_valid(options: Iterator[Change]) -> None:
        nonlocal tree
        for changed, sentence in options:
            if _is_valid(changed, max_trials=max(2 * len(spec.plan), DEFAULT_TRIALS)):
                tree = changed
                changes.append(sentence)
                return

    if not winner.recipe.model.is_probe_only:  # A probe says nothing about the ranges of fine-tuning.
        for name, pick in nearest(spec.space, settings).picks.items():
            take_first_valid(_widenings(tree, name, pick))
    for key, value in remedies.items():
        if not space.is_under(key, *spec.swept) and settings[key] != value:
            section, leaf = key.split(".")
            changed = with_changes(tree, {section: {leaf: {"choice": [settings[key], value]}}})
            take_first_valid(iter([(changed, f"{key}: {brief(value)} is tried beside {brief(settings[key])}.")]))
    in_order = {section: tree[section] for section in Config.model_fields if section in tree}
    return NextSweep(HEADER + dump(relocated(in_order, folder)), changes)


def _warm_started(spec: Spec, folder: Path) -> Tree:
    """Return the sweep file without its defaults. It logs to the same experiment, and registers the same model."""
    config = spec.config
    defaults = Config.model_validate({"data": {"source": "?"}}).model_dump(mode="json")
    del defaults["model"]["name"]  # A file that names no model may get pretrained ones.
    tree = _without_defaults(spec.tree, defaults)
    tree.pop("schedule", None)
    stem, number = re.fullmatch(r"(.*?)(?:-(\d{1,3}))?", config.name).groups()  # type: ignore[union-attr]
    changes = {
        "name": f"{stem[:75]}-{int(number or 1) + 1}",
        "search": {"warm_start": str(folder)},
        "mlflow": {
            "experiment": config.mlflow.experiment or config.name,
            "model_name": config.mlflow.model_name or config.name,
        },
    }
    tree = with_changes(tree, changes)
    if spec.backbones and not config.search.fine_tune:  # That was for want of a GPU, which the next run may have.
        tree["search"].pop("fine_tune")
    return tree


def _without_defaults(tree: Tree, defaults: Tree) -> Tree:
    kept = {}
    for key, value in tree.items():
        if isinstance(value, dict) and isinstance(defaults.get(key), dict):
            value = _without_defaults(value, defaults[key]) or defaults[key]
        if key not in defaults or value != defaults[key]:
            kept[key] = value
    return kept


def _is_valid(tree: Tree, max_trials: int) -> bool:
    try:
        return len(Spec(tree).plan) <= max_trials
    except BadInput:
        return False


def _widenings(tree: Tree, name: str, pick: Pick) -> Iterator[Change]:
    """Yield the file with this axis widened, by less and less, if the winner lies at its edge."""
    if pick.key is None:
        return
    # An axis is named as in `optimizer[1].lr`, where the index is that of a choice's option.
    path: list[Any] = []
    for key, index in re.findall(r"([^.\[\]]+)|\[(\d+)\]", name):
        path += [key] if key else ["choice", int(index)]
    written = reduce(getitem, path, tree)
    value = pick.axis.options[int(pick.value)] if isinstance(pick.axis, space.Choice) else pick.value
    for axis, added in _wider_axes(written, value):
        changed = deepcopy(tree)
        reduce(getitem, path, changed).update(axis)
        edge = "upper" if added > value else "lower"
        yield changed, f"{pick.key}: the winner's {brief(value)} is at the {edge} edge, which moves to {brief(added)}."


def _wider_axes(written: Tree, value: Any) -> Iterator[tuple[Tree, float]]:
    """Yield wider forms of an axis as it is written, each with its new end. A list of numbers gets one more."""
    kind = next(kind for kind in space.KINDS if kind in written)
    numbers = written[kind]
    if len(numbers) < 2 or not all(map(space.is_number, numbers)):
        return
    low, high = min(numbers), max(numbers)
    is_logarithmic = kind == "log" or (kind == "choice" and low > 0)
    scale, unscale = (math.log, math.exp) if is_logarithmic else (float, float)
    length = scale(high) - scale(low)
    position = (scale(value) - scale(low)) / length
    is_list = kind == "choice"
    if (EDGE < position < 1 - EDGE) or (is_list and low < value < high):
        return
    step = length / (len(numbers) - 1)
    for extension in EXTENSIONS:
        distance = 2 * extension * step if is_list else extension * length
        end = unscale(scale(high) + distance if position > 0.5 else scale(low) - distance)
        is_whole = kind == "int" or (is_list and all(isinstance(number, int) for number in numbers))
        added = round(end) if is_whole else float(f"{end:.2g}")
        added = max(0, added) if low >= 0 else added
        if not low <= added <= high:
            yield {kind: sorted([*numbers, added]) if is_list else [min(low, added), max(high, added)]}, added
