"""`audit`: which labels it suspects, what it writes, and the features that it shares with sweeps."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from PIL import Image

from spotsweep.audit import suspects
from spotsweep.data.cache import feature_folder, write_cached
from spotsweep.errors import BadInput
from spotsweep.filesystem import home
from spotsweep.preflight.checks import pretrained_weights
from spotsweep.spec.load import dump
from spotsweep.spec.spec import Spec
from spotsweep.state.sweep import save_files
from spotsweep.store import FolderStore
from spotsweep.training import feature_store, images, linear
from spotsweep.training.checkpoint import as_safetensors
from spotsweep_flows import auditing
from spotsweep_flows.commands.audit import audit
from support import begin, prepared, work, write_photos

BACKBONE = "timm/test_resnet.r160_in1k"
SETTINGS = {"model.name": BACKBONE, "data.image_size": 32, "search.threads": 1, "train.device": "cpu"}
SET = tuple(f"{key}={value}" for key, value in SETTINGS.items())
FORMULA = "=1+<b>"


@pytest.fixture(scope="module", autouse=True)
def backbone():
    torch.manual_seed(0)
    weights = as_safetensors(timm.create_model(BACKBONE[5:]).state_dict())
    write_cached(home("cache", "weights", "timm") / f"{BACKBONE[5:]}.safetensors", weights, room=16)


def tinted(kind, seed):
    """Noise in one of three colours, which even a random backbone tells apart."""
    pixels = np.random.default_rng([kind, seed]).integers(0, 100, (12, 12, 3), dtype=np.uint8)
    pixels[:, :, kind % 3] += 150
    return Image.fromarray(pixels)


@pytest.fixture(autouse=True)
def tinted_photos(monkeypatch):
    monkeypatch.setattr("support.picture", lambda kind, seed, _: tinted(kind, seed))


@pytest.fixture
def photos(here):
    return write_photos(here / "photos", ("ant", "bee", FORMULA), count=15)


def table_of(labels, groups):
    paths = [f"{row:03}" for row in range(len(labels))]
    return pd.DataFrame({"path": paths, "label": list(map(str, labels)), "key": paths, "group": groups})


def test_wrong_labels_in_every_split_come_first_with_their_true_class(here):
    wrong = {}
    for start, split in enumerate(("train", "val", "test")):
        write_photos(here / "photos" / split, "abc", count=10, start=10 * start)
        path = f"{split}/{'bca'[start]}/wrong.png"
        tinted(start, 99).save(here / "photos" / path)
        wrong[path] = "abc"[start]
    table = auditing.audit("photos", SETTINGS)
    assert list(table.columns) == ["path", "label", "suggested", "score"] and len(table) == 93
    assert dict(zip(table.path[:3], table.suggested[:3], strict=True)) == wrong
    assert table.score.is_monotonic_decreasing and table.score.between(0, 1).all()


def test_conflicting_copies_and_rare_classes_are_shown_and_text_stays_text(photos, capsys):
    shutil.copy(photos / "ant" / "0-0.png", photos / FORMULA / "copy.png")
    for name, count in {"single": 1, "pair": 2}.items():
        (photos / name).mkdir()
        for seed in range(count):
            tinted(4 + count, seed).save(photos / name / f"{seed}.png")
    (photos / "bee" / "broken.png").write_text("no image")
    audit("photos", overrides=SET)
    table = pd.read_csv("audit.csv").set_index("path")
    assert (table.index[0], *table.iloc[0]) == (f"'{FORMULA}/copy.png", f"'{FORMULA}", "ant", 1)
    assert table.score["ant/0-0.png"] == 0.5
    rare = table.loc[["single/0.png", "pair/0.png", "pair/1.png"]]
    assert (rare.score == 0).all() and (rare.label == rare.suggested).all()
    page = Path("audit.html").read_text()
    assert FORMULA not in page and "=1+&lt;b&gt;/copy.png" in page and "single/0.png" in page
    said = capsys.readouterr().out
    assert "in 1 case" in said and "pair, single" in said and "Skipped bee/broken.png" in said


def test_a_group_cannot_vouch_for_its_own_labels(monkeypatch):
    """Each group's features are its own, and say nothing of the class. Only a leak could agree with every label."""
    groups = np.repeat(np.arange(40), 5)
    features = torch.randn(40, 64, generator=torch.Generator().manual_seed(0))[groups]
    monkeypatch.setattr(linear, "ENOUGH_HELD_OUT", 10)

    def agreement(groups_given):
        ranked = suspects.rank_labels(table_of(groups % 2, groups_given), features)
        return (ranked.label == ranked.suggested).mean()

    assert agreement(np.arange(200)) > 0.95 and agreement(groups) < 0.75
    monkeypatch.setattr(suspects, "MAX_VALUES", 64 * 100)  # Half of the rows are then fitted on.
    assert agreement(groups) < 0.75


