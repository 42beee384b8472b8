"""Building a recipe's optimizer, and its learning rate over time."""

import math
from pathlib import Path
from typing import Any

import torch
from torch import nn, optim

from spotsweep.errors import BadInput
from spotsweep.spec import recipe
from spotsweep.training.extra_optimizers import FullMatrix, Muon
from spotsweep.training.network import Network
from spotsweep.training.outside import user_function

NEW_CLASSIFIER_BOOST = 10  # It starts from nothing, while a pretrained backbone needs only nudging.
MUON_OTHERS_SHARE = 0.2  # The rate of the AdamW that trains what is not a matrix.


def build_optimizers(network: Network, files: Path, fused: bool, boost: bool = True) -> list[optim.Optimizer]:
    """With `boost`, a pretrained model's new classifier gets a higher learning rate than its backbone."""
    settings, lr = network.recipe.optimizer, network.recipe.lr
    name, parameters = settings.name, [p for p in network.parameters() if p.requires_grad]
    boosted = set(network.classifier().parameters()) if boost and network.recipe.model.is_pretrained else set()

    def by_rate(members: list[nn.Parameter], lr: float) -> list[tuple[list[nn.Parameter], float]]:
        parts = [
            ([p for p in members if p not in boosted], lr),
            ([p for p in members if p in boosted], lr * NEW_CLASSIFIER_BOOST),
        ]
        return [(part, rate) for part, rate in parts if part]

    if name not in recipe.LEARNING_RATES:
        return [user_function(name, files)(part, rate, **settings.args) for part, rate in by_rate(parameters, lr)]
    decay = settings.weight_decay if settings.weight_decay is not None else 0.01 * (name == "adamw")
    weights = set(network.weights().values())

    def groups(are_weights: bool, lr: float) -> list[dict[str, Any]]:
        members = [p for p in parameters if (p in weights) == are_weights]
        return [
            {"params": part, "lr": rate, "weight_decay": decay * are_weights} for part, rate in by_rate(members, lr)
        ]

    if name == "muon":
        others = groups(False, lr * MUON_OTHERS_SHARE)
        muon = Muon(groups(True, lr), lr, settings.momentum or 0.95, decay)
        return [muon, optim.AdamW(others, fused=fused)] if others else [muon]
    if settings.full_matrix and (count := sum(p.numel() for p in parameters)) > FullMatrix.MAX_PARAMETERS:
        raise BadInput(
            f"optimizer.full_matrix: the model trains {count:,} parameters, and the limit is "
            f"{FullMatrix.MAX_PARAMETERS:,}. Use a smaller model, or remove it."
        )
    return [_optimizer(settings, groups(True, lr) + groups(False, lr), lr, fused)]


def _optimizer(settings: recipe.Optimizer, groups: list[dict[str, Any]], lr: float, fused: bool) -> optim.Optimizer:
    name, momentum = settings.name, settings.momentum or 0.9
    beta2 = settings.beta2 if settings.beta2 is not None else 0.99 if name == "rmsprop" else 0.999
    if settings.full_matrix:
        return FullMatrix(groups, lr, beta2 if name == "rmsprop" else None)
    if name in ("adam", "adamw"):
        return optim.Adam(groups, betas=(momentum, beta2), decoupled_weight_decay=name == "adamw", fused=fused)
    if name == "adagrad":
        return optim.Adagrad(groups, foreach=True)
    if name == "rmsprop":
        return optim.RMSprop(groups, alpha=beta2, foreach=True)
    sgd = optim.SGD(groups, momentum=0 if name == "sgd" else momentum, nesterov=name == "nesterov", fused=fused)
    # Left to the fused kernel, the velocity stays uninitialised when a float16 overflow skips the first step.
    for parameter in (p for group in groups for p in group["params"] if name != "sgd"):
        sgd.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return sgd


def warmup_steps(settings: recipe.Optimizer, steps: int) -> int:
    return int(settings.warmup * steps)


def lr_factor(settings: recipe.Optimizer, step: int, steps: int) -> float:
    """The share of the peak rate at a step, counted from 0."""
    rising = warmup_steps(settings, steps)
    if step < rising:
        return (step + 1) / (rising + 1)
    gone = (step - rising) / (steps - rising)
    match settings.schedule:
        case "linear":
            return 1 - gone
        case "cosine":
            return (1 + math.cos(math.pi * gone)) / 2
        case "step":
            return 0.1 ** ((step >= steps / 2) + (step >= steps * 3 / 4))
    return 1.0
