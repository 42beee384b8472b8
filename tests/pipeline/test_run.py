from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch

from spotsweep.errors import BadInput, MachineFault
from spotsweep.spec.data_spec import DataSpec
from spotsweep.spec.recipe import Augment, Optimizer, Recipe, Regularize
from spotsweep.training import trainer as trainer_module
from spotsweep.training import weight_update
from spotsweep.training.checkpoint import pack, unpack, weights_sha256
from spotsweep.training.curvature import curvature
from spotsweep.training.device import claim_device
from spotsweep.training.early_stopping import has_stalled
from spotsweep.training.epoch import plan_epoch
from spotsweep.training.export import to_onnx
from spotsweep.training.images import Images
from spotsweep.training.optimizers import build_optimizers
from training import FAMILIES, finish, make_context, resumed, start

CHANGES = [
    *(
        ("augment", {key: True if key.endswith("flip") else 20 if "deg" in key else 0.5})
        for key in Augment.model_fields
    ),
    *(("regularize", {key: 0.2}) for key in Regularize.model_fields if key not in ("dropout_kind", "drop_path")),
    ("optimizer", {"clip_norm": 0.01}),
    ("regularize", {"dropout": 0.2, "dropout_kind": "gaussian"}),
    *(("optimizer", {"name": name}) for name in ("sgd", "momentum", "nesterov", "adagrad", "rmsprop", "adam", "muon")),
    *(("optimizer", {key: 0.5}) for key in ("lr", "momentum", "beta2", "weight_decay", "warmup")),
    *(("optimizer", {"schedule": schedule}) for schedule in ("constant", "cosine", "step")),
    ("optimizer", {"name": "own.py:adamax"}),
    ("optimizer", {"name": "own.py:adamax", "args": {"eps": 0.1}}),
    ("train", {"batch_size": 7}),
    ("train", {"batch_size": "full"}),
    ("balance", "oversample"),
    ("balance", "weights"),
]
TIMM_CHANGES = [("regularize", {"drop_path": 0.5}), ("optimizer", {"layer_decay": 0.5})]


@pytest.fixture(scope="module")
def context(tmp_path_factory):
    return make_context(tmp_path_factory.mktemp("files"), claim_device("cpu", 1))


@pytest.mark.parametrize("family", FAMILIES)
def test_every_setting_changes_the_weights_and_resumes_exactly(context, family):
    model = FAMILIES[family]
    seen = {finish(start(context, model)): "the defaults"}
    for index, (section, change) in enumerate(CHANGES + TIMM_CHANGES * (family == "timm")):
        weights = finish(start(context, model, **{section: change}))
        assert weights not in seen, f"{change} gives the weights of {seen[weights]}"
        assert finish(resumed(context, model, 1 + 2 * (index % 2), **{section: change})) == weights, change
        seen[weights] = change


def test_every_optimizer_setting_is_covered_above():
    changed = {key for section, change in CHANGES + TIMM_CHANGES if section == "optimizer" for key in change}
    assert set(Optimizer.model_fields) - changed == {"full_matrix"}


@pytest.mark.parametrize("name", ["adagrad", "rmsprop"])
def test_full_matrix_resumes_exactly(context, name):
    model, optimizer = (
        {"name": "mlp", "depth": 1, "width": 1, "activation": "tanh"},
        {"name": name, "full_matrix": True},
    )
    weights = finish(start(context, model, optimizer=optimizer))
    assert (
        finish(resumed(context, model, 3, optimizer=optimizer))
        == weights
        != finish(start(context, model, optimizer={"name": name}))
    )


@pytest.mark.parametrize("family", ["mlp", "cnn", "resnet9"])
def test_depth_width_and_activation_change_a_built_in_model(context, family):
    changes = [{}, {"depth": 3}, {"width": 5}, {"activation": "gelu"}]
    assert len({finish(start(context, FAMILIES[family] | change)) for change in changes}) == 4


def test_dropout_is_refused_where_it_has_nowhere_to_act(context):
    with pytest.raises(BadInput, match=r"regularize\.dropout"):
        start(context, {"name": "own.py:linear"}, regularize={"dropout": 0.1})


@pytest.mark.parametrize("batch_size", [20, 1000])
def test_a_last_batch_of_one_and_a_batch_larger_than_the_data_train(context, batch_size):
    run = start(context, FAMILIES["timm"], train={"batch_size": batch_size})
    finish(run)
    assert run.position == 2


