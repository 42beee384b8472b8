"""What is published describes one model, whatever becomes of a sweep that is run again."""

import json
import shutil
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

import numpy as np
import pytest
from sklearn import metrics as reference
from sklearn.datasets import load_digits

import spotsweep_flows
from spotsweep.errors import BadInput
from spotsweep.evaluation.outputs import retry_failed_test, save_outputs, save_result
from spotsweep.filesystem import holding
from spotsweep.state.published import read_model, replace_outputs, stored_files
from spotsweep.state.records import FinalOutcome
from spotsweep.store import FolderStore
from spotsweep.tracking.server import connect
from spotsweep.tracking.tracker import Tracker
from spotsweep_flows.commands.report import report
from support import assert_mirrored, begin, concluded, result_in, tiny, work

DIGITS = load_digits()
IMAGES = np.rint(DIGITS.images * 255 / 16).astype(np.uint8)


def tree(trials, bagging):
    """Of the three trials, the last is the best and the second the worst."""
    search = {"strategy": "grid", "trials": trials}
    optimizer = {"lr": {"choice": [1e-4, 1e-3, 1e-2]}}
    return tiny(name="extended", optimizer=optimizer, search=search, evaluate={"bagging": bagging})


def saved(sweep, stopped="budget"):
    return save_outputs(sweep, None, sweep.store, stopped)


def model_in(files):
    return {key: data for key, data in files.items() if key.startswith("model/") and key.endswith((".json", ".onnx"))}


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    """A sweep that has published a bag of trial 0, and has since been extended and trained but not published."""
    folder = tmp_path_factory.mktemp("history")
    first = saved(work(begin(folder, tree(1, 3))))
    work(begin(folder, tree(3, 3)))
    return folder, first


@pytest.fixture
def first(history):
    return history[1]


@pytest.fixture
def sweep(history, tmp_path):
    return begin(shutil.copytree(history[0], tmp_path / "out"), tree(3, 3))


def forget(sweep, *names):
    for name in names:
        (folder,) = sweep.store.root.glob(f"finals/{name}-*")
        shutil.rmtree(folder)


@pytest.mark.parametrize("untrained", [["winner-0-2", "member-0-2", "member-1-2", "member-2-2"], ["member-2-2"]])
def test_a_finished_model_outlasts_an_extension_that_is_cancelled(sweep, first, untrained):
    forget(sweep, *untrained)
    shutil.rmtree(sweep.store.root / "logits")
    sweep.cancel()
    result, files = saved(sweep)
    assert (result.status, len(result.trials)) == ("cancelled", 3)
    assert result.best == first[0].best.model_copy(update={"overtaken_by": 2})
    of_the_search = {"report.html": b"", "next.yaml": b""}
    assert files | of_the_search == first[1] | of_the_search
    assert b"Winner: trial 0" in files["report.html"] and b"<b>Trial 2</b> has since" in files["report.html"]
    assert spotsweep_flows.load(sweep.store.root).classifier.settings == first[0].model.settings


class Killed(BaseException):
    pass


class Bucket:
    """A store that cannot rename."""

    def __init__(self, folder):
        self.url, self.get, self.list, self.put, self.delete = (
            getattr(folder, name) for name in ("url", "get", "list", "put", "delete")
        )


@contextmanager
def killed_after(changes):
    """Every write to a folder ends in a rename or an unlink."""
    left = count(changes, -1)

    def mortal(change):
        def wrapper(path, *arguments, **options):
            if FolderStore.STAGING not in str((path, *arguments)[-1]) and next(left) <= 0:
                raise Killed
            return change(path, *arguments, **options)

        return wrapper

    with pytest.MonkeyPatch.context() as patch, suppress(Killed):
        for name in ("replace", "unlink"):
            patch.setattr(Path, name, mortal(getattr(Path, name)))
        yield


@pytest.mark.parametrize("kind", [lambda folder: folder, Bucket], ids=["disk", "bucket"])
def test_a_kill_between_any_two_writes_leaves_one_model_that_loads(sweep, first, kind):
    second, folder = saved(begin(sweep.store.root, tree(3, 2))), sweep.store
    for changes in count():
        replace_outputs(folder, *first)
        with killed_after(changes):
            replace_outputs(kind(folder), *second)
        result, files = first if sweep.result() == first[0] else second
        assert sweep.result() == result and stored_files(folder).items() <= files.items()
        assert model_in(read_model(folder, result)) == model_in(files)
        if stored_files(folder) == second[1]:
            break
    assert changes > 10


