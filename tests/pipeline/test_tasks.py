"""The contract that every task keeps, from labels in a file to a served model."""

import ast
import base64
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import special
from sklearn import metrics as reference
from sklearn.linear_model import Ridge

import spotsweep_flows
from spotsweep.data.folds import assign_folds
from spotsweep.data.sources.detect import read_source
from spotsweep.data.sources.predictions import is_predictions
from spotsweep.errors import BadInput
from spotsweep.evaluation.outputs import save_outputs
from spotsweep.scoring.objective import Objective
from spotsweep.spec.recipe import OPTIMIZERS
from spotsweep.state.claims import Claims
from spotsweep.state.sweep import Sweep
from spotsweep.tasks.multilabel.calibration import fit_platt
from spotsweep.tasks.registry import TASKS as CLASSES
from spotsweep.tasks.registry import task_of
from spotsweep.tracking.server import connect
from spotsweep.tracking.tracker import Tracker
from spotsweep.training import linear
from spotsweep.training.images import Images
from spotsweep.training.losses import LOSSES
from spotsweep_flows.commands.predict import predict
from support import ROOT, begin, prepared, tiny, work
from task_data import BANDS, TASKS, write_bands
from training import FAMILIES, TIMM, context_of, finish, make_context, resumed, start

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # scikit-learn, about absent tags.
GOOD = {"classification": ("accuracy", 0.8), "multilabel": ("f1", 0.8), "regression": ("r2", 0.4)}


@dataclass
class Finished:
    task: str
    labels: dict
    folder: Path
    sweep: Sweep

    def tree(self, **sections):
        data = {"source": str(self.folder / "images"), "test_fraction": 0.25, "val_fraction": 0.2}
        train = {"epochs": 6, "batch_size": 16} | sections.pop("train", {})
        return tiny(**{"name": self.task, "optimizer": {"lr": 0.003}} | sections, data=data, train=train)

    def run(self, name, **sections):
        sweep = work(begin(self.folder / name, self.tree(**sections)))
        return sweep, *save_outputs(sweep, None, sweep.store)

    @property
    def result(self):
        return spotsweep_flows.load(self.folder / "out")

    @property
    def test_files(self):
        return [
            self.folder / "images" / name for name in self.sweep.manifest.names[self.sweep.metadata.data.rows("test")]
        ]


