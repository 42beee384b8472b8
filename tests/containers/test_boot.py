"""The real Dockerfile and boot script, with a real engine, registry and block device. `.ci/engine.sh` starts them."""

import io
import os
import re
import signal
import subprocess
import sys
import time
import uuid
import zipfile
from pathlib import Path

import httpx
import pytest
from ruamel.yaml import YAML

from policy import denied
from spotsweep.errors import SweepError
from spotsweep.spec.load import load
from spotsweep.state.claims import Claims
from spotsweep.state.sweep import Sweep
from spotsweep.store import copy_folder
from spotsweep_aws import codebuild
from spotsweep_aws.ec2.budget import Budget
from spotsweep_aws.ec2.launch_request import LaunchPlan, build_request
from spotsweep_aws.ec2.ledger import Ledger, Volume
from spotsweep_aws.ec2.offers import Shortlist, instance_types, ranked_offers
from spotsweep_aws.rehearsal.strict import AMI
from spotsweep_aws.s3 import S3Store, cache_address
from spotsweep_aws.stack import find_stack
from spotsweep_worker import engine, image, package
from spotsweep_worker.boot import user_data
from spotsweep_worker.work import launch_context
from support import begin, config_for, slow_spec, started, undisturbed, wait_for

REGISTRY = os.environ.get("SPOTSWEEP_TEST_REGISTRY")
LOGIN = {"username": "AWS", "password": "test-token"}
BUILD = {"ids": ["spotsweep-builder:1"]}
pytestmark = pytest.mark.skipif(not REGISTRY, reason="no container engine and registry: .ci/engine.sh starts them")

AWS = f"""#!{sys.executable}
import sys, boto3
if sys.argv[1] == "ecr":
    sys.exit(print("test-token"))
source, target = sys.argv[-2:]
bucket, key = (target if source == "-" else source)[5:].split("/", 1)
if source == "-":
    boto3.client("s3").put_object(Bucket=bucket, Key=key, Body=sys.stdin.buffer.read())
else:
    sys.stdout.buffer.write(boto3.client("s3").get_object(Bucket=bucket, Key=key)["Body"].read())
"""
# An instance's role and metadata are stood in for by the test's variables. The engine has no GPU to give.
DOCKER = """#!/bin/bash
[ "$1" != run ] || set -- run --env 'AWS_*' $(printf '%s\\n' "${@:2}" | grep -vx -e --gpus -e all)
exec podman "$@"
"""
RECORDING = '#!/bin/sh\necho "$(basename "$0") $*" >>"$SPOTSWEEP_ROOT/calls"\n'


def manifest_of(tag):
    """The image's address by digest, and its layers."""
    url, accept = f"https://{REGISTRY}/v2/spotsweep/manifests/{tag}", {"Accept": ", ".join(image.LAYER_TYPES)}
    reply = httpx.get(url, auth=tuple(LOGIN.values()), headers=accept).raise_for_status()
    return f"{REGISTRY}/spotsweep@{reply.headers['Docker-Content-Digest']}", reply.json()["layers"]


def with_code(dependencies_tag):
    image.add_code(manifest_of(dependencies_tag)[0], tag := uuid.uuid4().hex, LOGIN)
    return manifest_of(tag)


def install_tools(folder, **tools):
    for tool, text in tools.items():
        (folder / tool).write_text(text)
        (folder / tool).chmod(0o755)


