"""The command, on this computer, with real Prefect and MLflow."""

import csv
import http.server
import json
import os
import random
import signal
import subprocess
import sys
import threading
from contextlib import ExitStack, suppress
from functools import partial

import pytest

from spotsweep_flows.servers.shared import service
from support import (
    SPOTSWEEP,
    answers,
    ask_prefect,
    assert_mirrored,
    free_port,
    group_members,
    result_in,
    slow_spec,
    spotsweep,
    started,
    undisturbed,
    wait_for,
    weights_in,
    write_photos,
    write_spec,
)

pytestmark = pytest.mark.usefixtures("prefect", "here")
KILLS = int(os.environ.get("KILLS", 3))


def run(spec, *options):
    return started(*SPOTSWEEP, "run", spec, "--out", "out", *options)


def checkpoints(here):
    return set((here / "out").glob("checkpoints/*/*"))


@pytest.fixture
def webhook(monkeypatch):
    posts = []

    class Hook(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            posts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(500)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Hook) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("HOOK", f"http://127.0.0.1:{server.server_port}/secret-token")
        yield posts
        server.shutdown()


def test_from_photos_to_predictions_with_no_editing(here):
    write_photos(here / "photos", ["=1+1", "bee"], count=20)
    (here / "pipeline.py").write_text("raise SystemExit('the user has a file of this name')")
    assert "Next: spotsweep run sweep.yaml" in spotsweep("init", "photos")
    checked = json.loads(spotsweep("check", "sweep.yaml", "--json"))
    output = spotsweep("run", "sweep.yaml", "--set", "search.trials=2")
    result = result_in("runs/photos")
    assert "Test accuracy 1.0000" in output and "spotsweep ui" in output and "\x1b" not in output
    assert (result["classes"], result["data"]) == (checked["classes"], checked["data"])
    assert assert_mirrored(result).data.metrics["test_accuracy"] == 1

    records = {file: file.stat().st_mtime_ns for file in here.glob("runs/photos/trials/*")}
    spotsweep("run", "sweep.yaml", "--set", "search.trials=2")
    assert (result_in("runs/photos"), {file: file.stat().st_mtime_ns for file in records}) == (result, records)

    (here / "photos" / "bee" / "empty.png").touch()
    assert "empty file" in spotsweep("predict", "runs/photos", "photos", "-o", "out.csv")
    rows = list(csv.DictReader((here / "out.csv").read_text().splitlines()))
    assert list(rows[0]) == ["path", "label", "confidence", "p_=1+1", "p_bee"]
    assert [row["label"] for row in rows] == ["'=1+1"] * 20 + ["bee"] * 20
    assert "is finished: 2 of 2" in spotsweep("status", "runs/photos")
    assert "runs/photos" in spotsweep("list") and "trial 1 complete" in spotsweep("logs", "runs/photos")
    (here / "runs/photos/report.html").unlink()
    assert "report.html" in spotsweep("report", "runs/photos") and result_in("runs/photos") == result


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--set", "train.epoch=1"], "sweep.yaml: train.epoch: unknown key. Did you mean epochs?"),
        (["--set", "data.source=nowhere"], "sweep.yaml: data.source:"),
        (["--set", "model={name: 'gone.py:build'}"], "gone.py does not exist"),
        (["--set", "search.storage=postgresql://me:${UNSET}@127.0.0.1/a"], "the environment variable UNSET is not set"),
        (["--set", "mlflow.model_name=..x"], "mlflow.model_name: use up to"),
        (["--out", "."], "holds other files"),
        (["--on", "mars"], "mars"),
    ],
)
def test_bad_input_exits_2_and_leaves_nothing(here, arguments, message):
    assert message in spotsweep("run", write_spec(here), *arguments, expect=2)
    assert [file.name for file in here.iterdir()] == ["sweep.yaml"]


