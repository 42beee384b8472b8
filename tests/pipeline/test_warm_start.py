"""A sweep that builds on an earlier one: its splits, its trials and its winner's weights."""

import shutil
import tarfile
from types import SimpleNamespace

import optuna
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import load_file

from spotsweep.data.cache import write_cached
from spotsweep.data.earlier import EarlierSplits
from spotsweep.data.prepare import prepare
from spotsweep.data.sources.detect import read_source
from spotsweep.errors import BadInput
from spotsweep.evaluation.outputs import save_outputs
from spotsweep.filesystem import home
from spotsweep.preflight import checks
from spotsweep.preflight.build_and_export import dry_run_recipe
from spotsweep.search.prior import Prior
from spotsweep.search.searcher import Searcher
from spotsweep.spec.config import Data
from spotsweep.spec.load import dump
from spotsweep.spec.spec import Spec
from spotsweep.state.sweep import Sweep, holds_sweep, save_files
from spotsweep.state.warm_start import EarlierTrial
from spotsweep.store import FolderStore, on_disk
from spotsweep.training.checkpoint import as_safetensors
from spotsweep.training.network import Network
from spotsweep.worker import final
from support import ROOT, inputs_of, picture, prepared, work, write_photos

MLP = {"name": "mlp", "width": 8}
BACKBONE = "timm/test_resnet.r160_in1k"
OWN_MODEL = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self, inputs, classes, hidden):
        super().__init__()
        self.prototypes = nn.Parameter(torch.randn(hidden, classes))
        self.body = nn.Linear(inputs, hidden)

    def forward(self, images):
        return self.body(images.flatten(1)) @ self.prototypes

def build(channels, size, classes, hidden=2):
    return Net(channels * size * size, classes, hidden)