def test_copies_join_the_groups_that_they_are_in(here):
    write_photos(here / "photos", "ab", count=5)
    shutil.copy("photos/a/0-0.png", "photos/b/1-4-copy.png")
    with auditing.auditing(auditing.audit_spec("photos", [*SET, r"data.group_by=\d-(\d)"])) as findings:
        groups = findings.ranked.set_index("path").group
    assert groups["a/0-0.png"] == groups["b/1-0.png"] == groups["a/0-4.png"] and groups.nunique() == 4


def test_only_an_untouched_audit_is_replaced(photos):
    out, page = photos / "audit.csv", photos / "audit.html"
    audit("photos", out=out, overrides=SET)
    written = out.read_text()
    audit("photos", out=out, overrides=SET)
    assert out.read_text() == written and prepared(photos).summary.classes == [FORMULA, "ant", "bee"]
    for file, text in {out: written.replace(",ant,", ",bee,", 1), page: "<p>mine"}.items():
        earlier = file.read_text()
        file.write_text(text)
        with pytest.raises(BadInput, match="--force"):
            audit("photos", out=out, overrides=SET)
        assert file.read_text() == text
        file.write_text(earlier)
    with pytest.raises(BadInput, match="also an input"):
        audit(str(out), out=out, overrides=SET, force=True)
    with pytest.raises(BadInput, match="CSV"):
        audit("photos", out=page, overrides=SET)


def test_sweeps_and_audits_share_features_and_that_changes_no_weights(photos, here, monkeypatch):
    def trained(folder, **settings):
        save_files(FolderStore(here / folder), pretrained_weights(Spec(tree), print))
        return work(begin(here / folder, tree), **settings).trials()[0].weights_sha256

    def counting(store, pixels):
        computed.extend(pixels)
        return compute(store, pixels)

    compute, computed = feature_store.FeatureStore._compute, []
    monkeypatch.setattr(feature_store.FeatureStore, "_compute", counting)
    monkeypatch.setattr(images, "chunk_size", lambda *_, **__: 8)
    tree = {
        "data": {"source": str(photos), "image_size": 32},
        "model": {"name": BACKBONE, "freeze": "backbone", "probe": True},
        "train": {"device": "cpu"},
        "search": {"threads": 1},
    }
    (here / "sweep.yaml").write_text(dump(tree))
    alone = trained("alone")
    assert trained("before", feature_store=feature_folder(str(photos))) == alone and len(computed) >= 32
    auditing.audit("sweep.yaml")
    assert len(computed) == 45

    shutil.rmtree(feature_folder(str(photos)))
    auditing.audit("sweep.yaml")
    assert trained("after", feature_store=feature_folder(str(photos))) == alone
    (photos / "ant" / "0-0.png").rename(photos / "bee" / "0-0.png")
    assert auditing.audit("sweep.yaml").path[0] == "bee/0-0.png" and len(computed) == 90


def test_a_sweep_from_scratch_is_audited_with_the_default_backbone_at_its_size(here):
    (here / "sweep.yaml").write_text("data: {source: digits, image_size: 8}\nmodel: {name: mlp}")
    config = auditing.audit_spec("sweep.yaml", []).config
    assert (config.model.name, config.data.image_size) == (auditing.DEFAULT_BACKBONE, None)
    assert auditing.audit_spec("sweep.yaml", ["data.image_size=56"]).config.data.image_size == 56
    with pytest.raises(BadInput, match="needs a pretrained model"):
        auditing.audit_spec("digits", ["model.name=cnn"])


def test_too_few_images_are_refused(here):
    with pytest.raises(BadInput, match="two classes with at least 3"):
        auditing.audit(write_photos(here / "photos", count=2), SETTINGS)
