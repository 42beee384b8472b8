import json
import math
import shutil
import socket
import sqlite3
import subprocess
import textwrap
from contextlib import closing
from pathlib import Path
from urllib.parse import parse_qsl

import pytest

from spotsweep.errors import SweepError
from spotsweep.evaluation.outputs import save_outputs
from spotsweep.git import git_state
from spotsweep.spec.spec import Spec
from spotsweep.state.sweep import Sweep
from spotsweep.tracking import server, tracker
from spotsweep.tracking.server import connect
from spotsweep_flows.commands import ui
from support import assert_mirrored, begin, picture, tiny, wait_for, work


@pytest.fixture(scope="module")
def ended(tmp_path_factory):
    sweep = work(begin(tmp_path_factory.mktemp("sweep"), tiny(name="tracked")))
    return sweep, *save_outputs(sweep, None, sweep.store)


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(tracker, "SYNC_SECONDS", 0.1)


def published(sweep, result, files):
    return result.model_copy(update={"mlflow": tracker.Tracker(sweep, print).finish(result, files)}).as_dict()


def version_of(result):
    return connect().get_model_version(*result["mlflow"]["model_uri"].split("/")[1:])


def model_folder(result):
    return Path(version_of(result).source.removeprefix("file://"))


def linked_runs(url):
    """The runs that the UI lists at this address, in its order."""
    page, _, query = url.partition("#/")[2].partition("?")
    _, experiment, tab = page.split("/")
    query = dict(parse_qsl(query))
    assert (tab, query["workflowType"]) == ("runs", "machine_learning")
    saved = connect().get_experiment(experiment).tags[f"mlflow.sharedViewState.{query['viewStateShareKey']}"]
    view = json.loads(json.loads(saved)["state"])
    assert {"metrics.`score`", "params.`optimizer.lr`"} <= set(view["selectedColumns"])
    order = f"{view['orderByKey']} {'ASC' if view['orderByAsc'] else 'DESC'}"
    return connect().search_runs([experiment], view["searchFilter"], order_by=[order])


def as_another(ended, name, **metadata):
    """The same trials, as a sweep that MLflow has not seen."""
    sweep = Sweep(ended[0].store)
    sweep.metadata = sweep.metadata.model_copy(update={"id": name, **metadata})
    sweep.spec = Spec(sweep.spec.tree | {"name": name})
    return sweep, *ended[1:]