"""


@pytest.fixture(scope="module", autouse=True)
def quick():
    """Dry runs stay in this process, and nothing is timed."""

    def dry_run(recipes, shape, files, *_):
        with on_disk(files) as folder:
            return [dry_run_recipe(recipe, shape, folder, export=False) for recipe in recipes]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checks, "dry_run", dry_run)
        patch.setattr(final, "latency_ms", lambda *_: 1.0)
        patch.setattr(final, "curvature", lambda *_: {})
        patch.setattr("spotsweep.evaluation.outputs.render_report", lambda *_: "")
        yield


def begun(folder, name, **sections):
    """Begin or reopen the sweep in `folder/name`, as a run does."""
    tree = {"data": {"source": "photos"}, "train": {"epochs": 1, "device": "cpu", "precision": "float32"}} | sections
    (path := folder / f"{name}.yaml").write_text(dump(tree))
    return begun_from(path, folder / name)


def begun_from(path, out):
    inputs = inputs_of(path)
    store = FolderStore(out)
    if holds_sweep(store):
        inputs.resume(Sweep(store))
    else:
        save_files(store, inputs.dry_run_models(strict=True))
    return Sweep.begin(store, inputs.spec, inputs.data, inputs.code, warm_start=inputs.warm_start)


def finished(sweep):
    result, _ = save_outputs(work(sweep), None, sweep.store)
    assert result.status == "finished" and all(trial.state == "complete" for trial in result.trials)
    return sweep


def splits_of(manifest):
    return dict(zip(manifest.identities, manifest.splits, strict=True))


def names_in(manifest, split):
    return [name for name, side in zip(manifest.names, manifest.splits, strict=True) if side == split]


@pytest.fixture(scope="module")
def first_day(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first-day")
    write_photos(folder / "photos", ("bee", "cat"), count=20)
    finished(begun(folder, "old", model=MLP, optimizer={"lr": {"log": [1e-3, 1e-2]}}, search={"trials": 3}))
    return folder


@pytest.fixture
def folder(first_day, tmp_path):
    """It has the finished sweep `old`, and photos that have since gained a class that sorts first."""
    shutil.copytree(first_day, tmp_path, dirs_exist_ok=True)
    add_ants(tmp_path)
    return tmp_path


def add_ants(folder):
    (folder / "photos" / "ant").mkdir()
    for seed in range(10):
        picture(2, seed).save(folder / "photos" / "ant" / f"{seed}.png")


def warm(folder, name="new", earlier="old", **search):
    optimizer = {"lr": {"log": [1e-4, 1e-1]}}
    return begun(folder, name, model=MLP, optimizer=optimizer, search={"warm_start": earlier, "trials": 2} | search)


def winner_of(sweep):
    return sweep.ranked(sweep.trials(), "complete")[0]


def test_a_warm_sweep_keeps_the_splits_tries_the_winner_and_needs_the_old_folder_only_to_begin(folder):
    old = Sweep(FolderStore(folder / "old"))
    winner, splits = winner_of(old), splits_of(old.manifest)
    new = warm(folder)
    shutil.rmtree(folder / "old")
    assert splits.items() < splits_of(new.manifest).items()
    assert [new.metadata.data.counts[split][0] for split in ("train", "val", "test")] == [8, 1, 1]
    trials = work(warm(folder, trials=3)).trials()
    assert trials[0].params == winner.params and len(trials) == 3


def test_a_chain_remembers_the_trials_and_the_images_that_its_middle_sweep_lacked(folder):
    old = Sweep(FolderStore(folder / "old"))
    (folder / "photos" / "bee").rename(folder / "bee")
    work(warm(folder))
    (folder / "bee").rename(folder / "photos" / "bee")
    data = {"source": "photos", "split_seed": 5}
    last = begun(folder, "last", data=data, model=MLP, search={"warm_start": "new"})
    assert splits_of(old.manifest).items() < splits_of(last.manifest).items()
    assert len(last.warm_start.trials) == 5 and last.warm_start.trials[0].regret == 0


def test_an_unfinished_sweep_gives_its_splits_and_no_weights(folder):
    unfinished = begun(folder, "unfinished", data={"source": "photos", "split_seed": 3}, model=MLP)
    new = warm(folder, earlier="unfinished")
    assert splits_of(new.manifest) == splits_of(unfinished.manifest)
    assert "has completed no trial" in new.metadata.data.notes[-1]
    with pytest.raises(BadInput, match="unfinished has no model yet"):
        begun(folder, "tuned", model={"weights": "unfinished"})


def test_a_sweep_that_is_missing_or_is_itself_or_has_been_swapped_is_refused(folder):
    with pytest.raises(BadInput, match=r"search\.warm_start: .*nowhere holds no sweep"):
        warm(folder, earlier="nowhere")
    with pytest.raises(BadInput, match=r"is also the folder that this run would write to"):
        warm(folder, name="old")
    warm(folder)
    warm(folder, name="other")
    with pytest.raises(BadInput, match=r"holds another sweep(.|\n)*search\.warm_start: was"):
        warm(folder, earlier="other")
    (folder / "old").rename(folder / "moved")
    assert warm(folder, earlier="moved").warm_start.trials


def test_a_sweep_of_format_1_gives_its_splits_trials_and_weights(tmp_path):
    with tarfile.open(ROOT / "tests" / "stored" / "format-1.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    old = Sweep(FolderStore(tmp_path / "finished"))
    sections = {"model": {"weights": "finished"}, "search": {"warm_start": "finished"}}
    new = begun(tmp_path, "new", data={"source": "photos", "split_seed": 9}, **sections)
    assert splits_of(old.manifest).items() <= splits_of(new.manifest).items()
    assert new.warm_start.trials[0].params == winner_of(old).params
    assert new.spec.config.model.architecture == winner_of(old).recipe.model.architecture


def split_after(earlier, source, **settings):
    data = Data(source=str(source), **settings)
    options = {"pretrained": False, "progress": lambda *_: None, "placed": {}}
    return prepare(read_source(data, None), data, earlier=EarlierSplits.of(earlier), **options)


def test_an_image_keeps_its_split_when_it_is_renamed_relabelled_converted_or_copied(tmp_path):
    old = prepared(write_photos(tmp_path, count=30)).manifest
    relabelled, converted, copied, *_ = (tmp_path / name for name in names_in(old, "test"))
    relabelled.rename(tmp_path / {"ant": "bee", "bee": "ant"}[relabelled.parent.name] / "relabelled.png")
    Image.open(converted).save(converted.with_suffix(".bmp"))
    converted.unlink()
    Image.open(copied).point(lambda value: value + 2).save(copied.with_name("brighter.png"))
    new = split_after(old, tmp_path, split_seed=1, test_fraction=0.5).manifest
    assert set(names_in(new, "train")) == set(names_in(old, "train"))
    assert len(names_in(new, "test")) == len(names_in(old, "test")) + 1


def test_the_source_cannot_put_a_trained_image_in_the_test_split(tmp_path):
    write_photos(tmp_path / "train")
    write_photos(tmp_path / "test", count=2, start=50)
    old = prepared(tmp_path).manifest
    moved, copied, *_ = names_in(old, "train")
    (tmp_path / moved).rename(tmp_path / moved.replace("train", "test"))
    shutil.copy(tmp_path / copied, tmp_path / copied.replace("train", "test"))
    picture(0, 99).save(tmp_path / "test" / "ant" / "new.png")
    new = split_after(old, tmp_path)
    assert set(names_in(new.manifest, "test")) == {*names_in(old, "test"), "test/ant/new.png"}
    assert len(names_in(new.manifest, "train")) == len(names_in(old, "train"))
    assert any("The source holds out 2 images" in note for note in new.summary.notes)


def test_new_groups_that_the_old_splits_divide_are_not_held_out(tmp_path):
    old = prepared(write_photos(tmp_path, count=20)).manifest
    write_photos(tmp_path, count=60, start=20)
    new = split_after(old, tmp_path, group_by=r"(\d-\d)\d*\.").manifest
    seen = {identity for identity, split in splits_of(old).items() if split != "test"}
    assert all(split != "test" for identity, split in splits_of(new).items() if identity in seen)
    assert not new.leaks("test") and not new.leaks("val") and len(new.names) == 160


def earlier_trial(regret=0.0, fixed=None, **params):
    params = {key.replace("__", "."): value for key, value in params.items()}
    return EarlierTrial(params=params, settings=(fixed or {}) | params, is_probe=False, regret=regret)


def proposals(earlier, count, score=lambda params: 0.5, **sections):
    spec = Spec({"data": {"source": "digits"}} | sections)
    searcher = Searcher(spec, optuna.storages.InMemoryStorage(), "sweep", earlier=earlier)
    found = []
    for number in spec.searched[:count]:
        found.append(searcher.propose(number)[1])
        searcher.tell({number: SimpleNamespace(state="complete", score=score(found[-1]))}, 1)
    return found


BLOCKS = {"choice": [{"name": "sgd", "lr": 0.004}, {"name": "adam", "lr": {"log": [1e-4, 1e-3]}}]}


@pytest.mark.parametrize("strategy", ["tpe", "gp", "random"])
@pytest.mark.parametrize(
    ("sections", "first"),
    [
        ({"optimizer": {"lr": {"log": [1e-4, 1]}}}, {"optimizer.lr": 0.004}),
        ({"optimizer": {"lr": {"log": [0.01, 1]}}}, {"optimizer.lr": 0.01}),
        ({"optimizer": {"lr": {"log": [1e-4, 1], "steps": 5}}}, {"optimizer.lr": 0.01}),
        ({"optimizer": BLOCKS}, {"optimizer.name": "adam", "optimizer.lr": 1e-3}),
        ({"train": {"epochs": {"int": [1, 100]}}}, {"train.epochs": 7}),
    ],
)
def test_the_first_trial_is_as_near_the_old_winner_as_the_space_allows(strategy, sections, first):
    winner = earlier_trial(optimizer__lr=0.004, fixed={"optimizer.name": "adam", "train.epochs": 7})
    assert proposals([winner], 1, search={"strategy": strategy}, **sections) == [first]


def test_a_grid_begins_with_the_old_winner_and_still_has_each_point_once():
    sections = {"train": {"epochs": {"int": [1, 9]}}, "search": {"strategy": "grid"}}
    cold = proposals([], 9, **sections)
    swapped = [cold[4], *cold[1:4], cold[0], *cold[5:]]
    assert proposals([earlier_trial(train__epochs=cold[4]["train.epochs"])], 9, **sections) == swapped


def test_each_compared_value_begins_with_its_own_best():
    earlier = [earlier_trial(0, optimizer__name="adam", optimizer__lr=0.01)]
    earlier.append(earlier_trial(0.1, optimizer__name="sgd", optimizer__lr=0.2))
    optimizer = {"name": {"choice": ["sgd", "adam"]}, "lr": {"log": [1e-3, 1]}}
    found = proposals(earlier, 2, optimizer=optimizer, search={"compare": "optimizer.name"})
    assert found == [earlier[1].params, earlier[0].params]


@pytest.mark.parametrize("strategy", ["tpe", "gp"])
@pytest.mark.parametrize("level", [-5, 5])
def test_the_sampler_learns_from_old_trials_whatever_the_new_scores_level(strategy, level):
    def score(params):
        return level - abs(params["regularize.dropout"] - 0.7)

    values = sorted((step / 20 for step in range(19)), key=lambda value: abs(value - 0.7))
    earlier = [earlier_trial(abs(value - 0.7), regularize__dropout=value) for value in values]
    found = proposals(earlier, 3, score, regularize={"dropout": {"uniform": [0, 0.95]}}, search={"strategy": strategy})
    assert all(abs(params["regularize.dropout"] - 0.7) < 0.15 for params in found)


def test_the_old_runners_up_take_every_other_turn_until_a_new_point_beats_them():
    values = [0.5, 0.1, 0.9, 0.3]
    earlier = [earlier_trial(rank / 100, regularize__dropout=value) for rank, value in enumerate(values)]

    def dropouts(score_if_old):
        def score(params):
            return score_if_old if params["regularize.dropout"] in values else 0.5

        found = proposals(earlier, 5, score, regularize={"dropout": {"uniform": [0, 0.95]}})
        return [params["regularize.dropout"] for params in found]

    assert dropouts(score_if_old=0.6)[::2] == values[:3]
    assert not set(dropouts(score_if_old=0.4)[1:]) & set(values)


def test_only_old_trials_outside_the_space_are_left_out():
    earlier = [
        earlier_trial(optimizer__name="adam", optimizer__lr=0.01, regularize__dropout=0.3),
        earlier_trial(optimizer__name="adam", optimizer__lr=0.5, regularize__dropout=0.1),
        earlier_trial(optimizer__name="sgd", optimizer__lr=0.02, regularize__dropout=0.1),
    ]
    sections = {"optimizer": {"name": "adam", "lr": {"log": [1e-3, 0.1]}}, "regularize": {"dropout": 0.1}}
    prior = Prior(Spec({"data": {"source": "digits"}} | sections), 0, earlier)
    assert [trial.params for trial in prior.trials([])] == [{"optimizer.lr": 0.01}]


def initial_weights(sweep):
    recipe = sweep.resolve(sweep.spec.config.recipe)
    return Network(recipe, sweep.metadata.data.shape, sweep.store.root / "files").model.state_dict()


def assert_continues(new, old, class_axes):
    """The new sweep's first class is new, and the others are the old ones."""
    initial = initial_weights(new)
    for name, trained in load_file(old / "model" / "0.safetensors").items():
        kept = initial[name].narrow(class_axes[name], 1, 2) if name in class_axes else initial[name]
        assert torch.equal(kept, trained), name


