"""Images and builds in the rehearsal. moto has no registry and builds nothing, and a rehearsal needs no Docker."""

import json
from typing import Any

from spotsweep_aws.account import Aws


def put_manifest(aws: Aws, name: str) -> None:
    """Register an empty image instead of pushing one."""
    repository, _, tag = name.partition("/")[2].partition(":")
    manifest = {
        "schemaVersion": 2,
        "mediaType": "application/vnd.oci.image.manifest.v1+json",
        "layers": [{"digest": tag, "size": 0}],
        "config": {"size": 0},
    }
    aws.client("ecr").put_image(repositoryName=repository, imageTag=tag, imageManifest=json.dumps(manifest))


def finish_build(aws: Aws, request: dict[str, Any]) -> dict[str, Any]:
    """Do at once what a StartBuild request would lead to, and describe the finished build."""
    bucket, _, key = request["sourceLocationOverride"].partition("/")
    aws.client("s3").head_object(Bucket=bucket, Key=key)
    variables = {variable["name"]: variable["value"] for variable in request["environmentVariablesOverride"]}
    put_manifest(aws, variables["IMAGE"])
    return {"id": f"{request['projectName']}:rehearsal", "buildStatus": "SUCCEEDED"}