def test_accumulating_the_full_batch_equals_one_large_batch(context, monkeypatch):
    monkeypatch.setattr(DataSpec, "chunk", 4)
    runs = [
        start(context, FAMILIES["mlp"], optimizer={"name": "sgd"}, train={"batch_size": size, "precision": "float32"})
        for size in ("full", 21)
    ]
    for run in runs:
        finish(run)
    torch.testing.assert_close(runs[0].best_weights, runs[1].best_weights)


def test_a_pretrained_stem_that_cancels_on_grey_images_survives_16_bits(context):
    network = start(context, FAMILIES["frozen"]).network
    stem = next(layer for layer in network.modules() if isinstance(layer, torch.nn.Conv2d))
    stem.weight.data[:, 2] = 1e-4 - stem.weight[:, :2].sum(1)
    grey = torch.rand(4, 1, 16, 16).expand(-1, 3, -1, -1)
    with torch.autocast("cpu", torch.bfloat16):
        mixed = stem(grey)
    assert mixed.dtype == torch.bfloat16
    torch.testing.assert_close(mixed.float(), stem(grey), rtol=0.02, atol=0)


def test_a_frozen_backbone_stays_as_it_was(context):
    run = start(context, FAMILIES["frozen"], augment={"rotate_deg": 10})
    before = {key: value.clone() for key, value in run.network.model.state_dict().items()}
    finish(run)
    assert {key for key, value in run.network.model.state_dict().items() if not torch.equal(value, before[key])} == {
        "fc.weight",
        "fc.bias",
    }


def test_features_computed_once_train_the_same_classifier(context, monkeypatch):
    settings = {
        "augment": {"flip": True, "vflip": True},
        "optimizer": {"name": "sgd"},
        "train": {"precision": "float32"},
    }
    finish(start(context, FAMILIES["frozen"], **settings))
    quick = start(context, FAMILIES["frozen"], **settings)
    with quick.network.model.register_forward_pre_hook(lambda *_: pytest.fail("the backbone ran again")):
        finish(quick)
    monkeypatch.setattr(trainer_module, "can_reuse_features", lambda *_: False)
    finish(plain := start(context, FAMILIES["frozen"], **settings))
    torch.testing.assert_close(quick.best_weights, plain.best_weights, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("merits", "losses", "warmup_epochs", "epochs"),
    [
        ([5, 7, 6, 6, 7, 9], [5, 4, 4, 5, 6, 1], 1, 5),
        ([7, 7, 6, 6, 6, 6, 6, 6], [9, 8, 7, 6, 7, 7, 7, 7], 1, 7),  # The loss is still falling.
        ([7, 6, 6, 6, 6, 6, 6, 6], [1, 2, 2, 2, 2, 2, 2, 2], 4, 7),  # The learning rate is still rising.
    ],
)
def test_early_stopping_waits_its_patience(merits, losses, warmup_epochs, epochs):
    curve = [{"merit": merit, "val_loss": loss} for merit, loss in zip(merits, losses, strict=True)]
    assert next(end for end in range(9) if has_stalled(curve[:end], 2, warmup_epochs)) == epochs


def test_a_run_does_not_stop_in_its_warm_up(context):
    run = start(context, FAMILIES["mlp"], lambda _: 0, optimizer={"lr": 1e-30, "warmup": 0.5}, train={"epochs": 20})
    finish(run)
    assert len(run.progress.curve) == 16


@pytest.mark.parametrize(("lost", "gained", "kept"), [(33, 27, 2), (60, 10, 0), (0, 0, 2)])
def test_an_earlier_epoch_is_kept_only_if_its_lead_is_more_than_noise(context, monkeypatch, lost, gained, kept):
    is_right = np.ones((3, 1800), bool)
    is_right[0, :gained] = is_right[1, :500] = is_right[2, -1 - lost : -1] = False
    logits = iter(torch.eye(2)[torch.from_numpy(is_right).long()] * torch.tensor([3, 1, 2]).view(3, 1, 1))
    monkeypatch.setattr(trainer_module, "predict", lambda *_: next(logits))
    images = Images(np.zeros((1821, 8, 12, 3), np.uint8), np.ones(1821, int), context.images.device)
    run = start(
        replace(context, images=images), FAMILIES["mlp"], lambda each: each.argmax(1).mean(), train={"epochs": 3}
    )
    weights = []
    while not run.done:
        run.run_epoch(lambda: False)
        weights.append(weights_sha256(run.network.model.state_dict()))
    assert (run.best_epoch, weights_sha256(run.best_weights)) == (kept, weights[kept])
    assert run.best_logits.argmax(1).tolist() == is_right[kept].tolist()