def test_kills_at_random_moments_and_renaming_the_folder_change_nothing(here):
    spec, luck = slow_spec(here, seconds=0.03, trials=2 + KILLS // 2), random.Random(0)
    with started(*SPOTSWEEP, "run", spec, "--out", "old") as process:
        wait_for(lambda: list(here.glob("old/trials/*")))
        (here / "old").rename("out")
        output = process.communicate(timeout=60)[0]
    assert (process.returncode, "old was moved or deleted" in output, "Traceback" in output) == (1, True, False), output
    assert not (here / "old").exists()
    for kill in range(KILLS):
        before = checkpoints(here)
        with run(spec) as process, suppress(subprocess.TimeoutExpired):
            if kill % 3:  # Otherwise most kills would fall among the imports.
                wait_for(lambda: checkpoints(here) - before or process.poll() is not None)  # noqa: B023
            process.wait(luck.uniform(0, 1.5 if kill % 3 else 9))
    spotsweep("run", spec, "--out", "out")
    assert weights_in("out") == undisturbed(spec, here / "calm")
    assert_mirrored(result_in("out"))


def test_ctrl_c_and_cancel_stop_it_and_a_second_run_is_refused(here, webhook):
    spec = slow_spec(here, seconds=0.5, notify={"webhook_env": "HOOK"})
    with run(spec) as process:
        wait_for(lambda: checkpoints(here))
        assert "Another run is using out" in spotsweep("run", spec, "--out", "out", expect=2)
        assert "is running" in spotsweep("status", "out")
        os.killpg(process.pid, signal.SIGINT)
        output = process.communicate(timeout=30)[0]
        assert output.endswith("Run the same command again to resume.\n") and "Traceback" not in output
        assert group_members(process.pid) == []
    with run(spec) as process:
        wait_for(lambda: "resumes at step" in spotsweep("logs", "out"))
        spotsweep("cancel", "out")
        assert process.wait(60) == 1
    assert result_in("out")["status"] == "cancelled"
    assert [post["status"] for post in webhook] == ["cancelled", "cancelled"]
    assert_mirrored(result_in("out"))


def test_prefect_shows_the_log_and_can_cancel_a_run_whatever_the_proxy(here, prefect):
    spec = slow_spec(here, seconds=0.01, trials=50, name="watched")
    api = partial(ask_prefect, prefect)
    with started(*SPOTSWEEP, "run", spec, env={"http_proxy": "http://127.0.0.1:9", "no_proxy": ""}) as process:
        name = wait_for(lambda: api("/flow_runs/filter", {"flow_runs": {"name": {"any_": ["watched"]}}}))[0]["id"]
        wait_for(lambda: " complete: " in str(api("/logs/filter", {"logs": {"flow_run_id": {"any_": [name]}}})))
        api(f"/flow_runs/{name}/set_state", {"state": {"type": "CANCELLING"}})
        output = process.communicate(timeout=60)[0]
    assert (process.returncode, result_in("runs/watched")["status"]) == (1, "cancelled"), output
    assert api(f"/flow_runs/{name}")["state_type"] == "CANCELLED"


def test_a_sweep_ends_well_when_the_users_prefect_goes_away(here):
    with ExitStack() as server:
        variables = {"PREFECT_API_URL": f"{server.enter_context(service('prefect', here / 'prefect'))}/api"}
        variables |= {"PREFECT_HOME": str(here / "client"), "PREFECT_CLIENT_MAX_RETRIES": "0"}
        with started(
            *SPOTSWEEP, "run", slow_spec(here, seconds=0.05, trials=2), "--out", "out", env=variables
        ) as process:
            wait_for(lambda: ask_prefect(variables["PREFECT_API_URL"], "/flow_runs/count", {}))
            server.close()
            output = process.communicate(timeout=200)[0]
    assert (process.returncode, "Prefect does not answer" in output, "Traceback" in output) == (0, True, False), output
    assert_mirrored(result_in("out"))
    assert "Start it, or unset the variable" in spotsweep("run", "sweep.yaml", "--out", "out", env=variables, expect=1)


@pytest.mark.skipif(sys.platform != "linux" or os.geteuid() != 0, reason="mounting a small disk takes root on Linux")
def test_a_full_disk_is_a_clear_error_and_the_sweep_resumes(here):
    spec = slow_spec(here, trials=2)
    (here / "out").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", "out"], check=True)
    try:
        with run(spec) as process:
            wait_for(lambda: list(here.glob("out/trials/*")))
            subprocess.run(["dd", "if=/dev/zero", "of=out/ballast"], capture_output=True)
            output = process.communicate(timeout=100)[0]
        assert (process.returncode, "The disk is full" in output, "Traceback" in output) == (1, True, False), output
        (here / "out" / "ballast").unlink()
        spotsweep("run", spec, "--out", "out")
        assert weights_in("out") == undisturbed(spec, here / "calm")
    finally:
        subprocess.run(["umount", "--lazy", "out"], check=True)


def test_when_every_trial_fails_it_exits_1_with_the_cause(here, webhook):
    spec = write_spec(here, optimizer={"name": "sgd", "lr": 1e12}, notify={"webhook_env": "HOOK"})
    output = spotsweep("run", spec, "--out", "out", expect=1)
    assert "the loss is not finite" in output and "secret-token" not in output
    assert [post["status"] for post in webhook] == [result_in("out")["status"]] == ["failed"]
    assert assert_mirrored(result_in("out")).info.status == "FAILED"


def test_a_time_budget_exits_3_and_resumes(here, webhook, home):
    spec = slow_spec(here, trials=2, notify={"webhook_env": "HOOK"})
    spotsweep("run", spec, "--out", "out", "--set", "search.max_minutes=0.01", expect=3)
    spotsweep("run", spec, "--out", "out")
    assert [post["status"] for post in webhook] == ["budget", "finished"]
    assert subprocess.run(["grep", "-r", "secret-token", "out", home]).returncode == 1


def test_training_goes_on_while_mlflow_is_down_and_it_ends_complete(here, monkeypatch):
    from spotsweep.tracking.server import connect

    port, database = free_port(), connect().tracking_uri
    monkeypatch.setenv("MLFLOW_TRACKING_URI", url := f"http://127.0.0.1:{port}")
    server = [sys.executable, "-m", "mlflow", "server", "--port", port, "--workers", 1, "--backend-store-uri", database]
    settings = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    spec = slow_spec(here, seconds=0.03, trials=6, mlflow={"experiment": "outage"})

    def children():
        experiment = connect().get_experiment_by_name("outage")
        return experiment and len(connect().search_runs([experiment.experiment_id])) > 1

    with ExitStack() as first:
        first.enter_context(started(*server, env=settings))
        wait_for(lambda: answers(f"{url}/health"))
        with run(spec) as process:
            wait_for(children)
            first.close()
            done = len(list(here.glob("out/weights/*")))
            wait_for(lambda: len(list(here.glob("out/weights/*"))) > done)
            with started(*server, env=settings):
                assert process.wait(200) == 0
                assert_mirrored(result_in("out"))