@pytest.fixture(autouse=True)
def trust(monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", os.environ["SPOTSWEEP_TEST_CERTIFICATE"])


class Host:
    def __init__(self, root, aws, sweep, name):
        self.root, self.aws, self.sweep, self.image, self.ledger = root, aws, sweep, name, Ledger(sweep.store)
        for folder in ("bin", "var/log", "etc/systemd/system", "dev/disk/by-id"):
            (root / folder).mkdir(parents=True)
        install_tools(root / "bin", aws=AWS, docker=DOCKER, systemctl=RECORDING, poweroff=RECORDING)

    def boot(self, *, new, gpu=False, deadline=None):
        subprocess.run(["podman", "rm", "--force", "--ignore", "spotsweep"], check=True, capture_output=True)
        (self.root / "calls").write_text("")
        stack, launches, types = (
            find_stack(self.aws, "spotsweep"),
            self.ledger.launches(),
            instance_types(self.aws, ["g6.xlarge"]),
        )
        for launch in launches:
            Claims(self.sweep.store).declare_machine_ended(launch.machine)
        shortlist = Shortlist(types, ["spot"], {"g6.xlarge": 1})
        plan = LaunchPlan(
            budget=Budget(99, 9, 1),
            shortlist=shortlist,
            ami=AMI,
            image=self.image,
            volume_gib=1,
            tags={},
            first_launch=0,
        )
        offer = ranked_offers(self.aws, stack, shortlist)[0].model_copy(update={"gpu": gpu})
        order = build_request(launch_context(self.sweep, self.aws, stack, print), plan, 0, offer, launches)
        self.ledger.record(len(launches), "order", order)
        self.ledger.record(len(launches), "volume", Volume(id="vol-0abc", at=0, new=new))
        late = order.model_copy(update={"deadline": deadline or order.deadline})
        script = user_data(self.sweep.store.url, "us-east-1", late, len(launches))
        (self.root / "user-data").write_text(script)
        variables = {"SPOTSWEEP_ROOT": str(self.root), "PATH": f"{self.root}/bin:{os.environ['PATH']}"}
        variables["AWS_ENDPOINT_URL"] = self.aws.client("s3").meta.endpoint_url
        return started("bash", self.root / "user-data", env=variables)

    def ended(self, script):
        """The log that reached S3, having checked that the deadline came first and the power-off last."""
        script.wait(200)
        calls = (self.root / "calls").read_text().splitlines()
        assert (calls[1], calls[-1]) == ("systemctl enable --now spotsweep-deadline.timer", "poweroff ")
        return self.sweep.store.get(f"logs/{self.ledger.launches()[-1].machine}.log").decode()


@pytest.fixture
def device(tmp_path):
    subprocess.run(["truncate", "-s", "64M", tmp_path / "ebs.img"], check=True)
    path = subprocess.check_output(["losetup", "--find", "--show", tmp_path / "ebs.img"], text=True).strip()
    yield Path(path)
    subprocess.run(["podman", "rm", "--force", "--ignore", "spotsweep"], check=True, capture_output=True)
    subprocess.run(["umount", path], capture_output=True)
    subprocess.run(["losetup", "--detach", path], check=True)


@pytest.fixture
def instance_store(tmp_path):
    """Call it to give the host a second disk where the AMI would mount one."""
    root = tmp_path / "host"

    def mount():
        (folder := root / "opt/dlami/nvme").mkdir(parents=True)
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=3G", "tmpfs", folder], check=True)
        return folder

    yield mount
    subprocess.run(["podman", "rm", "--force", "--ignore", "spotsweep"], check=True, capture_output=True)
    for folder in ("var/lib/docker", "var/lib/containerd", "opt/dlami/nvme"):
        subprocess.run(["umount", root / folder], capture_output=True)


# What ECR asks of each request that a registry gets.
ECR_ACTIONS = {
    "HEAD blobs": "BatchCheckLayerAvailability",
    "GET blobs": "GetDownloadUrlForLayer",
    "POST blobs": "InitiateLayerUpload",
    "PATCH blobs": "UploadLayerPart",
    "PUT blobs": "CompleteLayerUpload",
    "HEAD manifests": "BatchGetImage",
    "GET manifests": "BatchGetImage",
    "PUT manifests": "PutImage",
}


def ecr_calls(repository, stack):
    log = Path(os.environ["SPOTSWEEP_TEST_CERTIFICATE"]).with_name("registry.log").read_text()
    requests = set(re.findall(rf'"(\w+) /v2/{repository}/(blobs|manifests)/', log))
    ours = {"repositoryName": stack.outputs["Repository"].partition("/")[2]}
    return [("ecr", ECR_ACTIONS[" ".join(request)], ours) for request in requests]


@pytest.mark.slow
def test_codebuilds_commands_build_and_push_the_dependencies_within_its_policy(moto, tmp_path):
    repository, stack = uuid.uuid4().hex, find_stack(moto, "spotsweep")
    with zipfile.ZipFile(io.BytesIO(package.as_zip(image.build_context()))) as source:
        source.extractall(tmp_path / "source")
    (tmp_path / "bin").mkdir()
    install_tools(tmp_path / "bin", docker=DOCKER, aws=RECORDING + "echo test-token\n")
    commands = YAML(typ="safe").load(tmp_path / "source/buildspec.yml")["phases"]["build"]["commands"]
    variables = {
        "IMAGE": f"{REGISTRY}/{repository}:dependencies",
        "BASE_IMAGE": image.base_image(image.BASE_IMAGE_IN_AWS),
        "SPOTSWEEP_ROOT": str(tmp_path),
        "PATH": f"{tmp_path}/bin:{os.environ['PATH']}",
        "REGISTRY_AUTH_FILE": str(tmp_path / "auth.json"),
    }
    (tmp_path / "auth.json").write_text("{}")
    script = ["bash", "-ec", "\n".join(commands)]
    output = subprocess.check_output(script, cwd=tmp_path / "source", env=os.environ | variables, text=True)
    assert sum(map(bool, map(codebuild.MILESTONE.match, output.splitlines()))) > 10
    assert (tmp_path / "calls").read_text() == "aws ecr get-login-password\n"
    log_group = next(moto.each("logs", "describe_log_groups", "logGroups[].logGroupName"))
    calls = [
        ("s3", "GetObject", {"Bucket": stack.outputs["Bucket"], "Key": "spotsweep-cache/builds/source.zip"}),
        ("ecr", "GetAuthorizationToken", {}),
        ("logs", "PutLogEvents", {"logGroupName": log_group}),
        *ecr_calls(repository, stack),
    ]
    assert len(calls) > 6 and denied(moto, stack, "builder", calls) == set()

    pushed = httpx.head(
        f"https://{REGISTRY}/v2/{repository}/manifests/dependencies",
        auth=tuple(LOGIN.values()),
        headers={"Accept": ", ".join(image.LAYER_TYPES)},
    )
    image.add_code(f"{REGISTRY}/{repository}@{pushed.headers['Docker-Content-Digest']}", "code", LOGIN)
    reading = [("logs", "GetLogEvents", {"logGroupName": log_group}), ("codebuild", "BatchGetBuilds", BUILD)]
    assert denied(moto, stack, "controller", ecr_calls(repository, stack) + reading) == set()
    worker = ["podman", "run", "--rm", f"{REGISTRY}/{repository}:code", "--help"]
    assert "--gpu" in subprocess.check_output(worker, env=os.environ | variables, text=True)


@pytest.mark.slow
def test_the_image_trains_under_the_boot_script_and_resumes_from_its_volume(
    moto, tmp_path, device, instance_store, monkeypatch
):
    steps, dependencies = [], f"{REGISTRY}/spotsweep:dependencies"
    engine.build("x86_64", dependencies, steps.append)
    engine.push(dependencies, LOGIN, lambda *_: None)
    with pytest.raises(SweepError, match="Could not push"):
        engine.push.retry_with(wait=lambda _: 0)(dependencies, LOGIN | {"password": "wrong"}, print)
    name, layers = with_code("dependencies")
    with monkeypatch.context() as patch:
        patch.setattr(package, "PACKAGES", (*package.PACKAGES, "spotsweep_flows"))
        (changed,) = (layer for layer in with_code("dependencies")[1] if layer not in layers)
    assert changed["size"] < 500_000 and len(steps) > 10

    spec = slow_spec(tmp_path, seconds=0.08, optimizer={}, train={"epochs": 8, "patience": None})
    local, url = (
        begin(tmp_path / "local", load(spec, ["train.device=auto"]).tree, tmp_path),
        find_stack(moto, "spotsweep").url,
    )
    store = S3Store(f"{url}/sweeps/a", moto)
    copy_folder(local.store, store, "files")
    store.put("sweep.json", local.store.get("sweep.json"))
    S3Store(cache_address(store.bucket, local.metadata.data.hash), moto).upload(config_for(local).data)
    host = Host(tmp_path / "host", moto, sweep := Sweep(store), name)
    (host.root / "dev/disk/by-id/nvme-Amazon_Elastic_Block_Store_vol0abc").symlink_to(device)

    with host.boot(new=True, deadline=time.time() - 1) as script:
        assert "deadline has already passed" in host.ended(script)
    (host.root / "calls").write_text("")
    rebooted = {"SPOTSWEEP_ROOT": str(host.root), "PATH": f"{host.root}/bin:/usr/bin"}
    subprocess.run(host.root / "var/lib/cloud/scripts/per-boot/spotsweep", env=rebooted, check=True)
    assert (host.root / "calls").read_text() == "poweroff \n"
    with host.boot(new=False) as script:
        assert "it is left as it is" in host.ended(script)
    with host.boot(new=True, gpu=True) as script:
        assert "no usable cuda device" in host.ended(script) and not sweep.trials()

    with host.boot(new=False) as script:
        wait_for(lambda: any(trial.epochs for trial in sweep.trials().values()))
        assert subprocess.check_output(["podman", "exec", "spotsweep", "id", "-u"], text=True) == "1000\n"
        script.send_signal(signal.SIGTERM)  # As a shutdown does.
        host.ended(script)
    assert (host.ledger.launches()[-1].exit.reason, sweep.trials()[0].state) == ("stopped", "running")
    for key in (uploaded := store.list("checkpoints")):
        store.delete(key)  # So that only the volume has them.
    local_disk = instance_store()
    with host.boot(new=True) as script:
        assert uploaded and "resumes at step" in host.ended(script)
    assert list((local_disk / "data").iterdir()) and (host.root / "var/lib/docker").samefile(local_disk / "docker")
    assert not sweep.pending()
    assert [sweep.trials()[0].weights_sha256] == undisturbed(spec, tmp_path / "calm")
