"""The command, against the rehearsal."""

import glob
import json
import math
import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack
from pathlib import Path

import psutil
import psycopg
import pytest
import tenacity

import spotsweep_flows
from policy import denied, recorded, recording
from spotsweep.errors import SweepError
from spotsweep.search import database
from spotsweep.search.searcher import Searcher
from spotsweep.spec.spec import Spec
from spotsweep.state.sweep import Sweep
from spotsweep.store import FolderStore
from spotsweep_aws.ec2 import deadman, reaper
from spotsweep_aws.ec2.ledger import Ledger
from spotsweep_aws.s3 import S3Store
from spotsweep_aws.stack import find_stack
from spotsweep_flows.access.accounts import RehearsalAccount
from spotsweep_flows.backends.registry import get_backend
from spotsweep_flows.commands.watching import list_sweeps, status
from spotsweep_flows.controller.request import RunRequest
from spotsweep_flows.servers.shared import up_since
from support import (
    SPOTSWEEP,
    assert_mirrored,
    free_port,
    inputs_of,
    result_in,
    slow_spec,
    spotsweep,
    started,
    tiny,
    undisturbed,
    wait_for,
    weights_in,
)

pytestmark = pytest.mark.usefixtures("prefect", "here")


def leftovers(aws):
    stack = find_stack(aws, "spotsweep")
    return [*reaper.instances(aws, stack), *aws.each("ec2", "describe_volumes", "Volumes"), *deadman.armed(aws, stack)]


def store_of(here, aws):
    wait_for((here / "out" / "remote.json").exists)
    store = S3Store(json.loads((here / "out" / "remote.json").read_text())["url"], aws)
    wait_for(lambda: store.get("sweep.json"))
    return store


def assert_within_policies(here, aws):
    stack = find_stack(aws, "spotsweep")
    for who in ("controller", "worker"):
        assert len(recorded(here, who)) > 50 and denied(aws, stack, who, recorded(here, who)) == set()
    assert denied(aws, stack, "worker", recorded(here, "controller")), "the judge must be able to say no"


def states(capsys, folder):
    """According to `status` by folder and by address, `list`, and `list --on moto`."""
    capsys.readouterr()
    status(folder)
    status(json.loads(Path(folder, "remote.json").read_text())["url"], on="moto")
    list_sweeps()
    list_sweeps(on="moto")
    return re.findall(r"\b(?:running|stopped|cancelled)(?=:| +\d+/)", capsys.readouterr().out)


@pytest.fixture
def postgres():
    if not (programs := glob.glob("/usr/lib/postgresql/*/bin")):  # noqa: PTH207
        pytest.skip("PostgreSQL is not installed")
    as_user, port = {"user": "postgres"} if os.geteuid() == 0 else {}, free_port()
    with tempfile.TemporaryDirectory() as folder:
        if as_user:
            shutil.chown(folder, "postgres")

        def run(program, *options, **more):
            subprocess.run(
                [f"{programs[0]}/{program}", "-D", f"{folder}/db", *options],
                check=True,
                cwd=folder,
                stdout=subprocess.DEVNULL,
                **as_user,
                **more,
            )

        with open(f"{folder}/password", "w") as file:  # noqa: PTH123
            file.write("hunter2secret")
        run("initdb", "--no-sync", "-U", "me", "-A", "password", f"--pwfile={folder}/password")
        run("pg_ctl", "-o", f"-p {port} -h 127.0.0.1 -k {folder}", "start")
        yield f"postgresql://me:hunter2secret@127.0.0.1:{port}/postgres"
        run("pg_ctl", "-m", "immediate", "stop")


def test_an_interrupted_sweep_on_postgres_matches_a_local_one_within_its_policies(here, home, postgres, monkeypatch):
    monkeypatch.setenv("SPOTSWEEP_MOTO_HOME", str(here / "moto"))
    spec, variables = slow_spec(here), recording(here)
    options = ["--on", "moto", "--set", f"search.storage={postgres}"]
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with RehearsalAccount().connect(stack="spotsweep") as aws:
        assert re.search(
            r"Expect .* to .* and \$.* to \$.*\nAt worst the instances cost \$10.00", spotsweep("check", spec, *options)
        )
        output = spotsweep("run", spec, "--out", "out", "--interrupt", 1, *options, env={"AWS_PROFILE": "never-read"})
        assert "finished" in spotsweep("list", "--on", "moto") and "Nothing" in spotsweep("reap", "--on", "moto")
        assert "resumes at step" in spotsweep("logs", "out")
        result = result_in("out")
        assert (result["cloud"]["launches"], result["cloud"]["interruptions"], leftovers(aws)) == (2, 1, [])
        assert weights_in("out") == undisturbed(spec, here / "calm")
        assert "@sha256:" in assert_mirrored(result).data.tags["spotsweep.image"]
        assert_within_policies(here, aws)
        assert not aws.client("ssm").describe_parameters()["Parameters"]
    with psycopg.connect(postgres) as connection:
        assert connection.execute("SELECT state::text FROM trials").fetchall() == [("COMPLETE",)] * 4
    assert "hunter2" not in output
    assert subprocess.run(["grep", "-r", "hunter2", "out", "moto", home]).returncode == 1


