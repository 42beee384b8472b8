"""Linear probes, the sweep that chooses a backbone with them, and the defaults of pretrained models."""

import json
from itertools import count

import numpy as np
import pytest
import timm
import torch
from sklearn.linear_model import LogisticRegression

import spotsweep_flows
from spotsweep.data.cache import write_cached
from spotsweep.errors import BadInput, SweepError
from spotsweep.evaluation.outputs import save_outputs
from spotsweep.filesystem import home
from spotsweep.preflight.checks import pretrained_weights
from spotsweep.preflight.starter import training_sections
from spotsweep.spec.backbones import STARTER_BACKBONES
from spotsweep.spec.data_spec import DataSpec
from spotsweep.spec.load import load
from spotsweep.spec.recipe import Recipe
from spotsweep.spec.resolve import resolve
from spotsweep.spec.spec import Spec
from spotsweep.state.claims import Claims
from spotsweep.state.sweep import Sweep, save_files
from spotsweep.store import FolderStore
from spotsweep.training import linear, model_loading
from spotsweep.training.checkpoint import as_safetensors
from spotsweep.training.device import claim_device
from spotsweep.training.export import to_onnx
from spotsweep.training.features import FeatureCache
from spotsweep.training.losses import LOSSES
from spotsweep.training.network import Network
from spotsweep.training.optimizers import build_optimizers
from spotsweep.training.trainer import predict
from spotsweep.worker import screening
from support import begin, inputs_of, resolved, work, write_photos
from training import FAMILIES, make_context, start

GOOD, BLIND, ABSENT = "timm/test_resnet.r160_in1k", "timm/test_efficientnet.r160_in1k", "timm/test_byobnet.r160_in1k"


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    """Of its backbones, one has random weights, one sees nothing, and one cannot be downloaded."""
    for name in (GOOD, BLIND):
        torch.manual_seed(0)
        weights = timm.create_model(name[5:]).state_dict()
        if name == BLIND:
            next(iter(weights.values())).zero_()
        write_cached(home("cache", "weights", "timm") / f"{name[5:]}.safetensors", as_safetensors(weights), room=16)
    return {
        "data": {"source": str(write_photos(tmp_path_factory.mktemp("photos"), "abc", count=25)), "image_size": 32},
        "model": {"name": {"choice": [BLIND, ABSENT, GOOD]}},
        "optimizer": {"lr": {"log": [1e-5, 1e-4]}},
        "train": {"epochs": 1, "device": "cpu", "precision": "float32"},
        "search": {"probe_backbones": True, "fine_tune": True, "trials": 2},
    }


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    def refuse(name):
        raise SweepError(f"Could not get the pretrained weights of timm/{name}")

    monkeypatch.setattr(model_loading, "download_timm_weights", refuse)
    monkeypatch.setattr(screening, "MIN_IMAGES", 24)


def begun(folder, tree, warnings=None):
    save_files(FolderStore(folder), pretrained_weights(Spec(tree), (warnings or []).append))
    return begin(folder, tree)


@pytest.fixture(scope="module")
def blobs():
    random = np.random.default_rng(0)
    labels = random.integers(4, size=200)
    features = 5 + 3 * (random.normal(size=(4, 30))[labels] * 0.4 + random.normal(size=(200, 30)))
    return torch.tensor(features).float(), torch.tensor(labels)


def of_classes(labels):
    return linear.Targets(labels, torch.ones(len(labels)), 4, LOSSES["cross_entropy"])


def test_the_solver_finds_what_scikit_learn_does(blobs, monkeypatch):
    features, labels = blobs
    monkeypatch.setattr(linear, "PENALTIES", [0.25])
    monkeypatch.setattr(linear, "TEMPERATURES", [1])
    fit = linear.fit_linear(features, of_classes(labels), torch.arange(200) % 5)
    standardised = (features - features.mean(0)) / (features - features.mean(0)).std()
    expected = LogisticRegression(C=1 / (0.25 * 30)).fit(standardised, labels).predict_proba(standardised)
    assert (features @ fit.weight.T + fit.bias).softmax(1).numpy() == pytest.approx(expected, abs=0.01)


def test_the_penalty_is_chosen_on_images_that_were_held_out(blobs):
    features, labels = blobs
    noise = torch.randn(200, 400, generator=torch.manual_seed(0))
    informed, blind = (linear.fit_linear(x, of_classes(labels), torch.arange(200) % 5) for x in (features, noise))
    assert (informed.held_out_logits.argmax(1) == labels).float().mean() > 0.7
    assert (blind.held_out_logits.argmax(1) == labels).float().mean() < 0.35
    assert blind.held_out_logits.softmax(1).max() < 0.6


