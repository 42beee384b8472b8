"""Building a recipe's optimizer, and its learning rate over time."""

import math
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from torch import nn, optim

from spotsweep.errors import BadInput
from spotsweep.spec import recipe
from spotsweep.training.custom_optimizers import FullMatrix, Muon
from spotsweep.training.model_loading import user_function
from spotsweep.training.network import Network

CLASSIFIER_LR_FACTOR = 10  # A new classifier starts from nothing, while a pretrained backbone needs only nudging.
MUON_ADAMW_LR_FACTOR = 0.2  # For the AdamW that trains the parameters which are not matrices.

ParamGroups = list[dict[str, Any]]


def build_optimizers(network: Network, files: Path, fused: bool, boost: bool = True) -> list[optim.Optimizer]:
    """Build the optimizers that between them train the network.

    With `boost`, a pretrained model's new classifier gets a higher learning rate than its backbone.
    """
    settings = network.recipe.optimizer
    parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
    lr_scales = _lr_scales(network, boost)
    if settings.name not in recipe.OPTIMIZERS:
        build = user_function(settings.name, files)
        groups = _param_groups(parameters, lr_scales, settings.lr)
        return [build(group["params"], group["lr"], **settings.args) for group in groups]

    weights = set(network.weights().values())
    matrices = [parameter for parameter in parameters if parameter in weights]
    others = [parameter for parameter in parameters if parameter not in weights]
    decayed = _param_groups(matrices, lr_scales, settings.lr, settings.weight_decay)
    if settings.name == "muon":
        muon = Muon(decayed, settings.lr, settings.momentum, settings.weight_decay)
        other_groups = _param_groups(others, lr_scales, settings.lr * MUON_ADAMW_LR_FACTOR)
        return [muon, optim.AdamW(other_groups, fused=fused)] if others else [muon]
    groups = decayed + _param_groups(others, lr_scales, settings.lr)
    if settings.full_matrix:
        _check_size_for_full_matrix(parameters)
        return [FullMatrix(groups, settings.lr, decay=settings.beta2)]
    return [_torch_optimizer(groups, settings, fused)]


def _lr_scales(network: Network, boost: bool) -> dict[nn.Parameter, float]:
    """Return the factor on the learning rate of each parameter that has one."""
    layer_decay = network.recipe.optimizer.layer_decay or 1
    if layer_decay < 1:
        from timm.optim import param_groups_layer_decay

        groups = param_groups_layer_decay(network.model, layer_decay=layer_decay)
        return {parameter: group["lr_scale"] for group in groups for parameter in group["params"]}
    if boost and network.recipe.model.is_pretrained:
        return dict.fromkeys(network.classifier().parameters(), CLASSIFIER_LR_FACTOR)
    return {}


def _param_groups(
    parameters: list[nn.Parameter], lr_scales: dict[nn.Parameter, float], lr: float, weight_decay: float | None = 0.0
) -> ParamGroups:
    """Return a group for each learning rate, the lowest first."""
    by_scale = defaultdict(list)
    for parameter in parameters:
        by_scale[lr_scales.get(parameter, 1)].append(parameter)
    return [{"params": by_scale[scale], "lr": lr * scale, "weight_decay": weight_decay} for scale in sorted(by_scale)]


def _check_size_for_full_matrix(parameters: list[nn.Parameter]) -> None:
    count = sum(parameter.numel() for parameter in parameters)
    if count > FullMatrix.MAX_PARAMETERS:
        raise BadInput(
            f"optimizer.full_matrix: the model trains {count:,} parameters, and the limit is "
            f"{FullMatrix.MAX_PARAMETERS:,}. Use a smaller model, or remove it."
        )


def _torch_optimizer(groups: ParamGroups, settings: recipe.Optimizer, fused: bool) -> optim.Optimizer:
    beta1: Any = settings.momentum  # A resolved recipe has these wherever its optimizer takes them.
    beta2: Any = settings.beta2
    match settings.name:
        case "sgd" | "momentum" | "nesterov":
            return _sgd(groups, settings, fused)
        case "adagrad":
            return optim.Adagrad(groups, foreach=True)
        case "rmsprop":
            return optim.RMSprop(groups, alpha=beta2, foreach=True)
        case "adam" | "adamw":
            decoupled = settings.name == "adamw"
            return optim.Adam(groups, betas=(beta1, beta2), decoupled_weight_decay=decoupled, fused=fused)
    raise KeyError(settings.name)


def _sgd(groups: ParamGroups, settings: recipe.Optimizer, fused: bool) -> optim.Optimizer:
    sgd = optim.SGD(groups, momentum=settings.momentum or 0, nesterov=settings.name == "nesterov", fused=fused)
    if settings.momentum:
        # Left to the fused kernel, the velocity stays uninitialised when a float16 overflow skips the first step.
        for group in groups:
            for parameter in group["params"]:
                sgd.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return sgd


def warmup_steps(settings: recipe.Optimizer, steps: int) -> int:
    return int(settings.warmup * steps)


def lr_factor(settings: recipe.Optimizer, step: int, steps: int) -> float:
    """Return the share of the peak learning rate at a step, counted from 0."""
    warmup = warmup_steps(settings, steps)
    if step < warmup:
        return (step + 1) / (warmup + 1)
    progress = (step - warmup) / (steps - warmup)
    match settings.schedule:
        case "linear":
            return 1 - progress
        case "cosine":
            return (1 + math.cos(math.pi * progress)) / 2
        case "step":
            milestones = (steps / 2, steps * 3 / 4)
            return 0.1 ** sum(step >= milestone for milestone in milestones)
    return 1.0
