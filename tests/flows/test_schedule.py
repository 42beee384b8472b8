"""Schedules and the workflows, on a real Prefect server."""

import os
import shutil
import subprocess
import sys
from functools import partial

import pytest
from ruamel.yaml import YAML

from policy import denied, recorded, recording
from spotsweep.errors import BadInput, SweepError
from spotsweep.spec.config import Schedule
from spotsweep.state.sweep import Sweep
from spotsweep.tracking.server import connect
from spotsweep_aws.ec2 import reaper
from spotsweep_aws.s3 import S3Store
from spotsweep_aws.stack import deploy, find_stack
from spotsweep_flows.controller.run import run_sweep
from spotsweep_flows.scheduling.cron import runs_in_a_month
from support import (
    ROOT,
    SPOTSWEEP,
    ask_prefect,
    assert_mirrored,
    local_request,
    result_in,
    slow_spec,
    started,
    wait_for,
    write_photos,
    write_spec,
)

pytestmark = pytest.mark.usefixtures("here")
YEARLY = {"cron": "0 2 1 7 *", "timezone": "Europe/Berlin"}
QUICK = {"PREFECT_RUNNER_POLL_FREQUENCY": "1", "PREFECT_WORKER_QUERY_SECONDS": "1"}


@pytest.fixture
def api(here, prefect, monkeypatch):
    """Calls the API of the server that commands now take for the user's own."""
    monkeypatch.setenv("PREFECT_API_URL", prefect)
    monkeypatch.setenv("PREFECT_HOME", str(here / "prefect"))
    return partial(ask_prefect, prefect)


def deployment(api, name):
    return next((each for each in api("/deployments/filter", {}) if each["name"] == name), None)


def fire(api, name):
    """As its cron would."""
    found = wait_for(lambda: deployment(api, name))
    return api(f"/deployments/{found['id']}/create_flow_run", {"state": {"type": "SCHEDULED"}})["id"]


def ending(api, run):
    return wait_for(
        lambda: (
            (state := api(f"/flow_runs/{run}")["state_type"]) in ("COMPLETED", "FAILED", "CRASHED", "CANCELLED")
            and state
        ),
        300,
    )


def champion(name):
    return int(connect().get_registered_model(name).aliases["champion"])


def test_a_served_schedule_trains_only_on_new_data_and_keeps_its_splits(here, api, moto):
    write_photos(here / "photos", count=20)
    spec = write_spec(here, "served", data={"source": "photos"}, optimizer={}, schedule=YEARLY)
    with started(*SPOTSWEEP, "schedule", spec, "--on", "moto", env=QUICK) as server:
        assert "up to 1 time in a month, and can cost at most $10.00" in server.stdout.readline()
        assert [ending(api, fire(api, "served")) for _ in range(2)] == ["COMPLETED"] * 2
        write_photos(here / "photos", count=20, start=20)
        assert ending(api, fire(api, "served")) == "COMPLETED"
    assert deployment(api, "served")["schedules"][0]["schedule"]["timezone"] == "Europe/Berlin"
    sweeps = [
        Sweep(S3Store(url, moto)) for url in S3Store(f"{find_stack(moto, 'spotsweep').url}/sweeps", moto).folders()
    ]
    first, second = sorted(sweeps, key=lambda sweep: sweep.metadata.created)
    assert first.manifest.placements().items() < second.manifest.placements().items()
    assert [sweep.result().cloud.launches for sweep in sweeps] == [1, 1] and champion("served") == 1
    assert any(second.result().mlflow.url in each["data"] for each in api("/artifacts/filter", {}))


