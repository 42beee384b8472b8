"""What version 0.2.0 stored still opens. Never write the archive again with later code.

It holds generated photos and two sweeps on them, each with its file. `finished` ran to its end, and
predictions.csv is what its model gave. `stopped` has a trial of each of five optimizers, all with a checkpoint in
mid-epoch, and undisturbed.json has the training losses that they reach when nothing stops them.
"""

import csv
import json
import tarfile
from pathlib import Path

import pytest

import spotsweep_flows
from spotsweep.state.sweep import Sweep
from spotsweep.store import FolderStore
from support import result_in, spotsweep


@pytest.fixture(autouse=True)
def stored(here):
    with tarfile.open(Path(__file__).with_name("format-1.tar.gz")) as archive:
        archive.extractall(here, filter="data")


def assert_predicts_as_it_did(folder):
    expected = list(csv.DictReader(Path("predictions.csv").read_text().splitlines()))
    rows = spotsweep_flows.load(folder).predict([row["path"] for row in expected])
    assert [row["label"] for row in rows] == [row["label"] for row in expected]
    assert [row["p_bee"] for row in rows] == pytest.approx([float(row["p_bee"]) for row in expected], abs=1e-4)


def test_a_finished_sweep_predicts_and_is_reported_on():
    stored = result_in("finished")
    assert_predicts_as_it_did("finished")
    assert "is finished: 2 of 2" in spotsweep("status", "finished")
    Path("finished/report.html").unlink()
    spotsweep("report", "finished")
    result = result_in("finished")
    assert (result["status"], result["trials"], result["data"]) == ("finished", stored["trials"], stored["data"])
    assert result["best"]["test"]["accuracy"] == stored["best"]["test"]["accuracy"]
    assert Path("finished/report.html").exists()
    assert_predicts_as_it_did("finished")


def test_a_finished_sweep_is_extended(prefect):
    stored, manifest = result_in("finished"), Path("finished/manifest.json").read_bytes()
    spotsweep("run", "finished.yaml", "--out", "finished", "--set", "search.trials=3")
    result = result_in("finished")
    assert (result["trials"][:2], result["data"]) == (stored["trials"], stored["data"])
    assert (result["trials"][2]["state"], Path("finished/manifest.json").read_bytes()) == ("complete", manifest)


def test_a_stopped_sweep_resumes_from_its_checkpoints(prefect):
    spotsweep("run", "stopped.yaml", "--out", "stopped")
    assert spotsweep("logs", "stopped").count("resumes at step 7") == 5
    undisturbed = json.loads(Path("undisturbed.json").read_text())
    for trial in Sweep(FolderStore("stopped")).trials().values():
        losses = [epoch.train_loss for epoch in trial.curves[0]]
        assert losses == pytest.approx(undisturbed[trial.params["optimizer.name"]]["train_loss"], rel=2e-3)