def test_a_search_waits_for_its_database_and_then_names_it(postgres, monkeypatch):
    with psycopg.connect(postgres, autocommit=True) as admin:
        admin.execute("CREATE DATABASE away")
        searcher = Searcher(Spec(tiny()), database.open_database(postgres.replace("/postgres", "/away")), "sweep")
        admin.execute("ALTER DATABASE away ALLOW_CONNECTIONS false")
        admin.execute("SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE datname = 'away'")
        with (
            monkeypatch.context() as patch,
            pytest.raises(SweepError, match=r"search\.storage: .*not currently accept"),
        ):
            patch.setattr(Searcher.propose.retry, "stop", tenacity.stop_after_attempt(1))
            searcher.propose(0)
        threading.Timer(0.5, admin.execute, ["ALTER DATABASE away ALLOW_CONNECTIONS true"]).start()
        assert "optimizer.lr" in searcher.propose(0)[1]


def test_a_killed_controller_adopts_its_four_instances(here, moto):
    spec = slow_spec(here, seconds=0.05, trials=8, cloud={"instances": 4}, search={"workers": 1})
    with started(*SPOTSWEEP, "run", spec, "--on", "moto", "--out", "out", "--interrupt", 1):
        ledger = Ledger(store_of(here, moto))
        wait_for(lambda: sum(bool(launch.attached) for launch in ledger.launches()) >= 4)
    spotsweep("run", spec, "--on", "moto", "--out", "out")
    launches = ledger.launches()
    assert weights_in("out") == undisturbed(spec, here / "calm")
    assert [launch.end.reason for launch in launches].count("reclaimed") == 1 and len(launches) <= 5
    assert len(moto.instances()) == len(launches)
    assert leftovers(moto) == []


def test_a_colleague_lists_follows_and_cancels_a_sweep(here, moto):
    spec, colleague = slow_spec(here, seconds=0.5), {"SPOTSWEEP_HOME": str(here / "colleague")}
    with started(*SPOTSWEEP, "run", spec, "--on", "moto", "--out", "out") as first:
        store = store_of(here, moto)
        wait_for(Sweep(store).trials)
        assert [store.url, "running"] == spotsweep("list", "--on", "moto", env=colleague).splitlines()[1].split()[:2]
        with started(*SPOTSWEEP, "status", store.url, "--on", "moto", "--follow", env=colleague) as follower:
            assert "still running" in spotsweep("destroy", "--on", "moto", expect=2)
            spotsweep("cancel", store.url, "--on", "moto", env=colleague)
            assert leftovers(moto) == []
            assert "is cancelled" in follower.communicate(timeout=60)[0]
        assert first.wait(100) == 1
    assert (result_in("out")["status"], len(Ledger(store).launches()), leftovers(moto)) == ("cancelled", 1, [])


def test_a_budget_ends_an_instance_and_the_next_rehearsal_resumes_within_its_policies(here, monkeypatch):
    monkeypatch.setenv("SPOTSWEEP_MOTO_HOME", str(here / "moto"))
    spec = slow_spec(here, seconds=0.1, trials=2, search={"workers": 2})
    output = spotsweep("run", spec, "--on", "moto", "--out", "out", "--set", "cloud.max_hours=0.006", expect=3)
    cloud = result_in("out")["cloud"]
    assert "raise it" in output and "its share of the budget ran out" in output
    assert (cloud["launches"], cloud["running"]) == (1, 0) and cloud["hours"] <= 0.006
    for name, value in recording(here).items():
        monkeypatch.setenv(name, value)
    with RehearsalAccount().connect(stack="spotsweep") as aws:
        assert "Resuming" in spotsweep("run", spec, "--on", "moto", "--out", "out")
        assert_within_policies(here, aws)
    assert "runs --on moto" in spotsweep("run", spec, "--out", "out", expect=2)


