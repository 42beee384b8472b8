"""A validated sweep file: its fixed settings, its search space and its plan of trials."""

import math
import random
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, zip_longest
from typing import Any

from pydantic import ValidationError

from spotsweep.errors import BadInput, suggest
from spotsweep.hashing import stable_seed
from spotsweep.spec import space
from spotsweep.spec.config import MAX_TRIALS, SWEEPABLE, Config
from spotsweep.spec.recipe import Recipe

# These settings may change between the runs of one sweep.
CHANGEABLE = (
    "name",
    "cloud",
    "evaluate",
    "mlflow",
    "schedule",
    "notify",
    "data.source",  # The data is compared by its contents instead of its address.
    "data.labels",
    "data.label_pattern",
    "data.task",
    "data.tag_separator",
    "data.check_labels",
    "data.exclude",
    "data.keep_masks",
    "train.device",
    "train.cuda_graph",
    "search.trials",
    "search.fine_tune",
    "search.workers",
    "search.threads",
    "search.max_minutes",
    "search.stall_minutes",
)
MACHINE_SETTINGS = {"train.device", "train.cuda_graph"}  # They say where and how fast to train, and not what.
TRAINING_SECTIONS = ("model", "optimizer", "augment", "regularize", "train")
DEFAULT_TRIALS = 20
MAX_GRID = 100_000
CORNERS_CHECKED = 300
NUMBER_WITH_UNIT = re.compile(r"[-+$€£]?\s*\.?\d[\d\s.,_'e+-]*[a-z%$€£]*", re.IGNORECASE)  # Such as 0,001, 10k and 5%.
HINTS = {
    "model.pretrained": "To start from an earlier sweep's winner, give its folder as model.weights. For a published "
    "network, write model.name: timm/<name>. To load a file of your own, do so in a model.name: my_net.py:build.",
    "model.weights": "Give the folder of an earlier sweep. For a timm model's published weights, see model.pretrained.",
    "search.warm_start": "Give the folder of an earlier sweep, such as runs/photos.",
}

Tree = dict[str, Any]


@dataclass(frozen=True)
class PlannedTrial:
    """The sweep's plan has one of these for each trial that it asks for."""

    group: int  # Indexes Spec.groups.
    grid_index: int | None  # None when a sampler chooses the point.