def test_weights_alone_give_the_winners_architecture_and_the_rows_of_the_classes_that_remain(folder):
    old = Sweep(FolderStore(folder / "old"))
    sections = {"model": {"weights": "old"}, "optimizer": {"lr": 1e-9}}
    new = begun(folder, "new", **sections)
    assert_continues(new, folder / "old", {"head.weight": 0, "head.bias": 0})
    assert splits_of(old.manifest).items() < splits_of(new.manifest).items()
    assert (new.metadata.data.mean, new.metadata.data.std) == (old.metadata.data.mean, old.metadata.data.std)
    trained = load_file(folder / "old" / "model" / "0.safetensors")
    shutil.rmtree(folder / "old")
    finished(begun(folder, "new", **sections))
    served = load_file(folder / "new" / "model" / "0.safetensors")
    assert torch.allclose(served["head.weight"][1:], trained["head.weight"], atol=1e-6)
    again = work(begun_from(folder / "new" / "best.yaml", folder / "again"))
    assert winner_of(again).weights_sha256 == winner_of(new).weights_sha256


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"model": {"width": 16}}, "model.width: is 16, but the weights of model.weights were trained with 8"),
        ({"model": {"name": "cnn"}}, "model.name: is cnn, but .* mlp"),
        ({"model": {"activation": {"choice": ["relu", "tanh"]}}}, "model.activation: is tanh"),
        ({"model": {"freeze": "backbone"}}, "model.freeze: only a pretrained"),
        ({"data": {"source": "photos", "image_size": 8}}, r"do not fit mlp: their dense1.0.weight has the shape"),
        ({"search": {"folds": 3}}, "search.folds: would validate on images that the weights"),
        ({"model": {"weights": {"choice": ["old", "other"]}}}, "model.weights: cannot be swept"),
        ({"model": {"weights": "old/model/0.safetensors"}}, "is a file. Give the folder"),
    ],
)
def test_weights_that_would_not_fit_or_would_leak_are_refused_before_training(folder, sections, message):
    model = {"weights": "old"} | sections.get("model", {})
    with pytest.raises(BadInput, match=message):
        begun(folder, "new", **sections | {"model": model})