def test_a_cancel_at_once_launches_nothing_and_status_agrees_with_list_after_a_kill(here, monkeypatch, capsys):
    monkeypatch.setenv("SPOTSWEEP_MOTO_HOME", str(here / "moto"))
    run = [*SPOTSWEEP, "run", slow_spec(here, seconds=0.5), "--on", "moto"]
    with ExitStack() as rehearsal:
        with started(*run) as process:
            spotsweep("cancel", "runs/sweep")
            aws = rehearsal.enter_context(RehearsalAccount().connect(stack="spotsweep"))
            output = process.communicate(timeout=100)[0]
        assert (process.returncode, "was cancelled" in output, aws.instances()) == (1, True, []), output
        assert states(capsys, "runs/sweep") == ["cancelled"] * 4
        with started(*run):
            store = S3Store(json.loads(Path("runs/sweep/remote.json").read_text())["url"], aws)
            wait_for(lambda: store.get("sweep.json") and not store.get("cancel"))
            assert states(capsys, "runs/sweep") == ["running"] * 4
            wait_for(lambda: Ledger(store).heartbeat(0))
    wait_for(lambda: up_since(here / "moto") == math.inf)
    assert states(capsys, "runs/sweep") == ["stopped"] * 4


@pytest.mark.slow
def test_a_detached_sweep_survives_a_reclaim_ends_its_processes_and_is_collected(here, monkeypatch):
    monkeypatch.setenv("SPOTSWEEP_MOTO_HOME", str(here / "moto"))
    for name, value in recording(here).items():
        monkeypatch.setenv(name, value)
    spec = slow_spec(here, seconds=0.05, trials=2, search={"workers": 2})
    run = ["run", spec, "--on", "moto", "--out", "out", "--detach"]
    with RehearsalAccount().connect(stack="spotsweep"):
        assert "goes on without this computer" in spotsweep(*run, "--interrupt", 2)
    assert "is running" in (following := spotsweep("status", "out")) and "Lambda function is supervising" in following
    wait_for(lambda: list((here / "moto").glob("buckets/*/sweeps/*/launches/0002/booted.json")))
    with RehearsalAccount().connect() as aws:
        wait_for(lambda: not list(aws.each("scheduler", "list_schedules", "Schedules")))
        stack, calls = find_stack(aws, "spotsweep"), recorded(here, "function")
        assert any("RunInstances" in call for call in calls) and denied(aws, stack, "function", calls) == set()
        assert denied(aws, stack, "controller", recorded(here, "controller")) == set()
        assert (
            denied(aws, stack, "scheduler", [("lambda", "Invoke", {"FunctionName": stack.outputs["Supervisor"]})])
            == set()
        )
    wait_for(lambda: not [each for each in psutil.process_iter(["cwd"]) if each.info["cwd"] == str(here / "moto")])
    assert "collect the report" in spotsweep("status", "out") and not Path("out/report.html").exists()
    assert spotsweep_flows.detach(spec, on="moto", out="out").data["status"] == "finished"
    result = result_in("out")
    assert (result["status"], result["cloud"]["launches"], result["cloud"]["interruptions"]) == ("finished", 3, 2)
    assert weights_in("out") == undisturbed(spec, here / "calm")
    assert_mirrored(result)


def test_only_a_cloud_sweep_can_be_detached(here):
    assert "Add --on aws" in spotsweep("run", slow_spec(here), "--detach", expect=2) and not Path("runs").exists()


def test_a_rehearsal_and_a_real_run_get_a_default_folder_each(here):
    FolderStore("runs/sweep").put("remote.json", b'{"on": "moto"}')
    folders = [
        RunRequest.of(inputs_of(slow_spec(here)), get_backend(on), None).folder.name for on in ("moto", "aws", "local")
    ]
    assert folders == ["sweep", "sweep-aws", "sweep-local"]


RAY = """
import os, signal, subprocess, sys, time
from pathlib import Path
import ray
from ray.cluster_utils import Cluster

node = {"num_cpus": 1, "object_store_memory": 10**8}
cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
doomed = cluster.add_node(**node)
run = subprocess.Popen(sys.argv[1:], env=os.environ | {"RAY_ADDRESS": cluster.address})
while len(list(Path("out").glob("checkpoints/*/*"))) < 2 and run.poll() is None:
    time.sleep(0.1)
cluster.remove_node(doomed, allow_graceful=False)
code = run.wait()
cluster.shutdown()
sys.exit(code)
"""


@pytest.mark.skipif(sys.platform != "linux" or os.geteuid() != 0, reason="a network namespace takes root on Linux")
def test_a_ray_cluster_that_loses_a_node_gives_exactly_the_trials(here):
    """Ray probes outside addresses, so it runs where there is only loopback."""
    spec = slow_spec(here, seconds=0.05, trials=3)
    alone = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    variables = {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "SPOTSWEEP_HOME": str(here / "home"),
    }
    with started(
        *alone, sys.executable, "-c", RAY, *SPOTSWEEP, "run", spec, "--on", "ray", "--out", "out", env=variables
    ) as process:
        output = process.communicate(timeout=300)[0]
    assert process.returncode == 0 and "Ray lost a worker" in output, output
    assert weights_in("out") == undisturbed(spec, here / "calm")
