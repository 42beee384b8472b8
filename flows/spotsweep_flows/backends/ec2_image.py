"""Getting the worker's image into the stack's repository, with this computer's container engine or with CodeBuild."""

from functools import partial
from typing import Literal

from spotsweep.errors import BadInput
from spotsweep.spec.config import Cloud
from spotsweep_aws import codebuild, registry
from spotsweep_aws.account import Aws
from spotsweep_aws.s3 import S3Store, cache_address
from spotsweep_aws.stack import Stack
from spotsweep_flows.access.accounts import Account
from spotsweep_flows.ui.console import progress_bar, warn
from spotsweep_worker import image
from spotsweep_worker.package import as_zip

BUILD_NOTES = {
    "local": "The worker's dependencies will first be built on this computer, and about 3 GB pushed.",
    "codebuild": "The worker's dependencies will first be built in CodeBuild, for about $0.10.",
}


class WorkerImage:
    """Finds or makes the worker's image for one architecture."""

    def __init__(self, account: Account, aws: Aws, stack: Stack, cloud: Cloud, architecture: str) -> None:
        self._account = account
        self._aws = aws
        self._stack = stack
        self._cloud = cloud
        self._architecture = architecture
        self._dependencies_tag = image.dependencies_tag(architecture)
        self._dependencies_name = f"{stack.outputs['Repository']}:{self._dependencies_tag}"

    def check(self) -> list[str]:
        """Raise if a run could not get the image. Return a note for the user if a build must come first."""
        if self._cloud.image:
            registry.given_image(self._aws, self._stack, self._cloud.image)
            return []
        tags = (image.content_tag(self._architecture), self._dependencies_tag)
        if any(registry.find_image(self._aws, self._stack, tag) for tag in tags):
            return []
        return [BUILD_NOTES[self._builder()]]

    def address(self) -> str:
        """Return the image's address, by digest, after making whatever part of it the repository lacks."""
        if self._cloud.image:
            return registry.given_image(self._aws, self._stack, self._cloud.image)
        tag = image.content_tag(self._architecture)
        return registry.ensure_image(self._aws, self._stack, tag, partial(self._push_code, tag))

    def _push_code(self, tag: str) -> None:
        dependencies = registry.ensure_image(self._aws, self._stack, self._dependencies_tag, self._build)
        self._account.push_code(self._aws, dependencies, tag)

    def _builder(self) -> Literal["local", "codebuild"]:
        wanted = self._cloud.build
        ability = None if wanted == "codebuild" else self._account.engine_ability(self._architecture)
        # Emulation is slow, so it is only for those who ask for it, or have no CodeBuild.
        if ability == "native" or (ability and (wanted == "local" or not self._stack.is_current)):
            return "local"
        if wanted == "local" and self._account.rents_gpus:
            raise BadInput(
                f"cloud.build: no container engine here builds for {self._architecture}. Start Docker, or point "
                "DOCKER_HOST at its socket or Podman's, or remove the setting to let CodeBuild do it."
            )
        if not self._stack.is_current:
            raise BadInput(
                "The worker's image must be built, with Docker or Podman on this computer or else in CodeBuild, which "
                f"this stack lacks. {self._stack.upgrade_advice}"
            )
        return "codebuild"

    def _build(self) -> None:
        if self._builder() == "local":
            self._build_locally()
            return
        try:
            self._build_in_codebuild()
        except codebuild.NoBuildQuota:
            if self._cloud.build == "codebuild" or not self._account.engine_ability(self._architecture):
                raise
            warn("This account has no quota for CodeBuild.")
            self._build_locally()

    def _build_locally(self) -> None:
        from spotsweep_worker import engine

        warn("Building the worker's dependencies on this computer. That is needed once, and pushes about 3 GB.")
        engine.build(self._architecture, self._dependencies_name, warn)
        with progress_bar("Pushing, in MB") as progress:
            engine.push(self._dependencies_name, registry.login(self._aws), progress)

    def _build_in_codebuild(self) -> None:
        warn("Building the worker's dependencies in CodeBuild. That is needed once.")
        sources = S3Store(cache_address(self._stack.outputs["Bucket"], "builds"), self._aws)
        source = sources.ensure(f"{self._dependencies_tag}.zip", lambda: as_zip(image.build_context()))
        variables = {"IMAGE": self._dependencies_name, "BASE_IMAGE": image.base_image(image.BASE_IMAGE_IN_AWS)}
        codebuild.run_build(self._aws, self._stack, source, self._architecture, variables, warn)
