"""`deploy`, `push`, `reap` and `destroy`: managing the AWS stack."""

import re
from typing import Annotated, Literal

from cyclopts import Parameter

from spotsweep.errors import BadInput
from spotsweep.spec.config import STACK_NAME
from spotsweep.spec.load import load
from spotsweep_aws import kept
from spotsweep_aws import stack as stacks
from spotsweep_aws.account import Aws
from spotsweep_aws.ec2 import reaper
from spotsweep_aws.ec2.offers import instance_types
from spotsweep_aws.ec2.volumes import volumes_of
from spotsweep_flows.backends.ec2_image import WorkerImage
from spotsweep_flows.backends.registry import get_backend
from spotsweep_flows.commands.options import AccountName, Overrides, Region, StackName, SweepFile
from spotsweep_flows.ui.console import say

Tags = Annotated[tuple[str, ...], Parameter(help="Tag everything in the stack, as key=value. Repeatable.")]
Network = Annotated[
    Literal["public", "private"] | None,
    Parameter(help="The kind of VPC to make. A private one has no internet, and costs about $44 a month."),
]
Subnets = Annotated[str | None, Parameter(help="Your own subnet IDs, separated by commas, in place of a new VPC.")]


def deploy(
    *,
    on: AccountName = "aws",
    stack: StackName = "spotsweep",
    region: Region = None,
    tag: Tags = (),
    network: Network = None,
    subnets: Subnets = None,
    permissions_boundary: Annotated[str | None, Parameter(help="The ARN of a policy that bounds every role.")] = None,
    data_bucket: Annotated[str | None, Parameter(help="Another bucket that runners may read images from.")] = None,
    database_port: Annotated[str | None, Parameter(help="The port on which workers may reach search.storage.")] = None,
    deploy_subject: Annotated[str | None, Parameter(help="The GitHub OIDC subject that may deploy.")] = None,
    run_subject: Annotated[str | None, Parameter(help="The GitHub OIDC subject that may run sweeps.")] = None,
    oidc_provider: Annotated[
        str | None, Parameter(help="The ARN of GitHub's provider. By default, the account's.")
    ] = None,
    print_template: Annotated[bool, Parameter(help="Print the template, and change nothing.")] = False,
) -> None:
    options = {
        "Network": network,
        "SubnetIds": subnets and subnets.replace(" ", ""),
        "PermissionsBoundary": permissions_boundary,
        "DataBucket": data_bucket,
        "DatabasePort": database_port,
        "DeploySubject": deploy_subject,
        "RunSubject": run_subject,
        "OidcProviderArn": oidc_provider,
    }
    if print_template:
        print(stacks.TEMPLATE.read_text(), end="")
        return
    if not re.match(STACK_NAME, stack):
        raise BadInput(f"--stack {stack}: use a letter, then up to 39 letters, digits and hyphens.")
    tags = _parse_tags(tag)
    if network and subnets is not None:
        raise BadInput("--network makes a VPC, and --subnets uses yours. Give one of them.")
    parameters = {key: value for key, value in options.items() if value is not None}
    with get_backend(on).account.connect(region) as aws:
        say(f"Deploying {stack} in {aws.region}. That can take a few minutes.")
        deployed, has_changed = stacks.deploy(aws, stack, parameters, tags)
    say("Deployed." if has_changed else "Nothing has changed.")
    for key in ("Bucket", "RunnerPolicy", "RunRole", "DeployRole"):
        if key in deployed.outputs:
            say(f"{key}: {deployed.outputs[key]}")


def _parse_tags(assignments: tuple[str, ...]) -> dict[str, str]:
    for assignment in assignments:
        if "=" not in assignment:
            raise BadInput(f"--tag {assignment}: write it as key=value.")
    return dict(assignment.split("=", 1) for assignment in assignments)


def push(spec: SweepFile, /, *, on: AccountName = "aws", overrides: Overrides = ()) -> None:
    cloud = load(spec, overrides).config.cloud
    account = get_backend(on).account
    with account.connect_to_stack(cloud.region, cloud.stack) as (aws, stack):
        architecture = instance_types(aws, cloud.instance_types)[0].architecture
        say(WorkerImage(account, aws, stack, cloud, architecture).address())