@pytest.fixture(scope="module", params=TASKS)
def finished(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    finished = Finished(request.param, write_bands(folder / "images", request.param), folder, None)
    finished.sweep = finished.run("out", evaluate={"bagging": 2})[0]
    return finished


def scores_by_scikit_learn(task, truth, rows, baseline=None):
    if task == "regression":
        return {
            "rmse": reference.root_mean_squared_error(truth, rows.label),
            "mae": reference.mean_absolute_error(truth, rows.label),
            "r2": reference.r2_score(truth, rows.label),
            "coverage": np.mean((rows.lower <= truth) & (truth <= rows.upper)),
            "baseline_rmse": reference.root_mean_squared_error(truth, [baseline] * len(truth)),
        }
    if task == "classification":
        probabilities = rows.filter(like="p_").sort_index(axis=1)
        return {
            "accuracy": reference.accuracy_score(truth, rows.label),
            "f1": reference.f1_score(truth, rows.label, average="macro"),
            "loss": reference.log_loss(truth, probabilities),
        }
    true, given = (np.array([np.isin(BANDS, label.split("|")) for label in labels]) for labels in (truth, rows.label))
    return {
        "f1": reference.f1_score(true, given, average="macro"),
        "micro_f1": reference.f1_score(true, given, average="micro"),
        "exact_match": reference.accuracy_score(true, given),
        "map": reference.average_precision_score(true, rows[[f"p_{tag}" for tag in BANDS]]),
        "auc": reference.roc_auc_score(true, rows[[f"p_{tag}" for tag in BANDS]]),
    }


def test_the_reported_scores_are_scikit_learns_on_what_the_served_model_predicts(finished):
    data, files = finished.result.data, finished.test_files
    truth, rows = [finished.labels[file] for file in files], pd.DataFrame(finished.result.predict(files))
    expected = scores_by_scikit_learn(finished.task, truth, rows, data["model"]["settings"].get("mean"))
    best = data["best"]
    assert {name: best["test"][name] for name in expected} == pytest.approx(expected, rel=1e-4)
    metric, good = GOOD[finished.task]
    assert (data["task"], best["members"]) == (finished.task, 2) and best["test"][metric] > good
    assert all(low <= best["test"][name] <= high for name, (low, high) in best["intervals"].items())
    error, squared_bias, variance = best["bias_and_variance"].values()
    assert error == pytest.approx(squared_bias + variance) and best["curvature"]["top_eigenvalue"]


def test_predictions_csv_has_each_held_out_image_as_it_is_served(finished):
    table = pd.read_csv(finished.folder / "out" / "predictions.csv", keep_default_na=False)
    served = pd.DataFrame(finished.result.predict(table.path))
    assert table.split.value_counts().to_dict() == {key: finished.result.data["data"][key] for key in ("val", "test")}
    for column, expected in (
        ("label", [finished.labels[Path(path)] for path in table.path]),
        ("predicted", served.label),
    ):
        found = [cell.removeprefix("'") if isinstance(cell, str) else cell for cell in table[column]]
        assert found == pytest.approx(list(expected))
    assert list(table.iloc[:, 4]) == pytest.approx(list(served.iloc[:, 1]), rel=1e-4)


def test_the_code_in_the_models_readme_gives_the_same_predictions(finished):
    code = re.search(r"```python\n(.*)```", (finished.folder / "out/model/README.md").read_text(), re.S)[1]
    exec(code, namespace := {})
    labels, numbers = namespace["predict"](finished.folder / "out/model", finished.test_files)
    rows = pd.DataFrame(finished.result.predict(finished.test_files))
    assert labels == pytest.approx(list(rows.label))
    np.testing.assert_allclose(numbers, rows.iloc[:, -numbers.shape[1] :], atol=1e-4)


def test_evaluate_gives_the_reported_scores_on_the_images_that_were_not_seen(finished):
    scores, data = finished.result.evaluate(finished.folder / "images"), finished.result.data
    assert scores["seen"] == {split: data["data"][split] for split in ("train", "val")}
    assert scores["unseen"]["test"] == pytest.approx(data["best"]["test"], rel=1e-3)


def test_predict_replaces_its_own_file_but_not_a_corrected_one(finished, tmp_path):
    out = tmp_path / "out.csv"
    for embeddings in (True, False):
        predict(str(finished.folder / "out"), *finished.test_files[:9], out=out, embeddings=embeddings)
    lines = [line.split(",") for line in out.read_text().splitlines()]
    lines[1][1] = next(line[1] for line in lines[1:] if line[1] != lines[1][1])
    assert is_predictions(out)
    out.write_text("".join(",".join(line) + "\n" for line in lines))
    assert not is_predictions(out)


def test_a_better_model_wins_the_comparison_is_promoted_and_is_served_by_mlflow(finished):
    import mlflow

    from spotsweep.tracking.promotion import promote

    weak = finished.run("weak", optimizer={"lr": 1e-9}, train={"epochs": 1})
    good = finished.sweep, *save_outputs(finished.sweep, None, finished.sweep.store)
    folders = finished.folder / "weak", finished.folder / "out"
    assert [spotsweep_flows.compare(*pair)["better"] for pair in (folders, folders[::-1], folders[:1] * 2)] == [
        "second",
        "first",
        None,
    ]
    for sweep, result, files in (weak, good):
        uri = Tracker(sweep, print).finish(result, files).model_uri
        assert "is now the champion" in promote(uri, sweep, read_source(sweep.spec.config.data, None).items)
    source = connect().get_model_version_by_alias(finished.task, "champion").source
    images = pd.DataFrame({"image": [base64.b64encode(file.read_bytes()).decode() for file in finished.test_files]})
    served = mlflow.pyfunc.load_model(mlflow.artifacts.download_artifacts(source)).predict(images)
    pd.testing.assert_frame_equal(served, pd.DataFrame(finished.result.predict(finished.test_files)))


def test_a_sweep_with_folds_that_keeps_being_stopped_ends_as_an_undisturbed_one(finished):
    sections = {"search": {"folds": 2}, "train": {"epochs": 2}, "augment": {"mixup": 0.2}}
    calm, result, _ = finished.run("calm", **sections)
    sweep = begin(finished.folder / "stopped", finished.tree(**sections))
    for attempt in range(50):
        asked = iter(range(99))
        work(sweep, f"m{attempt}", lambda asked=asked: next(asked) > 6)
        Claims(sweep.store).declare_machine_ended(f"m{attempt}")
        if not sweep.pending():
            break
    assert attempt > 1 and sweep.trials()[0].weights_sha256 == calm.trials()[0].weights_sha256
    assert save_outputs(sweep, None, sweep.store)[0].best.test == result.best.test


def test_lanes_that_replay_a_graph_give_the_same_weights(finished):
    tree = finished.tree(train={"epochs": 2}, augment={"cutmix": 1})
    plain, graphed = (work(begin(finished.folder / f"lanes-{lanes}", tree), lanes=lanes) for lanes in (0, 1))
    assert plain.trials()[0].weights_sha256 == graphed.trials()[0].weights_sha256


def test_splits_and_folds_are_stratified(finished):
    sweep, manifest = finished.sweep, finished.sweep.manifest
    targets = sweep.task.dense(sweep.task.encode(manifest.labels)).astype(float)
    folds = np.array(assign_folds(manifest, 2, sweep.task.strata))
    parts = [targets[np.array(manifest.splits) == split] for split in ("val", "test")]
    parts += [targets[: len(folds)][folds == fold] for fold in (0, 1)]
    rarest = targets.mean(0).argmin()
    assert all(abs(part.mean(0) - targets.mean(0))[rarest] < 0.1 * targets.std(0)[rarest] for part in parts)


@pytest.fixture(scope="module")
def context(finished):
    dataset = prepared(finished.folder / "images").dataset
    images = Images(dataset.array("images", "train")[:60], dataset.array("labels", "train")[:60], torch.device("cpu"))
    files = make_context(finished.folder / "files", torch.device("cpu")).files
    return context_of(images, 50, dataset.summary.shape, files, task_of(dataset.summary))


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_every_optimizer_learns_at_its_default_rate(context, optimizer):
    finish(trainer := start(context, {"name": "cnn", "width": 4}, optimizer={"name": optimizer}, train={"epochs": 4}))
    assert trainer.progress.curve[-1]["train_loss"] < 0.9 * trainer.progress.curve[0]["train_loss"]


def test_every_regularizer_and_augmentation_resumes_exactly(context):
    noises = ["l1", "l2", "dropout", "input_dropout", "input_noise", "hidden_noise", "weight_noise"]
    noises += [name for name in ("label_smoothing", "label_noise") if f"regularize.{name}" not in context.task.refused]
    changes = ["shift", "rotate_deg", "zoom", "brightness", "erase", "mixup", "cutmix", "crop"]
    sections = {"regularize": dict.fromkeys(noises, 0.05), "augment": dict.fromkeys(changes, 0.3)}
    weights = finish(start(context, FAMILIES["cnn"], **sections))
    assert (
        finish(resumed(context, FAMILIES["cnn"], 7, **sections)) == weights != finish(start(context, FAMILIES["cnn"]))
    )


def test_a_probe_beats_a_constant_and_fine_tuning_starts_from_it(context):
    finish(probe := start(context, {"name": TIMM, "freeze": "backbone", "probe": True}))
    finish(tuned := start(context, {"name": TIMM}, optimizer={"lr": 1e-9}, train={"epochs": 1}))
    constant = context.mean_loss(torch.zeros_like(probe.best_logits), context.holdout.val)
    assert probe.progress.curve[0]["val_loss"] < 0.9 * constant
    torch.testing.assert_close(tuned.network.classifier().weight, probe.network.classifier().weight)


REFUSED = {
    "classification": [{"train": {"loss": "huber"}}, {"search": {"metric": "rmse"}}],
    "multilabel": [{"evaluate": {"min_recall": 0.9}}, {"search": {"metric": "accuracy"}}],
    "regression": [{"regularize": {"label_smoothing": {"uniform": [0, 0.1]}}}, {"regularize": {"label_noise": 0.1}}],
}


def test_a_setting_that_makes_no_sense_is_refused_by_name(finished):
    for sections in REFUSED[finished.task]:
        ((section, keys),) = sections.items()
        with pytest.raises(BadInput, match=rf"^{section}\.{next(iter(keys))}: .*{finished.task}"):
            begin(finished.folder / "refused", finished.tree(**sections))


@pytest.mark.parametrize(("task", "label"), [("multilabel", "[]"), ("multilabel", "a|b"), ("regression", "2")])
def test_labels_that_are_all_the_same_are_refused(tmp_path, task, label):
    write_bands(tmp_path, task, 20)
    pd.read_csv(tmp_path / "labels.csv").assign(label=label).to_csv(tmp_path / "labels.csv", index=False)
    with pytest.raises(BadInput, match="all the training images have the same"):
        prepared(tmp_path, task=task)


def test_no_module_asks_which_task_it_is():
    for file in [*ROOT.glob("pipeline/**/*.py"), *ROOT.glob("flows/**/*.py")]:
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Compare | ast.match_case):
                words = {getattr(part, "value", None) for part in ast.walk(node) if isinstance(part, ast.Constant)}
                assert words.isdisjoint(TASKS), f"{file}: {ast.unparse(node)}"


