import re
from dataclasses import replace
from importlib.metadata import requires
from types import SimpleNamespace

import pytest
from botocore.stub import Stubber
from docker import APIClient
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from spotsweep.errors import BadInput
from spotsweep.spec.config import Cloud
from spotsweep_aws import codebuild
from spotsweep_aws.account import Aws, Timing
from spotsweep_aws.errors import CloudError
from spotsweep_aws.rehearsal.connect import dummy_session
from spotsweep_aws.stack import Stack
from spotsweep_flows.backends.ec2_image import WorkerImage
from spotsweep_worker import engine, image, package
from spotsweep_worker.boot import user_data
from support import ROOT

STACK = Stack("s", {"Revision": "3", "Repository": "host/s", "Bucket": "b", "Builder": "s-builder"}, {}, {})
FOLDER = ROOT / "containers" / "spotsweep_worker"


def needed_by(requirement, found):
    if (name := canonicalize_name(requirement.name), *requirement.extras) not in found:
        found.add((name, *requirement.extras))
        for each in map(Requirement, requires(name) or []):
            if not each.marker or any(each.marker.evaluate({"extra": extra}) for extra in {"", *requirement.extras}):
                needed_by(each, found)


def test_every_package_of_the_image_is_pinned_and_none_is_prefect_or_mlflow():
    *large, wanted = re.findall(r"RUN \$INSTALL (?:--no-deps )?(.*)", (FOLDER / "Dockerfile").read_text())
    found = set()
    for name in wanted.replace('"', "").split():
        needed_by(Requirement(name), found)
    assert len(large) > 4 and set(" ".join(large).split()) <= {name for name, *_ in found}
    pinned = dict(re.findall(r"^([\w-]+)==(\S+)", (FOLDER / "constraints.txt").read_text(), re.MULTILINE))
    assert {name for name, *_ in found} <= pinned.keys() - {"prefect", "mlflow"}


def test_a_change_to_the_code_leaves_the_dependencies_as_they_are(monkeypatch):
    assert "spotsweep_worker/__main__.py" in package.our_code() and not any(
        "flows" in name for name in package.our_code()
    )
    dependencies, code = image.dependencies_tag("x86_64"), image.content_tag("x86_64")
    assert image.content_tag("x86_64") == code != image.content_tag("arm64")
    monkeypatch.setattr(package, "PACKAGES", package.PACKAGES[1:])
    assert image.dependencies_tag("x86_64") == dependencies and image.content_tag("x86_64") != code


def test_a_missing_engine_cannot_build(monkeypatch, tmp_path):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none.sock")
    assert engine.ability("x86_64") is None


def test_podman_alone_cannot_build_for_another_architecture(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(engine, "_connect", lambda: SimpleNamespace(version=lambda: {"Arch": "arm64"}))
    assert (engine.ability("arm64"), engine.ability("x86_64")) == ("native", None)


def test_a_broken_credential_helper_does_not_stop_a_build(monkeypatch, tmp_path):
    (tmp_path / "config.json").write_text('{"credHelpers": {"gcr.io": "not-installed"}}')
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    api = APIClient(f"unix://{tmp_path}/none.sock", version="1.41")
    with pytest.raises(Exception, match="not-installed"):
        api._set_auth_headers({})
    for base in ("python:3.11", "gcr.io/base"):
        api.reload_config()
        engine._keep_only_login_for(api, base)
        api._set_auth_headers({})


@pytest.mark.parametrize(
    ("build", "ability", "revision", "has_quota", "outcome"),
    [
        ("auto", "native", 3, True, "local"),
        ("auto", "emulated", 3, True, "codebuild"),
        ("auto", None, 3, True, "codebuild"),
        ("codebuild", "native", 3, True, "codebuild"),
        ("local", "emulated", 3, True, "local"),
        ("local", None, 3, True, "no container engine"),
        ("auto", "emulated", 3, False, "local"),
        ("auto", None, 3, False, "no quota"),
        ("auto", "emulated", 2, True, "local"),
        ("auto", None, 2, True, "spotsweep deploy --stack s"),
    ],
)
def test_the_dependencies_are_built_where_they_can_be(build, ability, revision, has_quota, outcome):
    account = SimpleNamespace(engine_ability=lambda _: ability, rents_gpus=True)
    stack = replace(STACK, outputs=STACK.outputs | {"Revision": str(revision)})
    worker_image, built = WorkerImage(account, None, stack, Cloud(build=build), "x86_64"), []

    def in_codebuild():
        if not has_quota:
            raise codebuild.NoBuildQuota("no quota")
        built.append("codebuild")

    worker_image._build_locally, worker_image._build_in_codebuild = lambda: built.append("local"), in_codebuild
    try:
        worker_image._build()
    except (BadInput, CloudError) as error:
        built.append(str(error))
    assert len(built) == 1 and outcome in built[0]


def test_a_build_that_is_running_is_followed_and_its_failure_explained():
    aws, said = Aws(dummy_session(), Timing(poll=0)), []
    log = {"groupName": "group", "streamName": "stream"}
    running = {"id": "s-builder:1", "buildStatus": "IN_PROGRESS", "currentPhase": "BUILD", "logs": log}
    running["source"] = {"type": "S3", "location": "b/source.zip"}
    failed = running | {"buildStatus": "FAILED", "phases": [{"contexts": [{"message": "exit status 1"}]}]}
    with Stubber(aws.client("codebuild")) as builds, Stubber(aws.client("logs")) as logs:
        builds.add_response("list_builds_for_project", {"ids": [running["id"]]})
        for build in (running, failed):
            builds.add_response("batch_get_builds", {"builds": [build]})
        for lines in (["#6 [ 3/12] RUN pip install\n", "#6 0.5 Collecting\n"], [], ["No space left\n"], []):
            events = [{"message": line} for line in lines]
            logs.add_response("get_log_events", {"events": events, "nextForwardToken": "next"})
        with pytest.raises(CloudError, match=r"(?s)FAILED.*exit status 1.*No space left"):
            codebuild.run_build(aws, STACK, "source.zip", "x86_64", {}, said.append)
        assert said == ["#6 [ 3/12] RUN pip install", "CodeBuild: build."]
        builds.add_response("list_builds_for_project", {})
        builds.add_client_error("start_build", "AccountLimitExceededException", "Cannot have more than 0 builds.")
        with pytest.raises(codebuild.NoBuildQuota, match=r"0 builds.*Service Quotas"):
            codebuild.run_build(aws, STACK, "source.zip", "arm64", {}, said.append)


def test_user_data_fits_and_keeps_text_as_text():
    request = SimpleNamespace(deadline=2e9, image="image", offer=SimpleNamespace(gpu=True), volume_gib=31)
    script = user_data("s3://b/sweeps/$(reboot)", "us-east-1", request, 1)
    assert script.startswith("#!/bin/bash\n") and len(script.encode()) < 16 * 1024
    assert "export FOLDER='s3://b/sweeps/$(reboot)'" in script
