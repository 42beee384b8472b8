"""`deploy`, `push`, `reap` and `destroy`."""

import re
from collections.abc import Sequence
from pathlib import Path

from spotsweep.errors import BadInput
from spotsweep.spec.config import STACK_NAME
from spotsweep.spec.load import load
from spotsweep_aws import reaper
from spotsweep_aws import stack as stacks
from spotsweep_aws.offers import instance_types
from spotsweep_aws.stack import TEMPLATE as TEMPLATE
from spotsweep_aws.volumes import volumes_of
from spotsweep_flows.cloud import worker_image
from spotsweep_flows.display import say
from spotsweep_flows.places import On, account


def deploy(on: On, name: str, region: str | None, parameters: dict[str, str], tags: Sequence[str]) -> None:
    if not re.match(STACK_NAME, name):
        raise BadInput("--stack: use a letter, then up to 39 letters, digits and hyphens.")
    if wrong := [tag for tag in tags if "=" not in tag]:
        raise BadInput(f"--tag {wrong[0]}: write it as key=value.")
    if "Network" in parameters and "SubnetIds" in parameters:
        raise BadInput("--network makes a VPC, and --subnets uses yours. Give one of them.")
    with account(on, region) as aws:
        say(f"Deploying {name} in {aws.region}. That can take a few minutes.")
        stack, has_changed = stacks.deploy(aws, name, parameters, dict(tag.split("=", 1) for tag in tags))
    say("Deployed." if has_changed else "Nothing has changed.")
    for key in ("Bucket", "RunnerPolicy", "RunRole", "DeployRole"):
        if key in stack.outputs:
            say(f"{key}: {stack.outputs[key]}")


def push(spec: Path, on: On) -> None:
    cloud = load(spec).config.cloud
    with account(on, cloud.region, cloud.stack) as aws:
        say(
            worker_image(aws, stacks.find_stack(aws, cloud.stack), cloud, instance_types(aws, cloud.instance_types), on)
        )


def reap(on: On, name: str, region: str | None) -> None:
    with account(on, region, name) as aws:
        removed = reaper.reap(aws, stacks.find_stack(aws, name))
    say("\n".join(f"Removed {each}." for each in removed) or "Nothing is past its deadline.")


def destroy(on: On, name: str, region: str | None, delete_data: bool) -> None:
    with account(on, region, name) as aws:
        stack = stacks.find_stack(aws, name)
        if running := reaper.instances(aws, stack):
            raise BadInput(
                f"{running[0]['InstanceId']} is still running. `spotsweep list --on {on}` shows what to cancel."
            )
        reaper.reap(aws, stack, all_volumes=True)
        if left := volumes_of(aws, stack):
            raise BadInput(f"EC2 has not yet let go of {', '.join(left)}. Try again in a minute.")
        stacks.destroy(aws, stack, delete_data=delete_data)
    kept = f"Its bucket, {stack.outputs['Bucket']}, and its key ($1 a month) are kept."
    say(f"Removed {name}. {'Its key will be deleted in 7 days.' if delete_data else kept}")