def task_for(name, labels):
    return task_of(CLASSES[name].summarise({"train": labels}, []))


def served_scores(task, metric, val, test):
    objective = Objective(metric=metric)
    rule = task.fit_rule(objective, *val, "none", for_selection=False)
    return task.scores(objective, rule, *test, np.arange(len(test[0])))


THREE_TAGS = task_for("multilabel", ['["a"]', '["b", "c"]'])
WIDE_NUMBERS = task_for("regression", ["-30.0", *["0.0"] * 1798, "30.0"])


@given(st.integers(0, 999), st.sampled_from([3, 100]))
def test_tag_scores_agree_with_scikit_learn_with_ties_and_an_absent_tag(seed, distinct):
    random = np.random.default_rng(seed)
    logits = random.normal(size=(distinct, 3))[random.integers(distinct, size=30)]
    targets = random.random((30, 3)) < [0.5, 0.2, 0]
    targets[:2, :2] = np.eye(2)
    scores = served_scores(THREE_TAGS, "map", (logits, targets), (logits, targets))
    decisions = scores.decisions
    assert [scores.score(name) for name in ("map", "f1", "micro_f1", "loss")] == pytest.approx([
        reference.average_precision_score(targets[:, :2], logits[:, :2]),
        reference.f1_score(targets, decisions, average="macro", zero_division=np.nan),
        reference.f1_score(targets, decisions, average="micro"),
        3 * reference.log_loss(targets.ravel(), scores.probabilities.ravel()),
    ])  # fmt: skip


