"""Each optimizer against its formula in float64 NumPy, and each penalty against autograd."""

import numpy as np
import pytest
import torch

from spotsweep.errors import BadInput
from spotsweep.spec.data_spec import DataSpec
from spotsweep.spec.recipe import Optimizer, Regularize
from spotsweep.training.losses import LOSSES
from spotsweep.training.network import Network
from spotsweep.training.optimizers import build_optimizers, lr_factor
from spotsweep.training.regularize import WeightRegularizer, summed_loss
from support import resolved

LR, DECAY = 0.01, 0.05


def network(model=None, **sections):
    torch.manual_seed(0)
    recipe = resolved(model=model or {"name": "mlp", "depth": 1, "width": 3}, **sections)
    return Network(recipe, DataSpec(1, (4, 4), 2, [0.5], [0.2]), None)


def newton_schulz(matrix):
    x = matrix.reshape(len(matrix), -1)
    tall = x.shape[0] > x.shape[1]
    x = (x.T if tall else x) / np.linalg.norm(x)
    for _ in range(5):
        x = 3.4445 * x - 4.775 * x @ x.T @ x + 2.0315 * x @ x.T @ x @ x.T @ x
    return (x.T * (x.shape[1] / x.shape[0]) ** 0.5 if tall else x).reshape(matrix.shape)


def formula(name, w, g, state, step, lr, decay):
    if name in ("adamw", "muon"):
        w = w * (1 - lr * decay)
    else:
        g = g + decay * w
    if name == "sgd":
        return w - lr * g
    if name in ("momentum", "nesterov"):
        state["v"] = 0.9 * state.get("v", 0) + g
        return w - lr * (state["v"] if name == "momentum" else g + 0.9 * state["v"])
    if name == "muon":
        state["v"] = 0.95 * state.get("v", 0) + g
        return w - lr * newton_schulz(g + 0.95 * state["v"])
    if name == "adagrad":
        state["s"] = state.get("s", 0) + g**2
        return w - lr * g / (np.sqrt(state["s"]) + 1e-10)
    if name == "rmsprop":
        state["s"] = 0.99 * state.get("s", 0) + 0.01 * g**2
        return w - lr * g / (np.sqrt(state["s"]) + 1e-8)
    state["m"], state["s"] = 0.9 * state.get("m", 0) + 0.1 * g, 0.999 * state.get("s", 0) + 0.001 * g**2
    return w - lr * state["m"] / (1 - 0.9**step) / (np.sqrt(state["s"] / (1 - 0.999**step)) + 1e-8)


def step_randomly(net, optimizers):
    for parameter in net.parameters():
        parameter.grad = torch.randn_like(parameter)
    gradients = [parameter.grad.double().numpy().copy() for parameter in net.parameters()]
    for optimizer in optimizers:
        optimizer.step()
    return gradients


@pytest.mark.parametrize("name", ["sgd", "momentum", "nesterov", "adagrad", "rmsprop", "adam", "adamw", "muon"])
def test_an_optimizer_follows_its_formula(name):
    net = network({"name": "cnn", "width": 4}, optimizer={"name": name, "lr": LR, "weight_decay": DECAY})
    optimizers = build_optimizers(net, None, fused=True)
    expected = [parameter.detach().double().numpy().copy() for parameter in net.parameters()]
    states = [{} for _ in expected]
    for step in range(1, 101):
        for index, gradient in enumerate(step_randomly(net, optimizers)):
            is_matrix = gradient.ndim > 1
            rule, lr = ("adamw", 0.2 * LR) if name == "muon" and not is_matrix else (name, LR)
            expected[index] = formula(rule, expected[index], gradient, states[index], step, lr, DECAY * is_matrix)
    for parameter, values in zip(net.parameters(), expected, strict=True):
        np.testing.assert_allclose(parameter.detach(), values, atol=2e-5)


@pytest.mark.parametrize(("name", "keep", "add"), [("adagrad", 1, 1), ("rmsprop", 0.99, 0.01)])
def test_a_full_matrix_optimizer_follows_its_formula(name, keep, add):
    net = network(optimizer={"name": name, "lr": LR, "full_matrix": True})
    optimizers, outer = build_optimizers(net, None, fused=True), 0
    expected = torch.nn.utils.parameters_to_vector(net.parameters()).detach().double().numpy()
    for _ in range(70):  # Past the 59 steps that it takes the matrix to reach its full rank.
        gradient = np.concatenate([each.ravel() for each in step_randomly(net, optimizers)])
        outer = keep * outer + add * np.outer(gradient, gradient)
        left, values, _ = np.linalg.svd(outer + 1e-8 * np.eye(len(gradient)))
        expected -= LR * left @ np.diag(values**-0.5) @ left.T @ gradient
    np.testing.assert_allclose(torch.nn.utils.parameters_to_vector(net.parameters()).detach(), expected, atol=1e-5)


