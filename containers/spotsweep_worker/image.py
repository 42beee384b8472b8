"""Building the worker's image from the installed packages, and pushing it."""

import hashlib
import io
import os
import subprocess
import tarfile
from collections import deque
from collections.abc import Iterable
from importlib.resources import files
from pathlib import Path
from typing import Any

import docker
from docker.errors import DockerException

from spotsweep.errors import BadInput, SweepError

PACKAGES = ("spotsweep", "spotsweep_aws", "spotsweep_worker")
PLATFORMS = {"x86_64": "linux/amd64", "arm64": "linux/arm64"}
TIMEOUT_SECONDS = 3600  # The engine is silent while it installs or pushes gigabytes.


def context() -> bytes:
    """A tar file that depends on the contents alone, whether they come from a wheel or a checkout."""
    contents = {name: Path(__file__).with_name(name) for name in ("Dockerfile", "constraints.txt")}
    for package in PACKAGES:
        root = Path(str(files(package)))
        contents |= {f"app/{package}/{path.relative_to(root).as_posix()}": path for path in root.rglob("*.py")}
    with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w") as tar:
        for name in sorted(contents):
            member, data = tarfile.TarInfo(name), contents[name].read_bytes()
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    return archive.getvalue()


def _build_arguments() -> dict[str, str]:
    return {"BASE_IMAGE": base} if (base := os.environ.get("SPOTSWEEP_BASE_IMAGE")) else {}


def content_tag(architecture: str) -> str:
    return f"{architecture}-{hashlib.sha256(context() + repr(_build_arguments()).encode()).hexdigest()[:20]}"


def engine() -> Any:
    try:
        return docker.from_env(timeout=TIMEOUT_SECONDS).api
    except DockerException:
        raise BadInput(
            "The worker's image must be built, and no container engine answers. Start Docker, or point DOCKER_HOST "
            "at its socket or Podman's, or set cloud.image to an image that `spotsweep push` made elsewhere."
        ) from None


def publish(architecture: str, name: str, login: dict[str, str]) -> None:
    api, (repository, _, tag) = engine(), name.rpartition(":")
    platform, arguments = PLATFORMS[architecture], _build_arguments()
    if platform == f"linux/{api.version()['Arch']}":
        options = {"custom_context": True, "buildargs": arguments, "network_mode": "host", "rm": True, "decode": True}
        _follow("build", api.build(fileobj=io.BytesIO(context()), tag=name, platform=platform, **options))
    else:  # As on Apple's processors. Only BuildKit builds for another architecture, and the SDK cannot call it.
        command = ["docker", "buildx", "build", "--load", f"--platform={platform}", "--provenance=false", "-t", name]
        command += [f"--build-arg={key}={value}" for key, value in arguments.items()]
        built = subprocess.run([*command, "-"], input=context(), capture_output=True)
        if built.returncode:
            raise SweepError(f"Could not build the worker's image:\n{built.stderr.decode()[-2000:]}")
    _follow("push", api.push(repository, tag, auth_config=login, stream=True, decode=True))


def _follow(action: str, lines: Iterable[dict[str, Any]]) -> None:
    """The engine reports a failure as one more line of a successful reply."""
    recent: deque[str] = deque(maxlen=15)
    for line in lines:
        if "error" in line:
            raise SweepError(f"Could not {action} the worker's image: {line['error']}\n{''.join(recent)}".strip())
        recent.append(line.get("stream", ""))