def test_a_copy_loses_the_members_that_a_bag_has_lost_and_keeps_the_users_files(sweep, first, tmp_path):
    replace_outputs(copy := FolderStore(tmp_path / "copy"), *first)
    for name in ("model/notes.txt", "table.csv"):
        copy.put(name, b"mine")
    _, files = save_outputs(begin(sweep.store.root, tree(3, None)), None, copy)
    assert set(copy.list("model")) == {
        f"model/{name}" for name in ("0.onnx", "0.safetensors", "model.json", "README.md", "notes.txt")
    }
    assert stored_files(copy) == stored_files(sweep.store) | {"table.csv": b"mine"} == files | {"table.csv": b"mine"}


def test_a_loaded_result_keeps_its_model_when_another_is_published(sweep, first):
    loaded = spotsweep_flows.load(sweep.store.root)
    assert saved(sweep)[0].best.number == 2
    assert loaded.classifier.settings == first[0].model.settings


def test_a_model_is_kept_when_its_finals_were_deleted(sweep, first):
    shutil.rmtree(sweep.store.root / "finals")
    assert saved(sweep)[0].best == first[0].best and stored_files(sweep.store) == first[1]


@pytest.mark.parametrize(
    ("outcome", "cause"),
    [
        (FinalOutcome(state="failed", error="no memory"), "could not be tested: no memory"),
        (FinalOutcome(state="complete", export_error="no such operator"), "export to ONNX failed: no such operator"),
    ],
)
def test_a_winner_that_gives_no_model_fails_the_sweep_and_leaves_the_earlier_model(sweep, first, outcome, cause):
    name = sweep.finals(sweep.trials())[0].name
    sweep.store.put(f"finals/{name}/outcome.json", outcome.model_dump_json().encode())
    result, files = saved(sweep)
    assert result.status == "failed" and cause in result.error and model_in(files) == model_in(first[1])
    retry_failed_test(sweep)
    assert list(sweep.pending()) == [name] * bool(outcome.error)


@pytest.mark.parametrize("status", ["budget", "cancelled"])
def test_report_keeps_the_status(sweep, status):
    stored = saved(begin(sweep.store.root, tree(3, 4)), status)[0]
    report(sweep.store.url)
    assert result_in(sweep.store.root) == stored.as_dict() and stored.status == status


def test_report_writes_nothing_while_a_run_has_the_folder(sweep, first, capsys):
    with holding(sweep.store.root / ".lock"):
        report(sweep.store.url)
        assert "left as it is" in capsys.readouterr().out and sweep.result() == first[0]
        sweep.store.delete("report.html")
        with pytest.raises(BadInput, match="Another run is using"):
            report(sweep.store.url)


def test_each_version_in_mlflow_keeps_its_own_scores_and_files(sweep, first):
    def published(sweep):
        result, files = saved(sweep)
        result.mlflow = Tracker(sweep, print).finish(result, files)
        save_result(sweep, sweep.store, result)
        assert_mirrored(result.as_dict())
        return result, files

    kept = shutil.move(next(sweep.store.root.glob("finals/winner-0-2-*")), sweep.store.root)
    outcomes = [published(sweep)]
    sweep.cancel()
    assert published(sweep)[0].mlflow == outcomes[0][0].mlflow
    shutil.move(kept, sweep.store.root / "finals")
    assert saved(sweep)[0].mlflow is None, "the links to another model must go at once"
    outcomes += [published(sweep), published(begin(sweep.store.root, tree(3, None)))]

    for number, (result, files) in enumerate(outcomes, 1):
        run = connect().get_run(connect().get_model_version("extended", str(number)).run_id)
        artifacts = Path(run.info.artifact_uri.removeprefix("file://"))
        assert (run.info.status, run.data.metrics["test_loss"]) == ("FINISHED", result.best.test["loss"])
        assert (artifacts / "report.html").read_bytes() == files["report.html"]
        assert json.loads((artifacts / "result.json").read_bytes()) == result.as_dict()


def test_the_test_loss_and_auc_are_those_of_the_served_probabilities(tmp_path):
    labels = DIGITS.target
    splits = {"train": slice(800), "val": slice(800, 1300), "test": slice(1300, None)}
    arrays = {
        f"{kind}_{name}": each[rows] for name, rows in splits.items() for kind, each in (("x", IMAGES), ("y", labels))
    }
    np.savez(tmp_path / "a.npz", **arrays)
    settings = tiny(data={"source": str(tmp_path / "a.npz")}, optimizer={"lr": 0.01}, search={"metric": "loss"})
    best = concluded(tmp_path / "out", settings)["best"]
    served = [row[2:] for row in spotsweep_flows.load(tmp_path / "out").classifier.predict(list(IMAGES[1300:]))]
    loss, auc = (
        reference.log_loss(labels[1300:], served),
        reference.roc_auc_score(labels[1300:], served, multi_class="ovr"),
    )
    assert (best["test"]["loss"], best["test"]["auc"]) == pytest.approx((loss, auc), abs=1e-4)
    assert best["intervals"]["loss"][0] < loss < best["intervals"]["loss"][1] and best["temperature"] < 0.8
