"""The stack's ECR repository."""

import base64
from collections.abc import Callable

from spotsweep_aws.account import Aws
from spotsweep_aws.errors import BadSetup, ignoring
from spotsweep_aws.stack import Stack

Login = dict[str, str]  # A user name and a password.


def find_image(aws: Aws, stack: Stack, version: str) -> str | None:
    """Return the address, by digest, of the image with this tag or digest, or None if the repository lacks it."""
    repository = stack.outputs["Repository"]
    key = "imageDigest" if version.startswith("sha256:") else "imageTag"
    name = repository.partition("/")[2]
    with ignoring("ImageNotFoundException"):
        reply = aws.client("ecr").describe_images(repositoryName=name, imageIds=[{key: version}])
        return f"{repository}@{reply['imageDetails'][0]['imageDigest']}"
    return None


def given_image(aws: Aws, stack: Stack, name: str) -> str:
    """Return the address of `cloud.image`, which is a tag or a digest, with or without the repository before it."""
    version = name.removeprefix(stack.outputs["Repository"]).lstrip(":@")
    if found := find_image(aws, stack, version):
        return found
    raise BadSetup(f"cloud.image: {name} is not in {stack.outputs['Repository']}. `spotsweep push` puts one there.")


def ensure_image(aws: Aws, stack: Stack, tag: str, publish: Callable[[], None]) -> str:
    """Return the address of the image with this tag, publishing it first if the repository lacks it."""
    if found := find_image(aws, stack, tag):
        return found
    try:
        publish()
    except Exception:
        if not find_image(aws, stack, tag):  # Otherwise another controller pushed the same contents first.
            raise
    return given_image(aws, stack, tag)


def login(aws: Aws) -> Login:
    token = aws.client("ecr").get_authorization_token()["authorizationData"][0]["authorizationToken"]
    user, _, password = base64.b64decode(token).decode().partition(":")
    return {"username": user, "password": password}
