"""The worker's image: an image of its dependencies, which is built once, and a layer of our code on top."""

import gzip
import hashlib
import json
import os
from pathlib import Path
from typing import Any

import httpx
import tenacity

from spotsweep.errors import SweepError
from spotsweep_aws.registry import Login
from spotsweep_worker.package import Files, as_tar, content_hash, our_code

PLATFORMS = {"x86_64": "linux/amd64", "arm64": "linux/arm64"}
BASE_IMAGE = "python:3.11-slim-bookworm"
BASE_IMAGE_IN_AWS = f"public.ecr.aws/docker/library/{BASE_IMAGE}"  # Docker Hub throttles CodeBuild's shared addresses.
# The media type of a manifest, and that of its compressed layers.
LAYER_TYPES = {
    "application/vnd.oci.image.manifest.v1+json": "application/vnd.oci.image.layer.v1.tar+gzip",
    "application/vnd.docker.distribution.manifest.v2+json": "application/vnd.docker.image.rootfs.diff.tar.gzip",
}
INDEX_TYPES = ("application/vnd.oci.image.index.v1+json", "application/vnd.docker.distribution.manifest.list.v2+json")


def base_image(default: str) -> str:
    return os.environ.get("SPOTSWEEP_BASE_IMAGE") or default


def build_context() -> Files:
    """Return the files from which the dependencies are built, here or in CodeBuild."""
    names = ("Dockerfile", "constraints.txt", "buildspec.yml")
    return {name: Path(__file__).with_name(name).read_bytes() for name in names}


def dependencies_tag(architecture: str) -> str:
    """Return a tag that changes whenever the dependencies do. The repository's lifecycle rules go by its prefix."""
    return f"dependencies-{architecture}-{content_hash(build_context(), base_image(BASE_IMAGE))}"


def content_tag(architecture: str) -> str:
    """Return a tag that changes whenever our code or its dependencies do."""
    return f"{architecture}-{content_hash(our_code(), dependencies_tag(architecture))}"


def add_code(dependencies: str, tag: str, login: Login) -> None:
    """Put our code on top of an image in a registry, given by its digest, and tag the result there.

    This takes no container engine, and transfers none of the image's own layers.
    """
    name, _, digest = dependencies.partition("@")
    host, _, repository = name.partition("/")
    auth = (login["username"], login["password"])
    try:
        with httpx.Client(base_url=f"https://{host}/v2/{repository}", auth=auth, timeout=60) as registry:
            _add_layer(registry, digest, as_tar({f"app/{path}": data for path, data in our_code().items()}), tag)
    except httpx.HTTPError as error:
        raise SweepError(f"Could not push the worker's code to {name}: {error}") from None


def _is_temporary(error: BaseException) -> bool:
    if isinstance(error, httpx.HTTPStatusError):
        return error.response.is_server_error or error.response.status_code == httpx.codes.TOO_MANY_REQUESTS
    return isinstance(error, httpx.TransportError)


@tenacity.retry(
    retry=tenacity.retry_if_exception(_is_temporary),
    stop=tenacity.stop_after_attempt(3),
    wait=tenacity.wait_fixed(2),
    reraise=True,
)
def _add_layer(registry: httpx.Client, image: str, layer: bytes, tag: str) -> None:
    media_type, manifest = _get_manifest(registry, image)
    config = registry.get(f"blobs/{manifest['config']['digest']}", follow_redirects=True).raise_for_status().json()
    config["rootfs"]["diff_ids"].append(_digest(layer))
    config["history"].append({"created": config["created"], "created_by": "spotsweep: the worker's code"})
    manifest["config"] |= _put_blob(registry, json.dumps(config).encode())
    compressed = _put_blob(registry, gzip.compress(layer, mtime=0))
    manifest["layers"].append({"mediaType": LAYER_TYPES[media_type], **compressed})
    registry.put(f"manifests/{tag}", json=manifest, headers={"Content-Type": media_type}).raise_for_status()


def _get_manifest(registry: httpx.Client, digest: str) -> tuple[str, dict[str, Any]]:
    """Return an image's media type and manifest. BuildKit may have put it in an index, beside its attestations."""
    accepted = ", ".join([*LAYER_TYPES, *INDEX_TYPES])
    reply = registry.get(f"manifests/{digest}", headers={"Accept": accepted}).raise_for_status()
    media_type = reply.headers["Content-Type"]
    if media_type not in INDEX_TYPES:
        return media_type, reply.json()
    (image,) = (entry for entry in reply.json()["manifests"] if entry["platform"]["os"] == "linux")
    return _get_manifest(registry, image["digest"])


def _put_blob(registry: httpx.Client, data: bytes) -> dict[str, Any]:
    """Upload a blob with the three requests that `docker push` uses, and return its digest and size."""
    binary = {"Content-Type": "application/octet-stream"}
    opened = registry.post("blobs/uploads/").raise_for_status()
    sent = registry.patch(_location(opened), content=data, headers=binary).raise_for_status()
    registry.put(_location(sent).copy_add_param("digest", _digest(data)), headers=binary).raise_for_status()
    return {"digest": _digest(data), "size": len(data)}


def _location(reply: httpx.Response) -> httpx.URL:
    return reply.url.join(reply.headers["Location"])


def _digest(data: bytes) -> str:
    return f"sha256:{hashlib.sha256(data).hexdigest()}"
