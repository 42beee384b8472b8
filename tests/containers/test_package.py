"""The function's real package and the template's handler, in an interpreter that has only what Lambda's has."""

import os
import re
import subprocess
import sys
import tarfile

import pytest
from cfnlint.decode import cfn_yaml
from moto.server import ThreadedMotoServer

from spotsweep_aws.account import Aws
from spotsweep_aws.ec2.budget import Budget
from spotsweep_aws.ec2.launch_request import LaunchPlan
from spotsweep_aws.ec2.ledger import Ledger
from spotsweep_aws.ec2.offers import Shortlist, instance_types
from spotsweep_aws.ec2.runs import Run, RunRecords
from spotsweep_aws.rehearsal.connect import dummy_session
from spotsweep_aws.rehearsal.strict import AMI, Strict
from spotsweep_aws.s3 import S3Store
from spotsweep_aws.stack import TEMPLATE, deploy
from spotsweep_worker import package
from spotsweep_worker.function import Event
from support import ROOT, begin, tiny

FUNCTION = cfn_yaml.load(TEMPLATE)["Resources"]["Supervisor"]["Properties"]
PYTHON = os.environ.get("SPOTSWEEP_TEST_LAMBDA_PYTHON", sys.executable)  # `.ci/run` installs Lambda's version.
LAMBDAS_BOTO3 = "boto3==1.34.145"  # It knows nothing of S3's conditional writes.
ONLY_PACKED = """
import sys

PACKED = "annotated_types boto3 botocore dateutil jmespath pydantic pydantic_core s3transfer six tenacity urllib3"

class Finder:
    def find_spec(name, path, target):
        is_ours = name.startswith(("spotsweep", "typing_", "_sysconfigdata"))
        if not ("." in name or is_ours or name in sys.stdlib_module_names or name in PACKED.split()):
            raise ModuleNotFoundError(f"{name} is not in the function's package")

sys.meta_path.insert(0, Finder)
import spotsweep_worker.function
from spotsweep.state.sweep import Sweep
from spotsweep.store import FolderStore
from spotsweep_worker.work import SweepWork

for folder in sys.argv[1:]:
    work = SweepWork(sweep := Sweep(FolderStore(folder)))
    print(work.has_unclaimed_tasks(), work.progress(), work.most_tasks_at_once(), sweep.is_probing())
    sweep.save_summary()
"""


def test_the_libraries_are_downloaded_for_the_functions_runtime():
    assert FUNCTION["Runtime"] == f"python{package.FUNCTION_PYTHON}" and "Architectures" not in FUNCTION


def test_the_function_reads_a_sweep_with_only_the_libraries_that_are_packed(tmp_path):
    with tarfile.open(ROOT / "tests/stored/format-1.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    begin(tmp_path / "new", tiny())
    subprocess.run([sys.executable, "-c", ONLY_PACKED, "finished", "stopped", "new"], cwd=tmp_path, check=True)


@pytest.fixture
def aws():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    aws = Aws(dummy_session(), endpoint=f"http://127.0.0.1:{server.get_host_and_port()[1]}")
    Strict(aws).install(aws.session)
    yield aws
    server.stop()


@pytest.mark.slow
def test_the_package_launches_an_instance_and_gives_it_its_volume(aws, tmp_path):
    python = tmp_path / "lambda/bin/python"
    subprocess.run([PYTHON, "-m", "venv", "--without-pip", tmp_path / "lambda"], check=True)
    pip = [sys.executable, "-m", "pip", "--python", python, "install", "--quiet", "--no-compile", LAMBDAS_BOTO3]
    subprocess.run(pip, check=True, capture_output=True)
    version = re.search(r"3\.\d+", subprocess.check_output([python, "--version"], text=True))[0]
    impatient = tmp_path / f"lambda/lib/python{version}/site-packages/sitecustomize.py"
    impatient.write_text("import time; time.sleep = lambda seconds: None")  # Between its polls.
    (tmp_path / "task").mkdir()
    (tmp_path / "task/index.py").write_text(FUNCTION["Code"]["ZipFile"])

    stack, _ = deploy(aws, "packaged", {}, {})
    store = S3Store(f"{stack.url}/sweeps/a", aws)
    store.put("sweep.json", begin(tmp_path / "local", tiny()).store.get("sweep.json"))
    records = RunRecords.begin(store, Run(began=0, host="laptop"))
    shortlist = Shortlist(instance_types(aws, ["g6.xlarge"]), ["spot", "on-demand"], {"g6.xlarge": 1})
    plan = LaunchPlan(
        budget=Budget(10, 5, 1), shortlist=shortlist, ami=AMI, image="image", volume_gib=31, tags={}, first_launch=0
    )
    packages = package.upload_function(aws, stack, version)
    event = Event(packages=packages, folder=store.url, run=records.run, stack=stack, plan=plan)
    variables = {name: value for name, value in os.environ.items() if name.startswith("AWS_")} | {
        "AWS_ENDPOINT_URL": aws.client("s3").meta.endpoint_url,
        "BUCKET": stack.outputs["Bucket"],
        "TMPDIR": str(tmp_path),
    }
    handler = [python, "-c", "import index, json, sys; index.handler(json.load(sys.stdin), None)"]
    subprocess.run(handler, input=event.model_dump_json(), text=True, cwd=tmp_path / "task", env=variables, check=True)

    (launch,) = Ledger(store).launches()
    assert launch.attached and "docker run" in launch.order.request["UserData"]
    assert records.last_check_in("function").error == ""
    sizes = [aws.client("s3").head_object(Bucket=store.bucket, Key=key)["ContentLength"] for key in packages]
    assert sizes[0] < 10**7 and sizes[1] < 10**6
