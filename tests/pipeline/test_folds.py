"""Cross-validation, refitting, and the defaults for uneven classes."""

from collections import Counter

import numpy as np
import pytest
from safetensors.numpy import load_file
from sklearn import metrics as reference
from sklearn.datasets import load_digits

from spotsweep.data.dataset import Manifest
from spotsweep.data.folds import assign_folds, check_folds
from spotsweep.errors import BadInput
from spotsweep.evaluation.outputs import save_outputs
from spotsweep.state.claims import Claims
from spotsweep.tasks.classification.calibration import fit_calibration
from spotsweep.worker.runner import TrialRunner
from support import begin, concluded, tiny, work

DIGITS = load_digits()


def manifest_of(labels, groups):
    names = [str(row) for row in range(len(labels))]
    return Manifest(identities=names, names=names, labels=labels, splits=["train"] * len(labels), groups=groups)


def digits(folder, labels, rows=slice(300)):
    np.savez(folder / "a.npz", x=DIGITS.images[rows] / 16, y=labels)
    return {"source": str(folder / "a.npz")}


def test_folds_are_stratified_and_keep_groups_whole():
    labels = ["common"] * 90 + ["rare"] * 10
    folds = assign_folds(manifest_of(labels, [f"g{row // 3}" if row < 60 else None for row in range(100)]), 5)
    assert all(len(set(folds[row : row + 3])) == 1 for row in range(0, 60, 3))
    assert Counter(zip(labels, folds, strict=True)) == {
        (n, f): 18 if n == "common" else 2 for n in labels for f in range(5)
    }
    with pytest.raises(BadInput, match=r"search\.folds: .* only 2 images or groups"):
        check_folds(manifest_of(labels, ["a", "b"] * 50), 3)


def test_a_trial_is_scored_and_calibrated_on_predictions_for_images_that_it_did_not_train_on(tmp_path):
    data = digits(tmp_path, np.random.default_rng(0).integers(2, size=300))
    train = {"epochs": 25, "batch_size": 32, "patience": None}
    tree = tiny(data=data, model={"name": "mlp"}, optimizer={}, train=train, search={"folds": 3})
    sweep = work(begin(tmp_path / "out", tree))
    best = save_outputs(sweep, None, sweep.store)[0].best
    logits = load_file(tmp_path / "out" / "logits" / "00000.safetensors")["val"]
    labels = np.array(sweep.manifest.labels[: len(logits)], int)
    assert len(logits) == 300 - sweep.manifest.splits.count("test") and logits.any(1).all()
    assert best.score == np.mean(logits.argmax(1) == labels) < 0.62
    assert best.temperature == pytest.approx(fit_calibration(logits, labels)[0])


def test_folds_resume_exactly_and_repeat(tmp_path):
    tree = tiny(data=digits(tmp_path, DIGITS.target[:300]), optimizer={}, search={"folds": 2, "repeats": 2})
    calm = work(begin(tmp_path / "calm", tree)).trials()[0]
    sweep = begin(tmp_path / "out", tree)
    for attempt in range(50):
        asked = iter(range(99))
        work(sweep, f"m{attempt}", lambda asked=asked: next(asked) > 3)
        Claims(sweep.store).declare_machine_ended(f"m{attempt}")
        if not sweep.pending():
            break
    assert attempt > 1 and (len(calm.curves), calm.score) == (4, sweep.trials()[0].score)


@pytest.mark.parametrize("folds", [None, 2])
def test_a_refit_trains_on_validation_too_for_the_best_number_of_epochs(tmp_path, monkeypatch, folds):
    trained, fit = [], TrialRunner.fit

    def noting(runner, name, recipe, split, *arguments, **options):
        trainer = fit(runner, name, recipe, split, *arguments, **options)
        trained.append((len(split.train), len(trainer.progress.curve), trainer.best_epoch))
        return trainer

    monkeypatch.setattr(TrialRunner, "fit", noting)
    train = {"epochs": 30, "patience": 0}
    tree = tiny(optimizer={"lr": 0.3}, train=train, search={"folds": folds}, evaluate={"refit": True, "bagging": 2})
    result = concluded(tmp_path, tree)
    best_epoch = max(epoch for _, _, epoch in trained[:-3])
    assert trained[-3:] == [(result["data"]["train"] + result["data"]["val"], best_epoch + 1, best_epoch)] * 3
    assert best_epoch < 29 and result["best"]["members"] == 2


def test_compared_values_are_retrained_with_folds(tmp_path):
    search = {"folds": 2, "compare": "optimizer.name"}
    data = digits(tmp_path, DIGITS.target[:300])
    concluded(tmp_path / "out", tiny(data=data, optimizer={"name": {"choice": ["sgd", "adam"]}}, search=search))
    assert len((tmp_path / "out" / "table.csv").read_text().splitlines()) == 3


def test_uneven_classes_get_the_likeliest_class_and_are_ranked_by_macro_f1(tmp_path):
    tree = tiny(data=digits(tmp_path, DIGITS.target == 8, slice(None)), optimizer={}, train={"epochs": 12})
    sweep = work(begin(tmp_path / "out", tree))
    result, files = save_outputs(sweep, None, sweep.store)
    logits = load_file(tmp_path / "out" / "logits" / "00000.safetensors")["val"]
    labels = np.array(sweep.manifest.labels[sweep.metadata.data.rows("val")], int)
    assert (result.metric, result.best.threshold) == ("macro_f1", 0.5)
    assert result.best.score == pytest.approx(reference.f1_score(labels, logits.argmax(1), average="macro"))
    assert b"As if the classes were equally common" in files["report.html"]
    assert sweep.task.objective(sweep.spec, defaults=1).metric == "balanced_accuracy"
