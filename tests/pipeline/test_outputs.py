import json

import numpy as np
import pytest
from sklearn.datasets import load_digits

from spotsweep.serving.predict import load_classifier
from support import concluded, tiny, write_photos

DIGITS = load_digits()
LONGER = {"epochs": 5, "batch_size": 32}
IMAGES = np.rint(DIGITS.images * 255 / 16).astype(np.uint8)


def eights(path, test_labels=lambda labels: labels):
    """Eights against the other digits, about 1 to 9."""
    labels, splits = np.where(DIGITS.target == 8, "eight", "other"), {}
    for name, rows in (("train", slice(800)), ("val", slice(800, 1300)), ("test", slice(1300, None))):
        splits |= {
            f"x_{name}": IMAGES[rows],
            f"y_{name}": test_labels(labels[rows]) if name == "test" else labels[rows],
        }
    np.savez(path, **splits)
    return {"source": str(path)}, IMAGES[1300:], labels[1300:]


def test_shuffling_the_test_labels_changes_no_choice(tmp_path):
    results = []
    for name, change in (("a", lambda labels: labels), ("b", np.random.default_rng(0).permutation)):
        tree = tiny(
            train=LONGER, data=eights(tmp_path / f"{name}.npz", change)[0], evaluate={"min_recall": 0.9, "bagging": 2}
        )
        results.append(concluded(tmp_path / name, tree))
    assert results[0]["trials"] == results[1]["trials"]
    assert results[0]["best"]["test"]["auc"] > results[1]["best"]["test"]["auc"] + 0.1
    for file in (tmp_path / "a" / "model").iterdir():
        assert file.read_bytes() == (tmp_path / "b" / "model" / file.name).read_bytes()


@pytest.mark.parametrize(
    ("sections", "metric"),
    [
        ({}, "macro_f1"),
        ({"search": {"metric": "balanced_accuracy"}}, "balanced_accuracy"),
        ({"evaluate": {"max_fpr": 0.1, "bagging": 2}}, "recall"),
        ({"search": {"metric": "auc"}}, "auc"),
    ],
)
def test_the_served_model_decides_as_the_report_says(tmp_path, sections, metric):
    data, images, labels = eights(tmp_path / "a.npz")
    result = concluded(tmp_path / "out", tiny(data=data, train=LONGER, **sections))
    rows, best = load_classifier(tmp_path / "out" / "model").predict(list(images)), result["best"]
    answers, positive = np.array([row[0] for row in rows]), np.array([row[2] for row in rows])
    assert (result["metric"], np.mean(answers == labels)) == (metric, best["test"]["accuracy"])
    assert ((positive > best["threshold"]) == (answers == "eight")).all()
    assert 2 * np.mean((positive - (labels == "eight")) ** 2) == pytest.approx(best["test"]["brier"], abs=1e-5)
    assert best["intervals"][metric][0] < best["test"][metric] <= best["intervals"][metric][1]


def test_correcting_for_oversampling_lowers_the_calibration_error(tmp_path):
    result = concluded(tmp_path / "out", tiny(data=eights(tmp_path / "a.npz")[0] | {"balance": "oversample"}))
    assert result["best"]["test"]["ece"] < result["best"]["test"]["ece_uncalibrated"] / 2


def test_a_target_that_cannot_be_shown_is_said_to_be(tmp_path):
    concluded(tmp_path / "out", tiny(data=eights(tmp_path / "a.npz")[0], evaluate={"min_recall": 0.98}))
    assert "that takes 149 validation images of eight" in (tmp_path / "out" / "report.html").read_text()


def test_groups_an_absent_class_and_a_single_trial_are_reported(tmp_path):
    write_photos(write_photos(tmp_path / "photos", "abc", count=1), "ab", count=40)
    tree = tiny(data={"source": str(tmp_path / "photos"), "group_by": r"\d-\d"}, optimizer={})
    result = concluded(tmp_path / "out", tree)
    assert json.loads(json.dumps(result), parse_constant=pytest.fail)["best"]["intervals"]["accuracy"]
    assert "undefined for a class that has no test image" in (tmp_path / "out" / "report.html").read_text()