class Spec:
    """A spec validates a sweep file, and holds its fixed settings, its search space and its plan of trials."""

    def __init__(self, tree: Tree) -> None:
        self.given: Tree = {key: {} if value is None else value for key, value in tree.items()}
        self.space: Tree = space.parse(self.given)
        self.swept = list(dict.fromkeys(key for key, _ in space.axes(self.space)))
        for key in self.swept:
            if key == "train.device" or not space.is_under(key, *SWEEPABLE):
                raise BadInput(f"{key}: cannot be swept. Give it one value.")
        # The settings that cannot be swept are the same at every point; read them here.
        self.config, *others = (validate(point) for point in self._corners())
        self.corners = [config.recipe for config in (self.config, *others)]
        self._refuse_conflicts_with_weights()
        if not self.config.model.awaits_architecture:
            self._refuse_ignored_settings()
        self.backbones = self._backbones()  # Those of `search.probe_backbones`. Their probes are the first trials.
        self.groups = self._groups()
        self.plan = [PlannedTrial(0, None) for _ in self.backbones]
        if not self.backbones or self.config.search.fine_tune:
            self.plan += self._plan()

    @cached_property
    def tree(self) -> Tree:
        """This is the sweep file with its defaults filled in, so that a stored sweep outlives a change of defaults."""
        resolved = self.config.model_dump(mode="json")
        for key in self.swept:
            section, *rest = key.split(".")
            if section in self.swept:
                resolved[section] = self.given[section]
            else:
                resolved[section][rest[0]] = self.given[section][rest[0]]
        if self.config.model.awaits_architecture:
            resolved["model"] = self.given["model"]
        return resolved

    @property
    def identity(self) -> dict[str, Any]:
        """A change to any of these settings, which are given by dotted key, makes a sweep another sweep."""
        flat = space.flatten(self.tree)
        changeable = [key for key in CHANGEABLE if key not in self.swept]
        return {key: flat[key] for key in flat if not space.is_under(key, *changeable)}

    @property
    def allows_graphs(self) -> bool:
        """CUDA graphs are allowed until `train.cuda_graph` is turned off, even for trials that began with it on."""
        return any(recipe.train.cuda_graph for recipe in self.corners)

    @property
    def is_minimal(self) -> bool:
        """Whether the file says nothing about what to train, or how."""
        keys = space.flatten(self.given).keys() - MACHINE_SETTINGS
        says_how = any(space.is_under(key, *TRAINING_SECTIONS, "search.probe_backbones") for key in keys)
        return not (says_how or self.swept or self.config.search.strategy == "grid")

    @property
    def searched(self) -> range:
        """The numbers of the trials whose points the search chooses, which are all but the probes."""
        return range(len(self.backbones), len(self.plan))

    def is_probe(self, number: int) -> bool:
        """Whether a trial is the probe of one of the `backbones`."""
        return number < len(self.backbones)

    def probe_recipe(self, number: int) -> Recipe:
        balance = "none" if "data.balance" in self.swept else self.config.data.balance
        recipe = Recipe(model=self.config.model, train=self.config.train, balance=balance)
        return recipe.with_model(name=self.backbones[number], freeze="backbone", probe=True)

    def networks(self, recipe: Recipe) -> int:
        """Return how many networks a trial trains. A probe does not depend on its seed, so it is not repeated."""
        search = self.config.search
        return (search.folds or 1) * (1 if recipe.model.is_probe_only else search.repeats)

    def params(self, point: Tree) -> dict[str, Any]:
        """Return the values that a point gives to the swept keys."""
        flat = space.flatten(point)
        params: dict[str, Any] = {}
        for parent in self.swept:
            params |= {key: value for key, value in flat.items() if space.is_under(key, parent)}
        return params

    def _corners(self) -> Iterator[Tree]:
        """Yield points that between them have each section at its extremes. Sections are validated independently."""
        sections = space.corners(self.space)
        sizes = {key: int(space.size(section)) for key, section in sections.items()}
        pick = random.Random(0).randrange
        for index in range(min(max(sizes.values(), default=1), CORNERS_CHECKED)):
            point = {}
            for key, size in sizes.items():
                corner = index % size if size <= CORNERS_CHECKED else pick(size)
                point[key] = space.nth(sections[key], corner)
            yield point

    def _refuse_conflicts_with_weights(self) -> None:
        if not any(recipe.model.weights for recipe in self.corners):
            return
        if {"model", "model.weights"} & set(self.swept):
            raise BadInput("model.weights: cannot be swept, or be inside a choice. Give it one value.")
        if self.config.search.probe_backbones:
            raise BadInput(
                "search.probe_backbones: chooses a backbone, and model.weights has one already. Remove one of them. "
                "To choose again on the earlier splits, use search.warm_start."
            )
        if self.config.search.folds:
            raise BadInput(
                "search.folds: would validate on images that the weights of model.weights were trained on. Remove it."
            )

    def _refuse_ignored_settings(self) -> None:
        """Refuse the settings that have no effect on a model. A section cannot do that, since it sees no other."""
        for recipe in self.corners:
            timm_only = {
                "optimizer.layer_decay": recipe.optimizer.layer_decay,
                "regularize.drop_path": recipe.regularize.drop_path,
            }
            for key in filter(timm_only.get, timm_only):
                if other := next((each.model for each in self.corners if not each.model.timm_name), None):
                    raise BadInput(f"{key}: needs a timm/ model, and the sweep has {other.name}. Remove it.")
        if all(recipe.model.is_probe_only for recipe in self.corners):
            for section in ("optimizer", "augment", "regularize"):
                if any(getattr(recipe, section) != getattr(Recipe(), section) for recipe in self.corners):
                    raise BadInput(f"{section}: has no effect on a linear probe. Remove it, or model.probe.")

    def _backbones(self) -> list[str]:
        if not self.config.search.probe_backbones:
            return []
        if self.config.search.compare:
            raise BadInput("search.compare: cannot be used with search.probe_backbones. Remove one of them.")
        sweeps_more = any(space.is_under(key, "model") and key != "model.name" for key in self.swept)
        if sweeps_more or not all(recipe.model.is_pretrained for recipe in self.corners):
            raise BadInput(
                "search.probe_backbones: needs pretrained models, as in model: {name: {choice: [timm/a, timm/b]}}, "
                "and no other swept key under model."
            )
        return list(dict.fromkeys(recipe.model.name for recipe in self.corners))

    def _groups(self) -> list[tuple[Any, Tree]]:
        """Return each value of `search.compare` with its subspace. Without it, the whole space is one group."""
        if self.backbones:  # The name is not searched: each trial gets that of the best probe.
            return [(None, space.split(self.space, ["model", "name"])[self.backbones[0]])]
        if (key := self.config.search.compare) is None:
            return [(None, self.space)]
        groups = space.split(self.space, key.split("."))
        if len(groups) < 2:
            raise BadInput(f"search.compare: {key} must be swept as a choice. {suggest(key, self.swept)}")
        return list(groups.items())

    def _plan(self) -> list[PlannedTrial]:
        """Return the trials in order, with the groups taking turns. Raising `search.trials` only adds to the end."""
        search = self.config.search
        count = len(self.groups)
        if search.trials and search.trials % count:
            more = math.ceil(search.trials / count) * count
            raise BadInput(f"search.trials: {count} values are compared, and each needs an equal share. Use {more}.")
        whole_grid = search.strategy == "grid" and not search.trials
        share = math.inf if whole_grid else math.ceil((search.trials or DEFAULT_TRIALS) / count)
        group_plans = [self._plan_group(group, share) for group in range(count)]
        if (total := sum(map(len, group_plans))) > MAX_TRIALS:
            raise BadInput(f"search.trials: the grid has {total:,} points, over {MAX_TRIALS:,}. Set search.trials.")
        interleaved = chain.from_iterable(zip_longest(*group_plans))
        return [trial for trial in interleaved if trial is not None]

    def _plan_group(self, group: int, share: float) -> list[PlannedTrial]:
        """Plan at most `share` trials for one group."""
        _, subspace = self.groups[group]
        points = space.size(subspace)
        # Trials share their seeds, so training a point twice would give the same network twice.
        if self.config.search.strategy != "grid" and points > share:
            return [PlannedTrial(group, None)] * int(share)
        if points == math.inf:
            key = next(key for key, axis in space.axes(subspace) if _is_continuous(axis))
            raise BadInput(f"{key}: a grid needs steps on each range, as in {{log: [1e-4, 1e-2], steps: 3}}.")
        if points > MAX_GRID:
            raise BadInput(f"search.strategy: the grid has more than {MAX_GRID:,} points. Use tpe or random.")
        order = list(range(int(points)))
        random.Random(stable_seed(self.config.seed, "grid")).shuffle(order)  # Any first part is then a fair sample.
        return [PlannedTrial(group, index) for index in order[: int(min(share, points))]]


