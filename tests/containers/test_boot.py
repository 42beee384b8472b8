"""The real Dockerfile and boot script, with a real engine, registry and block device. `.ci/engine.sh` starts them."""

import json
import os
import signal
import ssl
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import pytest

from spotsweep.errors import SweepError
from spotsweep.spec.load import load
from spotsweep.state.claims import Claims
from spotsweep.state.sweep import Sweep
from spotsweep.store import copy_folder
from spotsweep_aws.account import Timing
from spotsweep_aws.ec2.budget import Budget
from spotsweep_aws.ec2.launch_request import LaunchPlan, build_request
from spotsweep_aws.ec2.ledger import Ledger, Volume
from spotsweep_aws.ec2.offers import instance_types, ranked_offers
from spotsweep_aws.rehearsal.strict import AMI
from spotsweep_aws.s3 import S3Store, cache_address
from spotsweep_aws.stack import find_stack
from spotsweep_worker import image
from spotsweep_worker.boot import user_data
from support import begin, config_for, slow_spec, started, undisturbed, wait_for

REGISTRY = os.environ.get("SPOTSWEEP_TEST_REGISTRY")
LOGIN = {"username": "AWS", "password": "test-token"}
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


def pushed():
    name = f"{REGISTRY}/spotsweep:{image.content_tag('x86_64')}"
    image.publish("x86_64", name, LOGIN)
    passwords = urllib.request.HTTPPasswordMgrWithPriorAuth()
    passwords.add_password(None, f"https://{REGISTRY}", *LOGIN.values(), is_authenticated=True)
    trust = ssl.create_default_context(cafile=os.environ["SPOTSWEEP_TEST_CERTIFICATE"])
    opener = urllib.request.build_opener(
        urllib.request.HTTPSHandler(context=trust), urllib.request.HTTPBasicAuthHandler(passwords)
    )
    accept = {
        "Accept": "application/vnd.oci.image.manifest.v1+json, application/vnd.docker.distribution.manifest.v2+json"
    }
    with opener.open(
        urllib.request.Request(f"https://{REGISTRY}/v2/spotsweep/manifests/{name.rpartition(':')[2]}", headers=accept)
    ) as reply:
        return f"{REGISTRY}/spotsweep@{reply.headers['Docker-Content-Digest']}", json.load(reply)["layers"]


class Host:
    def __init__(self, root, aws, sweep, name):
        self.root, self.aws, self.sweep, self.image, self.ledger = root, aws, sweep, name, Ledger(sweep.store)
        for folder in ("bin", "var/log", "etc/systemd/system", "dev/disk/by-id"):
            (root / folder).mkdir(parents=True)
        for tool, text in {"aws": AWS, "docker": DOCKER, "systemctl": RECORDING, "poweroff": RECORDING}.items():
            (root / "bin" / tool).write_text(text)
            (root / "bin" / tool).chmod(0o755)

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
        plan = LaunchPlan(
            budget=Budget(99, 9, 1),
            types=types,
            ami=AMI,
            image=self.image,
            volume_gib=1,
            tags={},
            user_data=lambda *_: "",
        )
        order = build_request(
            plan, stack, self.sweep.store.url, 0, ranked_offers(self.aws, stack, types)[0], launches, Timing()
        )
        self.ledger.record(len(launches), "order", order)
        self.ledger.record(len(launches), "volume", Volume(id="vol-0abc", at=0, new=new))
        script = user_data(
            self.sweep.store.url, self.image, "us-east-1", len(launches), deadline or order.deadline, gpu
        )
        (self.root / "user-data").write_text(script)
        variables = {"SPOTSWEEP_ROOT": str(self.root), "PATH": f"{self.root}/bin:{os.environ['PATH']}"}
        trust = {
            "SSL_CERT_FILE": os.environ["SPOTSWEEP_TEST_CERTIFICATE"],
            "AWS_ENDPOINT_URL": self.aws.client("s3").meta.endpoint_url,
        }
        return started("bash", self.root / "user-data", env=variables | trust)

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


def test_the_image_trains_under_the_boot_script_and_resumes_from_its_volume(moto, tmp_path, device, monkeypatch):
    name, layers = pushed()
    with pytest.raises(SweepError, match="Could not push"):
        image.publish("x86_64", f"{REGISTRY}/spotsweep:other", LOGIN | {"password": "wrong"})
    with monkeypatch.context() as patch:
        patch.setattr(image, "PACKAGES", (*image.PACKAGES, "spotsweep_flows"))
        (changed,) = (layer for layer in pushed()[1] if layer not in layers)
    assert changed["size"] < 500_000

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
    with host.boot(new=True) as script:
        assert uploaded and "resumes at step" in host.ended(script)
    assert not sweep.pending()
    assert [sweep.trials()[0].weights_sha256] == undisturbed(spec, tmp_path / "calm")
