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
    """Return the build context as a tar file, which is the same whether the code comes from a wheel or a checkout."""
    contents = {name: Path(__file__).with_name(name) for name in ("Dockerfile", "constraints.txt")}
    for package in PACKAGES:
        root = Path(str(files(package)))
        contents |= {f"app/{package}/{path.relative_to(root).as_posix()}": path for path in root.rglob("*.py")}
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for name in sorted(contents):
            data = contents[name].read_bytes()
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    return archive.getvalue()


def content_tag(architecture: str) -> str:
    """Return a tag that changes whenever the build's inputs do."""
    inputs = context() + repr(_build_arguments()).encode()
    return f"{architecture}-{hashlib.sha256(inputs).hexdigest()[:20]}"


def engine() -> Any:
    """Connect to the container engine, and return its low-level API client."""
    try:
        return docker.from_env(timeout=TIMEOUT_SECONDS).api
    except DockerException:
        raise BadInput(
            "The worker's image must be built, and no container engine answers. Start Docker, or point DOCKER_HOST "
            "at its socket or Podman's, or set cloud.image to an image that `spotsweep push` made elsewhere."
        ) from None


def publish(architecture: str, name: str, login: dict[str, str]) -> None:
    """Build the worker's image for an architecture, and push it as `name`."""
    api = engine()
    platform = PLATFORMS[architecture]
    if platform == f"linux/{api.version()['Arch']}":
        _build(api, name, platform)
    else:  # As on Apple's processors.
        _cross_build(name, platform)
    repository, _, tag = name.rpartition(":")
    _follow("push", api.push(repository, tag, auth_config=login, stream=True, decode=True))


def _build_arguments() -> dict[str, str]:
    base_image = os.environ.get("SPOTSWEEP_BASE_IMAGE")
    return {"BASE_IMAGE": base_image} if base_image else {}


def _build(api: Any, name: str, platform: str) -> None:
    lines = api.build(
        fileobj=io.BytesIO(context()),
        custom_context=True,
        tag=name,
        platform=platform,
        buildargs=_build_arguments(),
        network_mode="host",
        rm=True,
        decode=True,
    )
    _follow("build", lines)


def _cross_build(name: str, platform: str) -> None:
    """Build with the `docker` command. Only BuildKit builds for another architecture, and the SDK cannot call it."""
    command = ["docker", "buildx", "build", "--load", f"--platform={platform}", "--provenance=false", "-t", name]
    command += [f"--build-arg={key}={value}" for key, value in _build_arguments().items()]
    built = subprocess.run([*command, "-"], input=context(), capture_output=True)
    if built.returncode:
        raise SweepError(f"Could not build the worker's image:\n{built.stderr.decode()[-2000:]}")


def _follow(action: str, lines: Iterable[dict[str, Any]]) -> None:
    """Read the engine's output to its end. It reports a failure as one more line of a successful reply."""
    recent: deque[str] = deque(maxlen=15)
    for line in lines:
        if "error" in line:
            raise SweepError(f"Could not {action} the worker's image: {line['error']}\n{''.join(recent)}".strip())
        recent.append(line.get("stream", ""))
