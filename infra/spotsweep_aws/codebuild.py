"""Running a build in the stack's CodeBuild project, and following it to its end."""

import re
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from botocore.exceptions import ClientError

from spotsweep_aws.account import Aws
from spotsweep_aws.errors import BadSetup, CloudError, code_of, ignoring
from spotsweep_aws.stack import Stack

ENVIRONMENTS = {
    "x86_64": ("LINUX_CONTAINER", "aws/codebuild/amazonlinux-x86_64-standard:5.0"),
    "arm64": ("ARM_CONTAINER", "aws/codebuild/amazonlinux-aarch64-standard:3.0"),
}
LOG_LINES = 20
RECENT_BUILDS = 10
# A Dockerfile's step, as BuildKit and the older builder print it, or a layer that has been pushed.
MILESTONE = re.compile(r"#\d+ \[ ?\d+/\d+\]|step \d+/\d+|\w+: Pushed", re.IGNORECASE)


class NoBuildQuota(BadSetup):
    """CodeBuild will not run a build in this account."""


def run_build(
    aws: Aws, stack: Stack, source: str, architecture: str, variables: dict[str, str], say: Callable[[str], None]
) -> None:
    """Run the buildspec in a zip file, which is given by its key, unless an earlier command has left that running."""
    location = f"{stack.outputs['Bucket']}/{source}"
    project = stack.outputs["Builder"]
    build = _find_running(aws, project, location) or _start(aws, project, location, architecture, variables)
    log = BuildLog(aws)
    phase = None
    while True:
        for line in filter(MILESTONE.match, log.new_lines(build)):
            say(line)
        if build["buildStatus"] != "IN_PROGRESS":
            break
        if build["currentPhase"] != phase:
            phase = build["currentPhase"]
            say(f"CodeBuild: {phase.lower().replace('_', ' ')}.")
        aws.timing.sleep(aws.timing.poll)
        (build,) = aws.client("codebuild").batch_get_builds(ids=[build["id"]])["builds"]
    if build["buildStatus"] != "SUCCEEDED":
        headline = f"The build {build['id']} ended as {build['buildStatus']}."
        raise CloudError("\n".join([headline, *_causes(build), *log.tail]))


class BuildLog:
    """Reads a build's log as it grows, and keeps its last lines."""

    def __init__(self, aws: Aws) -> None:
        self._logs = aws.client("logs")
        self._position: dict[str, str] = {}
        self.tail: deque[str] = deque(maxlen=LOG_LINES)

    def new_lines(self, build: dict[str, Any]) -> Iterator[str]:
        if "streamName" not in (log := build.get("logs", {})):
            return
        stream = {"logGroupName": log["groupName"], "logStreamName": log["streamName"], "startFromHead": True}
        with ignoring("ResourceNotFoundException"):  # The stream is named before it is made.
            while True:
                page = self._logs.get_log_events(**stream, **self._position)
                self._position = {"nextToken": page["nextForwardToken"]}
                if not page["events"]:
                    return
                lines = [event["message"].rstrip() for event in page["events"]]
                self.tail.extend(lines)
                yield from lines


def _find_running(aws: Aws, project: str, location: str) -> dict[str, Any] | None:
    codebuild = aws.client("codebuild")
    newest = codebuild.list_builds_for_project(projectName=project).get("ids", [])[:RECENT_BUILDS]
    builds = codebuild.batch_get_builds(ids=newest)["builds"] if newest else []
    running = [build for build in builds if build["buildStatus"] == "IN_PROGRESS"]
    return next((build for build in running if build["source"]["location"] == location), None)


def _start(aws: Aws, project: str, location: str, architecture: str, variables: dict[str, str]) -> dict[str, Any]:
    environment, image = ENVIRONMENTS[architecture]
    try:
        return aws.client("codebuild").start_build(
            projectName=project,
            sourceLocationOverride=location,
            environmentTypeOverride=environment,
            imageOverride=image,
            environmentVariablesOverride=[{"name": name, "value": value} for name, value in variables.items()],
        )["build"]
    except ClientError as error:
        if code_of(error) != "AccountLimitExceededException":
            raise
        raise NoBuildQuota(
            f"CodeBuild will not build the worker's image: {error.response['Error']['Message']} New accounts often "
            "have a quota of 0. In Service Quotas, under CodeBuild, ask for one concurrently running build in the "
            "Medium environment, or start Docker or Podman on this computer."
        ) from None


def _causes(build: dict[str, Any]) -> Iterator[str]:
    for phase in build.get("phases", []):
        yield from (context["message"] for context in phase.get("contexts", []) if context.get("message"))
