"""How much computing a sweep has left, and how long an instance type would take over it."""

import math
import random
from dataclasses import dataclass
from functools import partial
from statistics import fmean

from spotsweep.data.dataset import DataSummary
from spotsweep.preflight.operations import Operations, count_operations
from spotsweep.spec import space
from spotsweep.spec.recipe import Recipe
from spotsweep.spec.resolve import ResolvedRecipe, resolve
from spotsweep.spec.spec import Spec, validate
from spotsweep.state.sweep import RETRAIN_SEEDS
from spotsweep_aws.ec2.offers import InstanceType

SAMPLES = 12  # Points of the search space.
INFERENCE_SHARE = 1 / 3  # Of the work of training on an image.
RESNET18 = Operations(flops=3.6e9, activations=7.5e6, layers=61)  # At 224 pixels. It stands in for an unknown model.

# The seconds that a training step takes on an H200, for each part of a forward pass. They are fitted to the CUDA graphs
# in docs/performance.md, and give each of those seven models within a third.
SECONDS_PER_FLOP = 2.2e-15
SECONDS_PER_ACTIVATION = 7.4e-12
SECONDS_PER_LAYER = 2.8e-5  # This one is latency, so it is taken to be the same on any GPU.
SECONDS_PER_EPOCH = 0.1  # For its record and its checkpoint.

# How fast each GPU trains, in T4s. These are not measured: they are rounded from NVIDIA's and AWS's own figures.
GPU_SPEEDS = {"T4": 1, "T4g": 1, "L4": 2, "A10G": 2.5, "V100": 2.7, "L40S": 5, "A100": 6, "H100": 12, "H200": 15}
UNKNOWN_GPU = "L40S"
FLOPS_PER_VCPU = 4e10  # In a second.


@dataclass(frozen=True)
class Workload:
    """The operations of a sweep, as the forward passes of training, if every trial runs all of its epochs."""

    flops: float = 0
    activations: float = 0
    layers: float = 0  # Summed over steps.
    epochs: float = 0

    def __add__(self, other: "Workload") -> "Workload":
        return Workload(
            self.flops + other.flops,
            self.activations + other.activations,
            self.layers + other.layers,
            self.epochs + other.epochs,
        )

    def __mul__(self, factor: float) -> "Workload":
        return Workload(self.flops * factor, self.activations * factor, self.layers * factor, self.epochs * factor)

    def seconds_on(self, instance_type: InstanceType) -> float:
        """Return the time that one instance of this type would take."""
        overhead = self.epochs * SECONDS_PER_EPOCH
        if not instance_type.gpu:
            return overhead + self.flops / INFERENCE_SHARE / (FLOPS_PER_VCPU * instance_type.cores)
        on_h200 = self.flops * SECONDS_PER_FLOP + self.activations * SECONDS_PER_ACTIVATION
        speed = GPU_SPEEDS.get(instance_type.gpu, GPU_SPEEDS[UNKNOWN_GPU]) / GPU_SPEEDS["H200"]
        latency = overhead + self.layers * SECONDS_PER_LAYER
        return on_h200 / speed / instance_type.gpus + latency / max(1, instance_type.gpus)


def sweep_workload(
    spec: Spec, data: DataSummary, code: dict[str, bytes], *, cached_only: bool = False
) -> tuple[Workload, bool]:
    """Return the workload of a whole sweep, and whether the operations of all its models could be counted."""
    probes = [spec.probe_recipe(number) for number in range(len(spec.backbones))]
    recipes = [resolve(recipe, train_images=data.totals().train) for recipe in probes + _sample(spec)]
    counts = count_operations(recipes, data.shape, code, cached_only=cached_only)
    networks = [_one_network(recipe, count, data) for recipe, count in zip(recipes, counts, strict=True)]
    total = sum(networks[: len(probes)], Workload())
    for recipe, network in zip(recipes[len(probes) :], networks[len(probes) :], strict=True):
        total += network * (_networks_trained(spec, recipe) / SAMPLES)
    return total, all(counts)


def shortest_share(spec: Spec) -> float:
    """Return the share of its epochs that the sweep may come down to, through pruning or early stopping."""
    if spec.config.search.pruner != "none":
        return 0.3
    return fmean(1 if recipe.train.patience is None else 0.6 for recipe in spec.corners)


def _sample(spec: Spec) -> list[Recipe]:
    """Draw recipes that take each setting's options, or its range, evenly."""
    orders: dict[str, list[int]] = {}

    def choose(sample: int, name: str, axis: space.Choice | space.Range) -> float:
        order = orders.setdefault(name, random.Random(name).sample(range(SAMPLES), SAMPLES))
        quantile = (order[sample] + 0.5) / SAMPLES
        if isinstance(axis, space.Choice):
            return int(quantile * len(axis.options))
        if axis.kind == "log":
            return axis.low * (axis.high / axis.low) ** quantile
        value = axis.low + quantile * (axis.high - axis.low)
        return round(value) if axis.kind == "int" else value

    return [validate(space.draw(spec.space, partial(choose, sample))).recipe for sample in range(SAMPLES)]


def _networks_trained(spec: Spec, recipe: Recipe) -> int:
    """Return how many networks the sweep would train after its probes, if all were of this recipe."""
    config = spec.config
    trials = len(spec.plan) - len(spec.backbones)
    if not trials or recipe.model.is_probe_only:
        return trials
    retrains = len(spec.groups) * max(RETRAIN_SEEDS, config.search.repeats) if config.search.compare else 0
    return trials * spec.networks(recipe) + retrains + (config.evaluate.bagging or 0) + int(config.refits)


def _one_network(recipe: ResolvedRecipe, count: Operations | None, data: DataSummary) -> Workload:
    if count is None:
        scale = math.prod(data.size) / 224**2
        count = Operations(RESNET18.flops * scale, RESNET18.activations * scale, RESNET18.layers)
    totals = data.totals()
    training_share = INFERENCE_SHARE if recipe.model.freeze == "backbone" else 1
    images = totals.train * training_share + totals.val * INFERENCE_SHARE
    batch_size = totals.train if recipe.train.batch_size == "full" else recipe.train.batch_size
    steps = math.ceil(images / batch_size)
    epoch = Workload(count.flops * images, count.activations * images, count.layers * steps, 1)
    return epoch if recipe.model.is_probe_only else epoch * recipe.train.epochs