def test_the_best_backbone_is_probed_and_fine_tuned_and_the_others_cost_little(tmp_path, tree):
    warnings = ["none yet"]
    sweep = work(begun(tmp_path, tree, warnings))
    trials = sweep.trials().values()
    assert ABSENT in warnings[1] and "could not be downloaded" in sweep.trials()[1].error
    assert [(trial.state, trial.recipe.model.name, trial.recipe.model.freeze) for trial in trials] == [
        ("pruned", BLIND, "backbone"),
        ("failed", ABSENT, "backbone"),
        ("complete", GOOD, "backbone"),
        *[("complete", GOOD, "none")] * 2,
    ]
    result, files = save_outputs(sweep, None, sweep.store)
    assert result.status == "finished" and result.best.test["accuracy"] > 0.8
    assert [row.model["name"] for row in result.architectures] == [GOOD, BLIND]
    assert result.best.profile.file_bytes == len(files["model/0.onnx"]) and result.best.profile.latency_ms > 0
    assert b"Size and speed" in files["report.html"]


def test_probes_alone_serve_a_model_that_best_yaml_repeats_and_fine_tuning_can_follow(tmp_path, tree):
    probes_only = tree | {"search": tree["search"] | {"fine_tune": False, "folds": 3}}
    sweep = work(begun(tmp_path / "out", probes_only))
    result, files = save_outputs(sweep, None, sweep.store)
    manifest = sweep.manifest
    rows = [row for row, split in enumerate(manifest.splits) if split == "test"]
    served = spotsweep_flows.load(tmp_path / "out").predict(
        [f"{tree['data']['source']}/{manifest.names[n]}" for n in rows]
    )
    accuracy = np.mean([row["label"] == manifest.labels[n] for row, n in zip(served, rows, strict=True)])
    assert (len(result.trials), accuracy) == (3, result.best.test["accuracy"])
    again = work(begun(tmp_path / "again", load(tmp_path / "out" / "best.yaml").tree))
    assert save_outputs(again, None, again.store)[1]["model/0.safetensors"] == files["model/0.safetensors"]
    extended = begin(tmp_path / "out", probes_only | {"search": probes_only["search"] | {"fine_tune": True}})
    assert list(extended.pending()) == ["trial-3", "trial-4"]


def test_a_sweep_that_is_stopped_again_and_again_computes_each_feature_once(tmp_path, tree, monkeypatch):
    calm = work(begun(tmp_path / "calm", tree)).trials()
    extracted, extract = [], FeatureCache._extract
    monkeypatch.setattr(
        FeatureCache, "_extract", lambda *args: extracted.append((args[0].folder, args[1].start)) or extract(*args)
    )
    sweep = begun(tmp_path / "out", tree)
    for attempt in count():
        asked = count()
        work(sweep, f"m{attempt}", lambda asked=asked: next(asked) > 1)
        Claims(sweep.store).declare_machine_ended(f"m{attempt}")
        if not sweep.unfinished(sweep.trials()):
            break
    assert attempt > 4 and len(extracted) == len(set(extracted))
    assert [trial.weights_sha256 for trial in sweep.trials().values()] == [t.weights_sha256 for t in calm.values()]


def test_fine_tuning_starts_from_the_probe(tmp_path):
    context = make_context(tmp_path, claim_device("cpu", 1))
    probe = start(context, FAMILIES["frozen"] | {"probe": True}, train={"precision": "float32"})
    probe.run_epoch(lambda: False)
    tuned = start(context, FAMILIES["timm"], optimizer={"lr": 1e-30}, train={"precision": "float32"})
    tuned.run_epoch(lambda: False)
    torch.testing.assert_close(tuned.network.classifier().weight, probe.best_weights["weight"])
    torch.testing.assert_close(
        probe.best_logits, predict(probe.network, context.images, context.holdout.val), atol=1e-2, rtol=1e-2
    )


@pytest.mark.parametrize(
    ("name", "lr", "layer_decay"),
    [
        ("vit_small_patch14_dinov2.lvd142m", 1e-4, 0.75),
        ("convnext_tiny.fb_in22k_ft_in1k", 1e-4, 1),
        ("mobilevit_s", 1e-4, 1),
        ("efficientnet_b0.ra_in1k", 5e-4, 1),
        ("resnet50.tv_in1k", 5e-4, 1),
        ("resnet50.a1_in1k", 1e-3, 1),
    ],
)
def test_the_learning_rate_suits_the_family_except_in_a_sweep_that_began_with_other_defaults(name, lr, layer_decay):
    recipe = Recipe(model={"name": f"timm/{name}"})
    now, then = resolve(recipe, 100), resolve(recipe, 100, version=1)
    assert (now.optimizer.lr, now.optimizer.layer_decay, now.model.probe) == (pytest.approx(lr), layer_decay, True)
    assert (then.optimizer.lr, then.optimizer.layer_decay, then.model.probe) == (5e-4, 1, False)


