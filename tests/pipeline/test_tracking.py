import shutil

import pytest

from spotsweep.errors import SweepError
from spotsweep.evaluation.outputs import save_outputs
from spotsweep.tracking import server, tracker
from spotsweep.tracking.server import connect
from support import assert_mirrored, begin, tiny, wait_for, work


@pytest.fixture(scope="module")
def ended(tmp_path_factory):
    sweep = work(begin(tmp_path_factory.mktemp("sweep"), tiny(name="tracked")))
    return sweep, *save_outputs(sweep, None, sweep.store)


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(tracker, "SYNC_SECONDS", 0.1)


def published(sweep, result, files):
    return result.model_copy(update={"mlflow": tracker.Tracker(sweep, print).finish(result, files)}).as_dict()


def test_a_model_takes_nothing_from_the_uv_project_that_it_is_registered_in(ended, here):
    for name in ("pyproject.toml", "uv.lock"):
        (here / name).touch()
    run = published(*ended)["mlflow"]["run_id"]
    (model,) = (each.path for each in connect().list_artifacts(run) if each.path.startswith("model-"))
    names = {each.path.rpartition("/")[2] for each in connect().list_artifacts(run, model)}
    assert "requirements.txt" in names and "uv.lock" not in names
    assert sorted(file.name for file in here.iterdir()) == ["pyproject.toml", "uv.lock"]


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