def test_velocity_starts_from_zero_when_an_overflow_skips_the_first_step():
    net, scaler = network(optimizer={"name": "momentum"}), torch.amp.GradScaler("cpu")
    (optimizer,) = build_optimizers(net, None, fused=True)
    scaler.scale(net(torch.ones(2, 1, 4, 4)).sum() * torch.inf).backward()
    scaler.step(optimizer)
    assert not any(optimizer.state[parameter]["momentum_buffer"].any() for parameter in net.parameters())


def test_full_matrix_is_refused_for_a_large_model():
    with pytest.raises(BadInput, match="the limit is 2,000"):
        build_optimizers(network({"name": "mlp"}, optimizer={"name": "adagrad", "full_matrix": True}), None, True)


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [("constant", [1, 1, 1]), ("linear", [1, 0.5, 0.25]), ("cosine", [1, 0.5, 0.1464466]), ("step", [1, 0.1, 0.01])],
)
def test_schedules_after_their_warm_up(schedule, expected):
    settings = Optimizer(schedule=schedule, warmup=0.2)
    assert [lr_factor(settings, step, 100) for step in (0, 20, 60, 80)] == pytest.approx([1 / 21, *expected])


@pytest.mark.parametrize("layers", [None, ["stage1.4", "head"]])
def test_penalties_have_the_gradients_of_their_formulas(layers):
    net = network({"name": "cnn", "width": 4})
    chosen = [
        m.weight
        for n, m in net.model.named_modules()
        if isinstance(m, torch.nn.Conv2d | torch.nn.Linear) and n in (layers or [n])
    ]
    sum(0.1 * weight.abs().sum() + 0.3 * weight.square().sum() for weight in chosen).backward()
    expected = [torch.zeros_like(p) if p.grad is None else p.grad for p in net.parameters()]
    for parameter in net.parameters():
        parameter.grad = torch.zeros_like(parameter)
    factors = {key: dict.fromkeys(layers, factor) if layers else factor for key, factor in (("l1", 0.1), ("l2", 0.3))}
    WeightRegularizer(Regularize(**factors), net.weights()).add_penalties()
    torch.testing.assert_close([parameter.grad for parameter in net.parameters()], expected)


def test_an_unknown_layer_is_refused_with_the_known_ones():
    with pytest.raises(BadInput, match="Did you mean head"):
        WeightRegularizer(Regularize(l1={"haed": 1}), network().weights())


def test_weight_noise_never_stays_in_the_weights():
    net = network()
    clean = net.model.head.weight.clone()
    with WeightRegularizer(Regularize(weight_noise=0.3), net.weights()).noise():
        assert not torch.equal(net.model.head.weight, clean)
    assert torch.equal(net.model.head.weight, clean)


@pytest.mark.parametrize(
    ("settings", "variance"),
    [
        ({"input_dropout": 0.2}, 0.25),
        ({"input_dropout": 0.2, "dropout_kind": "gaussian"}, 0.25),
        ({"input_noise": 0.3}, 0.09),
    ],
)
def test_noise_has_its_mean_and_variance_and_is_for_training_only(settings, variance):
    net, images = network(regularize=settings), torch.full((4000, 1, 4, 4), 0.7)
    net.model = torch.nn.Flatten()
    noisy = net.train()(images)
    assert (noisy.mean().item(), noisy.var().item()) == pytest.approx((1, variance), abs=0.01)
    torch.testing.assert_close(net.eval()(images), torch.ones(4000, 16))


def test_the_loss_smooths_mixes_and_weighs_its_targets():
    logits, labels, own, weights = torch.randn(4, 3), torch.tensor([0, 2, 1, 1]), torch.rand(4), torch.rand(4)
    targets = (0.9 * torch.eye(3)[labels] + 0.1 / 3) * weights[:, None]
    expected = -((own[:, None] * targets + (1 - own[:, None]) * targets.roll(1, 0)) * logits.log_softmax(1)).sum()
    torch.testing.assert_close(
        summed_loss(LOSSES["cross_entropy"], logits, {"label": labels, "lam": own, "weight": weights}, 0.1), expected
    )