def test_layer_decay_lowers_the_rate_block_by_block(tmp_path):
    recipe = resolved(model={"name": "timm/test_vit", "pretrained": False}, optimizer={"lr": 1, "layer_decay": 0.5})
    network = Network(recipe, DataSpec(3, (32, 32), 2, [0.5] * 3, [0.2] * 3), tmp_path)
    (optimizer,) = build_optimizers(network, tmp_path, fused=False)
    rates = {parameter: group["lr"] for group in optimizer.param_groups for parameter in group["params"]}
    blocks = [rates[block.attn.qkv.weight] for block in network.model.blocks]
    assert (rates[network.classifier().weight], blocks[-3:]) == (1, [0.125, 0.25, 0.5])
    assert len(rates) == len(list(network.parameters()))


@pytest.mark.parametrize("name", [name for name in STARTER_BACKBONES if "base" not in name])
def test_the_starters_backbones_export_at_an_awkward_size(name, tmp_path):
    """They get no dry run."""
    args = {"depth": 1} if "vit" in name else {"depths": [1, 1, 1, 1]}
    recipe = resolved(model={"name": name, "pretrained": False, "args": args})
    assert to_onnx(Network(recipe, DataSpec(1, (32, 45), 2, [0.5], [0.2]), tmp_path))


@pytest.mark.parametrize(
    ("sections", "key"),
    [
        ({"search": {"probe_backbones": True}}, "search.probe_backbones"),
        ({"model": {"probe": True}}, "model.probe"),
        ({"model": {"name": GOOD, "freeze": "backbone", "probe": True}, "augment": {"flip": True}}, "augment"),
        ({"model": {"name": {"choice": [GOOD, "cnn"]}}, "regularize": {"drop_path": 0.1}}, "regularize.drop_path"),
        ({"optimizer": {"layer_decay": 0.5}}, "optimizer.layer_decay"),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused(sections, key):
    with pytest.raises(BadInput, match=f"^{key}"):
        Spec({"data": {"source": "digits"}, **sections})


def test_a_sweep_with_no_backbone_to_download_says_what_to_do(tree):
    with pytest.raises(SweepError, match="No backbone could be downloaded"):
        pretrained_weights(Spec(tree | {"model": {"name": ABSENT}}), print)


def test_a_backbone_that_cannot_be_downloaded_gets_no_dry_run(tree, tmp_path):
    (spec := tmp_path / "sweep.yaml").write_text(json.dumps(tree | {"model": {"name": {"choice": [ABSENT, GOOD]}}}))
    assert len(inputs_of(spec).dry_run_models(strict=True)) == 1


def test_the_screening_sample_reaches_a_rare_class():
    assert screening.rows_to_show_each_class(np.array([0, 1] * 10)) == 10
    assert screening.rows_to_show_each_class(np.array([0] * 300 + [1] * 2 + [0] * 99)) == 302


def test_a_few_patients_get_no_folds(here):
    write_photos(here / "photos", "ab", count=3)
    (spec := here / "sweep.yaml").write_text("data: {source: photos}")
    inputs = inputs_of(spec)
    assert "folds" not in training_sections(inputs.listing, inputs.config.data, gpu=False)


def test_a_minimal_file_gets_backbones_for_photos_and_keeps_what_its_sweep_began_with(here, monkeypatch, capsys):
    write_photos(here / "photos", count=6, size=(70, 90))
    (spec := here / "sweep.yaml").write_text("data: {source: photos}\nsearch: {trials: 3}")
    assert inputs_of(spec).spec.config.model.name == "cnn" and "No backbone could be" in capsys.readouterr().err
    monkeypatch.setattr("spotsweep_flows.inputs.pretrained_weights", lambda *_: {})
    inputs = inputs_of(spec)
    assert set(inputs.spec.backbones) == set(STARTER_BACKBONES) and inputs.data.summary.size == (224, 224)
    assert (len(inputs.spec.plan), inputs.spec.config.search.folds) == (3, 5)
    assert len(inputs_of(spec, has_gpu=True).spec.plan) == 6
    assert len(inputs_of(spec, "train.device=cpu", has_gpu=True).spec.plan) == 3
    assert inputs_of(spec, "train.cuda_graph=false").spec.backbones
    assert inputs_of(spec, "train.epochs=1").spec.config.model.name == "cnn"

    for stored_tree in (inputs_of(spec, has_gpu=True).spec.tree, inputs.file_spec.tree):
        metadata = {"spec": stored_tree, "defaults": 1}
        sweep = begin(here / "out", {"data": {"source": "digits"}})
        sweep.store.put("sweep.json", json.dumps(sweep.metadata.model_dump() | metadata).encode())
        (resumed := inputs_of(spec, has_gpu=True)).resume(Sweep(sweep.store))
        assert (resumed.spec.tree, resumed.defaults_version) == (stored_tree, 1)
        sweep.store.delete("sweep.json")