def reap(*, on: AccountName = "aws", stack: StackName = "spotsweep", region: Region = None) -> None:
    with get_backend(on).account.connect_to_stack(region, stack) as (aws, found):
        removed = reaper.reap(aws, found)
    say("\n".join(f"Removed {resource}." for resource in removed) or "Nothing is past its deadline.")


def destroy(
    *,
    on: AccountName = "aws",
    stack: StackName = "spotsweep",
    region: Region = None,
    delete_data: Annotated[bool, Parameter(help="Also delete the bucket, with all its sweeps.")] = False,
    bucket: Annotated[str | None, Parameter(help="With --delete-data, which removed stack's bucket to delete.")] = None,
) -> None:
    if bucket and not delete_data:
        raise BadInput("--bucket says which bucket --delete-data is to delete. Add that, or leave --bucket out.")
    with get_backend(on).account.connect(region, stack) as aws:
        found = stacks.existing_stack(aws, stack)
        if found and not bucket:
            _remove_sweeps_resources(aws, found, on)
            stacks.destroy(aws, found, delete_data=delete_data)
            _say_what_is_kept(aws, found, delete_data)
        elif delete_data:
            _delete_kept_bucket(aws, stack, bucket, in_use=found.outputs.get("Bucket") if found else None)
        else:
            raise BadInput(f"There is no stack {stack} in {aws.region}. --delete-data deletes a bucket that it left.")


def _remove_sweeps_resources(aws: Aws, stack: stacks.Stack, on: str) -> None:
    """Remove what sweeps have made outside CloudFormation. Raise if any of it is still in use."""
    states = {instance["InstanceId"]: instance["State"]["Name"] for instance in reaper.instances(aws, stack)}
    if running := [name for name, state in states.items() if state != "shutting-down"]:
        raise BadInput(f"{running[0]} is still running. `spotsweep list --on {on}` shows what to cancel.")
    if states:
        raise BadInput(f"{', '.join(states)} has yet to finish shutting down. Try again in a few minutes.")
    reaper.stop_functions(aws, stack)
    reaper.reap(aws, stack, all_volumes=True)
    if volumes := volumes_of(aws, stack):
        raise BadInput(f"EC2 has not yet deleted these volumes: {', '.join(volumes)}. Try again in a minute.")


def _say_what_is_kept(aws: Aws, stack: stacks.Stack, delete_data: bool) -> None:
    if not stack.outputs:
        say(f"Removed {stack.name}.")
    elif delete_data:
        say(f"Removed {stack.name} and its bucket. {_key_advice(aws, stack.outputs['Key'])}")
    else:
        say(f"Removed {stack.name}. Its bucket, {stack.outputs['Bucket']}, and its key ($1 to $3 a month) are kept.")


def _delete_kept_bucket(aws: Aws, stack: str, wanted: str | None, in_use: str | None) -> None:
    keys: dict[str, str] = {}  # By bucket.
    for found in kept.find_kept(aws, stack):
        keys |= {bucket: found.key for bucket in found.buckets if bucket != in_use}
    if not keys:
        raise BadInput(f"--delete-data: no removed stack {stack} has left a bucket in {aws.region}.")
    bucket = wanted or next(iter(keys))
    if bucket not in keys or (len(keys) > 1 and not wanted):
        raise BadInput(f"--delete-data: stacks called {stack} have left {', '.join(keys)}. Name one with --bucket.")
    kept.delete_bucket(aws, bucket)
    say(f"Removed {bucket}." if in_use else f"Removed {bucket}. {_key_advice(aws, keys[bucket])}")


def _key_advice(aws: Aws, key: str) -> str:
    return (
        "Its key ($1 to $3 a month) is kept, because whatever else it encrypts could not be read without it: "
        "snapshots, say, an earlier stack's bucket, or models that runs on AWS sent to MLflow's S3 store. "
        f"Once nothing needs it, run:\n  aws kms schedule-key-deletion --region {aws.region} --key-id {key}"
    )