def test_a_users_optimizer_trains_a_new_classifier_at_ten_times_the_rate(context, monkeypatch):
    settings = {"optimizer": {"name": "own.py:adamax", "lr": 0.001}}
    network = start(context, FAMILIES["timm"], **settings).network
    rates = {
        parameter: group["lr"]
        for optimizer in build_optimizers(network, context.files, fused=True)
        for group in optimizer.param_groups
        for parameter in group["params"]
    }
    assert [rates[p] for p in network.parameters()] == [0.001] * (len(rates) - 2) + [0.01] * 2

    with monkeypatch.context() as as_it_was:
        as_it_was.setattr(weight_update, "build_optimizers", partial(build_optimizers, boost=False))
        weights = finish(start(context, FAMILIES["timm"], **settings))
        (stopped := start(context, FAMILIES["timm"], **settings)).run_epoch(lambda: True)
    (run := start(context, FAMILIES["timm"], **settings)).load_state_dict(unpack(pack(stopped.state_dict())))
    assert finish(run) == weights


@pytest.mark.parametrize("balance", ["oversample", "weights"])
def test_balancing_evens_the_classes_out(context, balance):
    labels = np.repeat([0, 1, 2], [5000, 900, 100])
    _, params = plan_epoch(
        Recipe(balance=balance), replace(context, images=SimpleNamespace(labels=labels)), np.arange(6000), 0
    )
    assert np.bincount(params["label"], params.get("weight")) == pytest.approx([2000] * 3, rel=0.06)


@pytest.mark.parametrize("family", ["mlp", "cnn", "resnet9", "timm"])
def test_an_epoch_neither_reads_from_the_device_nor_mixes_in_host_tensors(context, family):
    """The meta device raises on both."""
    sections = {section: {} for section in ("augment", "regularize")}
    for section, change in CHANGES:
        sections.get(section, {}).update(change if section in sections else {})
    run = start(
        make_context(context.files, torch.device("meta")),
        FAMILIES[family],
        optimizer={"name": "muon"},
        balance="weights",
        **sections,
    )
    assert (run.train_steps(lambda: False).device.type, run.position) == ("meta", 2)


def test_pretrained_weights_are_read_once_and_no_run_changes_anothers(context, monkeypatch):
    first = finish(start(context, FAMILIES["timm"]))
    monkeypatch.setattr(timm, "create_model", None)
    finish(start(context, FAMILIES["timm"], regularize={"dropout": 0.5}))
    assert finish(start(context, FAMILIES["timm"])) == first


def test_compiled_trials_share_code_only_where_they_compute_the_same(context, monkeypatch):
    """The backend runs what Dynamo has traced as it is, which takes no compiler's time and changes no weights."""
    traced, compile = [], torch.compile

    def backend(graph, _, options):
        traced.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda model, **options: compile(model, backend=backend, **options))
    for regularize in ({}, {"dropout": 0.2}, {"dropout": 0.4}, {"l2": 0.1}):
        weights = finish(start(context, FAMILIES["cnn"], regularize=regularize))
        assert finish(resumed(context, FAMILIES["cnn"], 3, regularize=regularize, train={"compile": True})) == weights
    assert len(traced) == 3


def test_compiling_without_a_compiler_is_the_machines_fault(context, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(MachineFault, match="no no-such-compiler"):
        start(context, FAMILIES["mlp"], train={"compile": True})


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_exports_without_its_noise(context, family):
    assert b"Dropout" not in to_onnx(start(context, FAMILIES[family], regularize={"dropout": 0.5}).network)


def test_a_damaged_checkpoint_is_noticed():
    data = pack({"a": [1, (2.5, None)], 3: torch.arange(3)})
    assert unpack(data)["a"] == [1, (2.5, None)] and unpack(data)[3].tolist() == [0, 1, 2]
    assert unpack(data[: len(data) // 2]) is None and unpack(data[:-1] + b"\xff") is None


@pytest.mark.parametrize(("eigenvalues", "is_bounded"), [([5, 2, 1, 0.1], True), ([1, -9, 0.5, -3], False)])
def test_curvature_of_a_quadratic(eigenvalues, is_bounded):
    hessian, point = torch.tensor(eigenvalues), torch.ones(4, requires_grad=True)
    gradient = hessian * point.detach()
    step = (gradient @ gradient / (gradient @ (hessian * gradient))).item() if is_bounded else None
    expected = {"gradient_norm": gradient.norm().item(), "top_eigenvalue": max(eigenvalues), "optimal_step": step}
    found = curvature((hessian * point**2).sum() / 2, [point])
    assert found == {key: value and pytest.approx(value, rel=0.01) for key, value in expected.items()}
