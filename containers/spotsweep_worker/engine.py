"""Building the worker's dependencies with this computer's container engine, and pushing them."""

import io
import shutil
import subprocess
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

import docker
import tenacity
from docker.auth import AuthConfig, resolve_repository_name
from docker.errors import DockerException

from spotsweep.errors import SweepError
from spotsweep_aws.registry import Login
from spotsweep_worker.image import BASE_IMAGE, PLATFORMS, base_image, build_context
from spotsweep_worker.package import as_tar

TIMEOUT_SECONDS = 3600  # The engine is silent while it installs or pushes gigabytes.
PUSH_TRIES = 4


def ability(architecture: str) -> Literal["native", "emulated"] | None:
    """Return how this computer can build for an architecture, or None if it cannot."""
    try:
        own = _connect().version()["Arch"]
    except DockerException:
        return None
    if PLATFORMS[architecture] == f"linux/{own}":
        return "native"
    has_buildx = shutil.which("docker") and subprocess.run(["docker", "buildx"], capture_output=True).returncode == 0
    return "emulated" if has_buildx else None


def build(architecture: str, name: str, say: Callable[[str], None]) -> None:
    """Build the image of the dependencies, and report each of the Dockerfile's steps."""
    platform = PLATFORMS[architecture]
    base = base_image(BASE_IMAGE)
    if ability(architecture) == "emulated":  # As on Apple's processors.
        _cross_build(name, platform, base)
        return
    api = _connect()
    _keep_only_login_for(api, base)
    lines = api.build(
        fileobj=io.BytesIO(as_tar(build_context())),
        custom_context=True,
        tag=name,
        platform=platform,
        buildargs={"BASE_IMAGE": base},
        network_mode="host",
        rm=True,
        decode=True,
    )
    for line in _checked("build", lines):
        if line.get("stream", "").lower().startswith("step "):
            say(line["stream"].strip())


@tenacity.retry(stop=tenacity.stop_after_attempt(PUSH_TRIES), wait=tenacity.wait_fixed(1), reraise=True)
def push(name: str, login: Login, progress: Callable[[int, int], None]) -> None:
    """Push an image, and report the megabytes sent and begun. Another try skips the layers that have arrived."""
    repository, _, tag = name.rpartition(":")
    layers = {}
    for line in _checked("push", _connect().push(repository, tag, auth_config=login, stream=True, decode=True)):
        if line.get("progressDetail", {}).get("total"):
            layers[line["id"]] = line["progressDetail"]
            sent = sum(layer.get("current", 0) for layer in layers.values())
            begun = sum(layer["total"] for layer in layers.values())
            progress(sent // 10**6, begun // 10**6)


def _connect() -> Any:
    return docker.from_env(timeout=TIMEOUT_SECONDS).api


def _keep_only_login_for(api: Any, image: str) -> None:
    """The SDK would ask every credential helper, and one that fails, such as an expired gcloud, would end the build."""
    registry, _ = resolve_repository_name(image)
    try:
        login = api._auth_configs.resolve_authconfig(registry)
    except DockerException:
        login = None
    api._auth_configs = AuthConfig({"auths": {registry: login or {}}})


def _cross_build(name: str, platform: str, base: str) -> None:
    """Build with the `docker` command. Only BuildKit builds for another architecture, and the SDK cannot call it."""
    command = ["docker", "buildx", "build", "--load", f"--platform={platform}", "--provenance=false", "-t", name]
    command += [f"--build-arg=BASE_IMAGE={base}", "-"]
    if subprocess.run(command, input=as_tar(build_context())).returncode:  # It shows its own progress and errors.
        raise SweepError("Could not build the worker's image. With --set cloud.build=codebuild, AWS builds it.")


def _checked(action: str, lines: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Yield the engine's output. It reports a failure as one more line of a successful reply."""
    recent: deque[str] = deque(maxlen=15)
    for line in lines:
        if "error" in line:
            raise SweepError(f"Could not {action} the worker's image: {line['error']}\n{''.join(recent)}".strip())
        recent.append(line.get("stream", ""))
        yield line