def test_each_tags_calibration_is_found_and_its_threshold_beats_one_half():
    random, scale, offset = np.random.default_rng(0), np.array([0.4, 0.5, 1]), np.array([0, -3, -4])
    logits = 2 * random.normal(size=(40_000, 3))
    targets = random.random(logits.shape) < special.expit(scale * logits + offset)
    np.testing.assert_allclose(fit_platt(logits, targets), [scale, offset], atol=0.08)
    scores = served_scores(THREE_TAGS, "f1", (logits[:500], targets[:500]), (logits[500:], targets[500:]))
    at_one_half = reference.f1_score(scores.targets, scores.probabilities > 0.5, average="macro")
    assert scores.score("f1") > at_one_half + 0.1


@pytest.mark.parametrize("images", [9, 30, 300])
def test_conformal_intervals_cover_nine_in_ten(images):
    random = np.random.default_rng(0)

    def sample(count):
        return np.zeros((count, 1)), random.standard_t(3, (count, 1))

    coverages = [served_scores(WIDE_NUMBERS, "rmse", sample(images), sample(200)).score("coverage") for _ in range(300)]
    assert np.mean(coverages) == pytest.approx(0.9, abs=0.015)


@pytest.mark.parametrize(("task", "metric"), [(THREE_TAGS, "map"), (THREE_TAGS, "f1"), (WIDE_NUMBERS, "rmse")])
def test_an_equal_model_seldom_wins_a_comparison(task, metric, monkeypatch):
    monkeypatch.setattr("spotsweep.scoring.significance.SWAPS", 39)
    random, wins = np.random.default_rng(0), []
    for _ in range(60):
        targets = random.random((30, 3)) < 0.3 if task.classes else random.normal(size=(30, 1))
        models = [(targets + random.normal(size=targets.shape), targets) for _ in range(4)]
        first, second = (served_scores(task, metric, *pair) for pair in (models[:2], models[2:]))
        wins.append(second.lead_over(first, metric).is_better)
    assert np.mean(wins) <= 0.1