def _is_continuous(axis: space.Choice | space.Range) -> bool:
    return isinstance(axis, space.Range) and axis.kind != "int"


def validate(point: dict[str, Any]) -> Config:
    """Validate one point of the search space. The first problem is raised as a BadInput that names its key."""
    try:
        return Config.model_validate({"data": {}, **point})
    except ValidationError as invalid:
        raise BadInput(_explain(invalid.errors()[0])) from None


def _explain(error: Any) -> str:
    if error["type"] == "refused":
        key = ".".join([*error["loc"], error["ctx"]["key"]])
        return f"{key}: {error['msg']}"
    key = ".".join(map(str, error["loc"][:2]))
    given = error["input"]
    if error["type"] == "missing":
        return f"{key}: is required. Name a folder of images, or digits."
    if error["type"] == "model_type":
        return f"{key}: is a section, not {given!r}. Indent its keys under it, each as `key: value`."
    problem = error["msg"].removeprefix("Value error, ").removeprefix("Input ").split(", unable")[0]
    if error["type"] == "int_from_float":
        return f"{key}: should be a whole number. Sweep it with choice or int."
    if isinstance(given, dict) and given:
        kind = next(iter(given))
        return f"{key}: {kind} is no way to sweep. {suggest(kind, space.KINDS)}"
    if isinstance(given, list) and space.is_under(key, *SWEEPABLE):
        return f"{key}: is a list. To sweep it, write {{choice: {given}}}."
    if error["type"].startswith("bool_"):
        problem = problem.replace("a valid boolean", "true or false")
    return f"{key}: {problem}, not {given!r}. {_hint(key, error['type'], given)}".rstrip()


def _hint(key: str, error_type: str, given: Any) -> str:
    """Return advice on a value of the wrong type, where it is clear what was meant."""
    if not (isinstance(given, str) and NUMBER_WITH_UNIT.fullmatch(given)):
        return HINTS.get(key, "")
    if error_type == "float_parsing":
        return "Write it with a decimal point and no unit or separator."
    if error_type == "int_parsing":
        return "Write it as a whole number, with no unit or separator."
    return HINTS.get(key, "")
