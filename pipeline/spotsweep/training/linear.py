"""A linear model, such as logistic or ridge regression, by L-BFGS, with its L2 penalty chosen by cross-validation."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from spotsweep.training.losses import Loss
from spotsweep.watchdog import heartbeat

PENALTIES = [4.0**exponent for exponent in range(1, -9, -1)]  # For each feature, on the summed loss. Strongest first.
TEMPERATURES = [2 ** (exponent / 4) for exponent in range(-12, 5)]
BIAS_PENALTY = 0.01  # It keeps the bias finite for a class that a fold lacks.
MAX_ITERATIONS = 40
ENOUGH_HELD_OUT = 2_000  # Images. Further folds would only take longer.


@dataclass(frozen=True)
class LinearFit:
    """A linear model on the raw features, and how it did in cross-validation."""

    weight: Tensor
    bias: Tensor
    held_out_logits: Tensor  # From the models that had not seen each row. With many rows, only some folds have them.


@dataclass(frozen=True)
class Targets:
    """These are what a linear model is fitted to."""

    values: Tensor
    weights: Tensor  # Of each row in the loss.
    outputs: int
    loss: Loss


def fit_linear(features: Tensor, targets: Targets, folds: Tensor, *, every_fold: bool = False) -> LinearFit:
    """Weaken the penalty until the held-out loss rises. `folds` numbers each row's fold, from 0.

    That loss is taken at the best temperature, since a strong penalty is often accurate but underconfident. With
    `every_fold`, all rows get held-out logits however many there are.
    """
    mean = features.mean(0)
    deviation = (features - mean).square().mean().sqrt().clamp(min=1e-6)
    standardised = (features - mean) / deviation
    # In this basis the features are uncorrelated, so scaling each one makes the problem well conditioned.
    variances, basis = torch.linalg.eigh(standardised.T @ standardised)
    inputs = F.pad(standardised @ basis, (0, 1), value=1)
    curvatures = targets.loss.curvature * F.pad(variances.clamp(min=0), (0, 1), value=len(inputs))

    # One model leaves out each fold, and a last one leaves out nothing. They are solved as one problem.
    enough = len(folds) if every_fold else ENOUGH_HELD_OUT
    left_out = int((folds.bincount().cumsum(0) < enough).sum().clamp(max=folds.max())) + 1
    masks = torch.stack([folds != fold for fold in (*range(left_out), -1)], 1) * targets.weights[:, None]
    held_out = (folds < left_out).nonzero()[:, 0]

    coefficients = torch.zeros(inputs.shape[1], left_out + 1, targets.outputs)
    best_loss = torch.inf
    for penalty in PENALTIES:
        penalties = F.pad(torch.full_like(variances, penalty * len(variances)), (0, 1), value=BIAS_PENALTY)
        coefficients = _minimise(inputs, targets, masks, penalties, curvatures, coefficients)
        logits = _logits(inputs[held_out], coefficients)[torch.arange(len(held_out)), folds[held_out]]
        loss, temperature = _calibrate(logits, targets, held_out)
        if loss >= best_loss:
            break
        best_loss = loss
        best = coefficients[:, -1] / temperature
        best_logits = logits / temperature
    weight = (basis @ best[:-1]).T / deviation
    return LinearFit(weight.contiguous(), best[-1] - weight @ mean, best_logits)


def _calibrate(logits: Tensor, targets: Targets, rows: Tensor) -> tuple[float, float]:
    """Return the lowest mean loss that a temperature gives these rows, and that temperature."""
    smoothing = 1 / (len(rows) + 1)  # It keeps flawless predictions from a temperature of 0.
    shares = targets.weights[rows] / targets.weights[rows].sum()
    return min(
        (float(targets.loss(logits / temperature, targets.values[rows], "none", smoothing) @ shares), temperature)
        for temperature in TEMPERATURES
    )


def _logits(inputs: Tensor, coefficients: Tensor) -> Tensor:
    """Return the logits as (row, model, class)."""
    return (inputs @ coefficients.flatten(1)).unflatten(1, coefficients.shape[1:])


def _minimise(
    inputs: Tensor, targets: Targets, masks: Tensor, penalties: Tensor, curvatures: Tensor, start: Tensor
) -> Tensor:
    """Minimise each model's weighted loss plus its L2 penalty."""
    scale = (curvatures + penalties).rsqrt().view(-1, 1, 1)
    scaled = (start / scale).requires_grad_()
    for_each_model = targets.values.repeat_interleave(masks.shape[1], 0)
    optimizer = torch.optim.LBFGS(
        [scaled], max_iter=MAX_ITERATIONS, history_size=10, tolerance_change=1e-3, line_search_fn="strong_wolfe"
    )

    def evaluate() -> Tensor:
        heartbeat()
        optimizer.zero_grad()
        coefficients = scaled * scale
        losses = targets.loss(_logits(inputs, coefficients).flatten(0, 1), for_each_model, "none")
        loss = losses @ masks.flatten() + penalties @ coefficients.square().sum((1, 2)) / 2
        loss.backward()
        return loss

    optimizer.step(evaluate)
    return scaled.detach() * scale