def test_the_deploy_workflow_is_idempotent_and_cancelling_its_run_releases_the_machine(here, api, moto):
    from prefect.workers.process import ProcessWorker

    stack, _ = deploy(
        moto,
        "ci",
        {
            "DeploySubject": "repo:a/b:environment:deploy",
            "OidcProviderArn": "arn:aws:iam::123456789012:oidc-provider/x",
        },
        {},
    )
    api(
        "/work_pools/",
        {
            "name": "pool",
            "type": "process",
            "base_job_template": ProcessWorker.get_default_base_job_template(),
        },
    )
    spec = slow_spec(here, seconds=0.5, name="pooled", schedule=YEARLY, cloud={"stack": "ci"})
    steps = YAML(typ="safe").load(ROOT / ".github/workflows/deploy.yml")["jobs"]["deploy"]["steps"]
    script = "\n".join(
        [
            f'spotsweep() {{ {" ".join(SPOTSWEEP)} "$@"; }}',
            *(step["run"] for step in steps if step.get("name", "Install") != "Install"),
        ]
    )
    variables = (
        os.environ | recording(here) | {"TARGET": "moto", "STACK": "ci", "SPECS": spec.name, "WORK_POOL": "pool"}
    )

    def deployed():
        output = subprocess.check_output(["bash", "-ec", script], env=variables, text=True)
        found, images = (
            deployment(api, "pooled"),
            moto.client("ecr").list_images(repositoryName="spotsweep-rehearsal-ci")["imageIds"],
        )
        return (
            output,
            S3Store(stack.url, moto).list("schedules"),
            images,
            found["id"],
            found["parameters"],
            [s["id"] for s in found["schedules"]],
        )

    assert deployed() == deployed()
    assert denied(moto, stack, "deployer", recorded(here, "controller")) == set()

    spec.unlink()
    (here / "slow.py").unlink()
    with started(sys.executable, "-m", "prefect", "worker", "start", "--pool", "pool", env=QUICK):
        run = fire(api, "pooled")
        wait_for(lambda: any("/trials/" in key for key in S3Store(stack.url, moto).list("sweeps")))
        assert ending(api, fire(api, "pooled")) == "CANCELLED", "a scheduled run must not overlap the last"
        api(f"/flow_runs/{run}/set_state", {"state": {"type": "CANCELLING"}})
        assert ending(api, run) == "CANCELLED"
        wait_for(lambda: not reaper.instances(moto, stack), 60)


def test_the_champion_moves_for_a_better_model_and_not_for_a_worse_one(here, prefect, capsys):
    champions = []
    for index, lr in enumerate([1e-4, 0.02, 0.002]):
        spec = write_spec(here, "contest", optimizer={"lr": lr}, data={"split_seed": index, "test_fraction": 0.4})
        run_sweep(local_request(spec, here / str(index), promote=True))
        champions.append(champion("contest"))
    judged = int(capsys.readouterr().out.rpartition(" images that are new to both")[0].split()[-1])
    assert champions == [1, 2, 2] and 200 < judged < 0.5 * result_in(here / "2")["data"]["test"]

    run = connect().get_run(result_in(here / "1")["mlflow"]["run_id"])
    shutil.rmtree(run.info.artifact_uri.removeprefix("file://"))  # As `mlflow gc` does to a deleted run.
    with pytest.raises(SweepError, match="remove the alias champion from version 2"):
        run_sweep(local_request(spec, here / "2", promote=True))
    assert assert_mirrored(result_in(here / "2")).info.status == "FINISHED"


def test_the_sweep_workflow_refuses_to_start_without_a_remote_mlflow():
    step = YAML(typ="safe").load(ROOT / ".github/workflows/sweep.yml")["jobs"]["sweep"]["steps"][0]
    codes = [
        subprocess.run(["bash", "-ec", step["run"]], env={"MLFLOW_TRACKING_URI": uri}).returncode
        for uri in ("", "sqlite:///a", "https://a")
    ]
    assert codes == [1, 1, 0]


@pytest.mark.parametrize(
    ("cron", "count"),
    [
        *[("0 2 * * *", 31), ("*/30 * * * 1", 240), ("0 0 1 * *", 2), ("* * * * *", 31 * 1440)],
        *[("0 22-2 * * *", 31 * 5), ("0 2-2 * * *", 31 * 24)],  # As Prefect reads them.
        *[("61 * * * *", None), ("daily", None), ("0 2 * * 5L", None), ("0 2 31 2 *", None)],
    ],
)
def test_runs_in_the_busiest_month(cron, count):
    if count:
        assert runs_in_a_month(Schedule(cron=cron)) == count
    else:
        with pytest.raises(BadInput, match=r"schedule\.cron"):
            runs_in_a_month(Schedule(cron=cron))