def test_the_interval_of_a_small_samples_error_covers_the_truth(monkeypatch):
    monkeypatch.setattr("spotsweep.tasks.scores.RESAMPLES", 20)
    random, covered = np.random.default_rng(0), []
    for _ in range(60):
        sample = np.zeros((20, 1)), random.laplace(size=(20, 1))
        low, high = served_scores(WIDE_NUMBERS, "rmse", sample, sample).interval("rmse")
        covered.append(low <= 2**0.5 <= high)
    assert np.mean(covered) >= 0.88


def test_many_rare_tags_leave_the_splits_their_shares_and_the_score_inside_its_interval(tmp_path):
    random = np.random.default_rng(0)
    tags = random.random((400, 100)) < 0.3 / np.arange(1, 101)
    np.savez(tmp_path / "a.npz", x=random.integers(256, size=(400, 8, 8), dtype=np.uint8), y=tags)
    summary = prepared(tmp_path / "a.npz").summary
    assert summary.sizes == pytest.approx({"train": 320, "val": 40, "test": 40}, abs=6)
    task = task_of(summary)
    sample = random.normal(size=(60, len(task.classes))), task.encode(prepared(tmp_path / "a.npz").manifest.labels[:60])
    scores = served_scores(task, "map", sample, sample)
    assert scores.intervals["map"][0] < scores.score("map") < scores.intervals["map"][1]
    assert "fewer than 5 test images" in task.too_few_images(scores.objective)


def test_a_probe_for_a_number_is_ridge_regression(monkeypatch):
    features = torch.randn(200, 30, generator=torch.manual_seed(0))
    values = features[:, :3].sum(1, keepdim=True) + torch.randn(200, 1)
    monkeypatch.setattr(linear, "PENALTIES", [0.25])
    monkeypatch.setattr(linear, "TEMPERATURES", [1])
    fit = linear.fit_linear(
        features, linear.Targets(values, torch.ones(200), 1, LOSSES["squared"]), torch.arange(200) % 5
    )
    expected = Ridge(0.25 * 30).fit(features, values).predict(features)
    assert (features @ fit.weight.T + fit.bias)[:, 0].numpy() == pytest.approx(expected.ravel(), abs=0.02)


def test_the_losses_follow_their_formulas():
    outputs, numbers, tags = torch.tensor([[0.5, -3.0]]), torch.zeros(1, 2), torch.tensor([[True, False]])
    assert LOSSES["squared"](outputs, numbers) == (0.25 + 9) / 2
    assert LOSSES["huber"](outputs, numbers) == 0.25 / 2 + 2.5
    present = special.expit([0.5, -3])
    expected = -(np.array([0.9, 0.1]) @ np.log(present) + np.array([0.1, 0.9]) @ np.log(1 - present))
    assert LOSSES["binary_cross_entropy"](outputs, tags, smoothing=0.2).item() == pytest.approx(expected)