def row_counts(home):
    with closing(sqlite3.connect(home / "mlflow" / "mlflow.db")) as database:
        tables = [name for (name,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")]
        return {name: database.execute(f"SELECT count(*) FROM {name}").fetchone() for name in tables}


def test_a_model_takes_nothing_from_the_uv_project_that_it_is_registered_in(ended, here):
    for name in ("pyproject.toml", "uv.lock"):
        (here / name).touch()
    names = {file.name for file in model_folder(published(*ended)).iterdir()}
    assert "requirements.txt" in names and "uv.lock" not in names
    assert sorted(file.name for file in here.iterdir()) == ["pyproject.toml", "uv.lock"]


def test_the_link_lists_the_marked_winner_first_and_the_parent_last(ended):
    result = published(*ended)
    winner, other, parent = linked_runs(result["mlflow"]["url"])
    assert winner.info.run_name.startswith(f"★ winner: {result['best']['number']} ")
    assert winner.data.metrics["test_accuracy"] == result["best"]["test"]["accuracy"]
    assert "test_accuracy" not in other.data.metrics and "spotsweep.is_winner" not in other.data.tags
    assert "score" not in parent.data.metrics and parent.data.metrics["best_score"] == winner.data.metrics["score"]


def test_a_new_winner_takes_the_marks_from_the_old_one(ended):
    sweep, result, files = as_another(ended, "overtaken")
    loser = 1 - result.best.number
    published(sweep, result.model_copy(update={"best": result.best.model_copy(update={"number": loser})}), files)
    runs = linked_runs(published(sweep, result, files)["mlflow"]["url"])
    marks = [("★" in run.info.run_name, "spotsweep.is_winner" in run.data.tags) for run in runs]
    assert marks == [(True, True), (False, False), (False, False)]


def test_the_model_is_in_the_models_tab_and_loads_as_its_description_says(ended, here, capsys, monkeypatch):
    result = published(*ended)
    import mlflow

    monkeypatch.setattr(mlflow, "set_tracking_uri", lambda uri: monkeypatch.setenv("MLFLOW_TRACKING_URI", uri))
    version = version_of(result)
    (output,) = connect().get_run(version.run_id).outputs.model_outputs
    logged = connect().get_logged_model(output.model_id)
    assert (logged.status, logged.artifact_location) == ("READY", version.source)
    assert {metric.key: metric.value for metric in logged.metrics}["test_accuracy"] == result["best"]["test"][
        "accuracy"
    ]
    assert len(connect().get_metric_history(version.run_id, "test_accuracy")) == 1
    assert connect().get_registered_model("tracked").description

    picture(0, 0).save("image.jpg")
    variables = {}
    exec(textwrap.dedent(version.description[version.description.index("    import base64") :]), variables)
    assert "confidence" in capsys.readouterr().out
    assert len(variables["model"].predict(variables["model"].input_example)) == 1


def test_defaults_and_the_commit_are_logged(ended, here):
    def git(*arguments):
        return subprocess.check_output(["git", "-c", "user.name=a", "-c", "user.email=a@b", *arguments], text=True)

    git("init", "-q")
    assert git_state(here) is None
    (here / "sweep.yaml").write_text("one")
    git("add", ".")
    git("commit", "-qm", "one")
    assert not git_state(here).dirty
    (here / "sweep.yaml").write_text("two")
    *trials, parent = linked_runs(published(*as_another(ended, "a.b", git=git_state(here)))["mlflow"]["url"])
    for run in (*trials, parent):
        assert run.data.tags["mlflow.source.git.commit"] == git("rev-parse", "HEAD").strip()
        assert run.data.tags["mlflow.source.git.dirty"] == "true"
        defaults = {"optimizer.momentum": "0.9", "optimizer.weight_decay": "0.01", "model.depth": "2"}
        assert defaults.items() <= run.data.params.items()
    settings = {"evaluate.min_recall": "null", "evaluate.refit": "False", "search.metric": "accuracy"}
    assert settings.items() <= parent.data.params.items() and "optimizer.lr" not in parent.data.params


def test_what_an_earlier_version_mirrored_is_brought_up_to_date_once(ended, home, monkeypatch):
    def no_models_tab(*_):
        raise MlflowException("no such endpoint", ENDPOINT_NOT_FOUND)

    connect()
    from mlflow.exceptions import MlflowException
    from mlflow.protos.databricks_pb2 import ENDPOINT_NOT_FOUND

    sweep = as_another(ended, "earlier")
    with monkeypatch.context() as earlier:
        earlier.setattr("mlflow.MlflowClient.search_logged_models", no_models_tab)
        earlier.setattr("spotsweep.tracking.mirror.as_params", lambda *_: [])
        earlier.setattr("spotsweep.tracking.outcome._log_to_trials", lambda *_: None)
        earlier.setattr("spotsweep.tracking.outcome.describe_model", lambda *_: "")
        before = published(*sweep)
    connect().log_metric(before["mlflow"]["run_id"], "score", 1.0)
    assert (model_folder(before) / "MLmodel").exists()

    after = published(*sweep)
    winner, _, parent = linked_runs(after["mlflow"]["url"])
    assert after == before and "load_model" in version_of(after).description
    assert "★" in winner.info.run_name and winner.data.params["optimizer.momentum"] == "0.9"
    assert math.isnan(parent.data.metrics["score"]) and connect().get_run(parent.info.run_id).outputs.model_outputs
    counts = row_counts(home)
    assert published(*sweep) == after and row_counts(home) == counts


def test_ui_links_to_the_latest_sweep_and_later_links_have_its_port(ended, home, capsys, monkeypatch):
    monkeypatch.setattr(ui, "_serve", lambda port: print(f"serving on {port}"))
    sweep = as_another(ended, "latest", created=4e9)
    published(*sweep)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(SweepError, match="another --port"):
            ui.ui(port=port)
    ui.ui(port=port)
    ui.ui()
    url = published(*sweep)["mlflow"]["url"]
    (home / "mlflow" / "ui-port").unlink()
    assert url.startswith(f"http://127.0.0.1:{port}/")
    said = capsys.readouterr().out
    assert said.startswith(f"The runs of latest: {url}\n") and said.count(f"serving on {port}") == 2


def test_a_deleted_parent_run_is_made_again_and_adopts_its_children(ended):
    sweep, result, files = ended
    first, tracking = published(*ended)["mlflow"]["run_id"], tracker.Tracker(sweep, print)
    wait_for(lambda: connect().get_run(first).info.status == "RUNNING")
    connect().delete_run(first)
    links = tracking.finish(result.model_copy(update={"status": "budget"}), files)
    assert assert_mirrored(result.model_copy(update={"mlflow": links}).as_dict()).info.run_id != first


def test_a_refusal_is_not_waited_out_and_leaves_no_run_running(ended, monkeypatch):
    def refused(mirror, *_):
        tries.append(mirror.run_id)
        mirror.client.create_registered_model("a/b")

    connect()
    monkeypatch.setattr("spotsweep.tracking.outcome.publish", refused)
    tracking, tries = tracker.Tracker(ended[0], print), []
    with pytest.raises(SweepError, match="Invalid model name"):
        tracking.finish(*ended[1:])
    tracking.abandon("failed")
    assert (len(tries), connect().get_run(tries[0]).info.status) == (2, "FAILED")


def test_a_database_that_is_up_to_date_is_not_written_over(home):
    connect()
    before = (home / "mlflow" / "mlflow.db").stat().st_mtime_ns
    next((home / "mlflow").glob("migrated-*")).unlink()
    connect()
    assert (home / "mlflow" / "mlflow.db").stat().st_mtime_ns == before


def test_a_later_mlflow_opens_the_database_with_all_that_it_holds(home, tmp_path, monkeypatch):
    connect().create_experiment("from before")
    from mlflow.store.db import utils

    shutil.copytree(home / "mlflow", tmp_path / "mlflow", ignore=shutil.ignore_patterns("artifacts"))
    migrations = shutil.copytree(f"{utils._get_package_dir()}/store/db_migrations", tmp_path / "store/db_migrations")
    later = f"revision, down_revision = 'later', {utils._get_latest_schema_revision()!r}\ndef upgrade(): pass"
    (migrations / "versions" / "later.py").write_text(later)
    monkeypatch.setattr(utils, "_get_package_dir", lambda: str(tmp_path))
    monkeypatch.setattr(server, "version", lambda _: "later", raising=False)
    monkeypatch.setenv("SPOTSWEEP_HOME", str(tmp_path))
    assert connect().get_experiment_by_name("from before")