def test_the_users_own_model_continues_with_its_stored_code_and_is_not_validated_on_what_it_was_refitted_on(tmp_path):
    write_photos(tmp_path / "photos", ("bee", "cat"), count=20)
    (tmp_path / "net.py").write_text(OWN_MODEL)
    old = finished(begun(tmp_path, "old", model={"name": "net.py:build"}, evaluate={"refit": True}))
    with pytest.raises(BadInput, match=r"do not fit net\.py:build: their prototypes"):
        begun(tmp_path, "wider", model={"name": "net.py:build", "args": {"hidden": 3}, "weights": "old"})
    (tmp_path / "net.py").unlink()
    add_ants(tmp_path)
    new = work(begun(tmp_path, "new", model={"weights": "old"}))
    assert_continues(new, tmp_path / "old", {"prototypes": 1})
    held_out = names_in(new.manifest, "val") + names_in(new.manifest, "test")
    assert {name for name in held_out if not name.startswith("ant")} == set(names_in(old.manifest, "test"))
    assert new.metadata.data.counts["val"] == new.metadata.data.counts["test"] == [1, 1, 1]
    assert begun(tmp_path, "new", model={"weights": "old"}).trials()[0].state == "complete"


def test_a_starter_sweep_is_warm_started_and_its_backbone_continues_without_a_download(tmp_path):
    cached = home("cache", "weights", "timm") / f"{BACKBONE[5:]}.safetensors"
    write_cached(cached, as_safetensors(timm.create_model(BACKBONE[5:]).state_dict()), room=16)
    write_photos(tmp_path / "photos", ("bee", "cat"), count=20)
    starter = {"data": {"source": "photos", "image_size": 32}, "model": {"name": {"choice": [BACKBONE]}}}
    starter["optimizer"] = {"lr": {"log": [1e-5, 1e-4]}}
    search = {"probe_backbones": True, "fine_tune": True, "trials": 1}
    old = finished(begun(tmp_path, "old", **starter, search=search))
    add_ants(tmp_path)
    new = work(begun(tmp_path, "new", **starter, seed=1, search=search | {"warm_start": "old"}))
    assert new.trials()[1].params == old.trials()[1].params and new.is_earlier_winner(new.trials()[0])
    cached.unlink()
    tuned = work(begun(tmp_path, "tuned", model={"weights": "old"}))
    assert_continues(tuned, tmp_path / "old", {"fc.weight": 0, "fc.bias": 0})
    assert tuned.trials()[0].state == "complete" and not tuned.trials()[0].recipe.model.probe
