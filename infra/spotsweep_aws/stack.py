"""Deploying, finding and removing the CloudFormation stack."""

from collections import Counter
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from botocore.exceptions import ClientError

from spotsweep_aws.account import Aws, as_tags, tags_of
from spotsweep_aws.errors import BadSetup, CloudError

TEMPLATE = Path(__file__).with_name("template.yaml")
REVISION = 2
OUR_PREFIXES = ("sweeps/", "schedules/", "spotsweep-cache/")  # In the bucket.
GPU_TYPES = ["g6.xlarge", "g5.xlarge", "g4dn.xlarge"]  # A new VPC takes the zones that offer most of these.


@dataclass(frozen=True)
class Stack:
    """A deployed CloudFormation stack, which holds the bucket, key, network and roles that sweeps use."""

    name: str
    outputs: dict[str, str]
    parameters: dict[str, str]
    tags: dict[str, str]

    @property
    def url(self) -> str:
        return f"s3://{self.outputs['Bucket']}"

    def check_revision(self) -> None:
        if int(self.outputs.get("Revision", 1)) < REVISION:
            raise BadSetup(f"An earlier spotsweep made the stack. Run `spotsweep deploy --stack {self.name}`.")


def find_stack(aws: Aws, name: str) -> Stack:
    described = _describe(aws, name)
    if not described or not described.get("Outputs"):
        raise BadSetup(f"There is no finished stack {name} in {aws.region}. Run `spotsweep deploy --stack {name}`.")
    _check_is_ours(described)
    outputs = {output["OutputKey"]: output["OutputValue"] for output in described["Outputs"]}
    return Stack(name, outputs, _parameters(described), tags_of(described))


def deploy(aws: Aws, name: str, changes: dict[str, str], tags: dict[str, str]) -> tuple[Stack, bool]:
    """Create or update the stack, and return it with whether anything changed.

    Parameters and tags that are not given stay as they are.
    """
    cloudformation = aws.client("cloudformation")
    described = _wait_until_stable(aws, name)
    if described:
        _check_is_ours(described)
    if described and described["StackStatus"].startswith("ROLLBACK_"):  # A failed creation can only be deleted.
        cloudformation.delete_stack(StackName=name)
        described = _wait_until_stable(aws, name)
    parameters = _new_parameters(aws, described, changes)
    create_or_update = cloudformation.update_stack if described else cloudformation.create_stack
    try:
        create_or_update(
            StackName=name,
            TemplateBody=TEMPLATE.read_text(),
            Parameters=[{"ParameterKey": key, "ParameterValue": value} for key, value in parameters.items()],
            Tags=as_tags(tags_of(described or {}) | tags),
            Capabilities=["CAPABILITY_NAMED_IAM"],
        )
    except ClientError as error:
        if "No updates are to be performed" not in str(error):
            raise
        return find_stack(aws, name), False
    described = _wait_until_stable(aws, name)
    status = described["StackStatus"] if described else None
    if status not in ("CREATE_COMPLETE", "UPDATE_COMPLETE"):
        raise CloudError(f"The stack {name} ended as {status}: {_first_failure(aws, name)}")
    return find_stack(aws, name), True


def destroy(aws: Aws, stack: Stack, *, delete_data: bool) -> None:
    """Delete the stack. Its KMS key always stays, because nothing can list what else has been encrypted with it."""
    _check_policy_is_detached(aws, stack)
    if delete_data:
        _check_no_other_data(aws, stack.outputs["Bucket"])
    aws.client("cloudformation").delete_stack(StackName=stack.name)
    if _wait_until_stable(aws, stack.name):
        raise CloudError(f"The stack {stack.name} could not be deleted: {_first_failure(aws, stack.name)}")
    if delete_data:
        _delete_bucket(aws, stack.outputs["Bucket"])


def offerings(aws: Aws, types: list[str]) -> set[tuple[str, str]]:
    """Return the pairs of instance type and zone that EC2 offers."""
    request = {"LocationType": "availability-zone", "Filters": [{"Name": "instance-type", "Values": types}]}
    found = aws.each("ec2", "describe_instance_type_offerings", "InstanceTypeOfferings", **request)
    return {(offering["InstanceType"], offering["Location"]) for offering in found}


def _new_parameters(aws: Aws, described: dict[str, Any] | None, changes: dict[str, str]) -> dict[str, str]:
    """Apply the changes to an existing stack's parameters, or to those that a new stack starts with."""
    parameters = _parameters(described) if described else {"Zones": ",".join(_best_zones(aws))}
    parameters |= changes
    if changes.get("SubnetIds"):
        parameters |= {"Network": "existing", "VpcId": _vpc_of(aws, changes["SubnetIds"].split(","))}
    if parameters.get("Network") == "private" and len(set(parameters["Zones"].split(","))) < 3:
        raise BadSetup(f"A private network needs three zones, and {aws.region} has fewer. Use --subnets.")
    return parameters


def _check_policy_is_detached(aws: Aws, stack: Stack) -> None:
    holders = aws.client("iam").list_entities_for_policy(PolicyArn=stack.outputs["RunnerPolicy"])
    names = set()
    for kind in ("User", "Group", "Role"):
        names |= {holder[f"{kind}Name"] for holder in holders[f"Policy{kind}s"]}
    own_role = stack.outputs.get("RunRole", "").rpartition("/")[2]
    if others := names - {own_role}:
        raise BadSetup(f"IAM keeps a policy that is in use. Detach the runner policy from {', '.join(sorted(others))}.")


def _check_no_other_data(aws: Aws, bucket: str) -> None:
    top = aws.each("s3", "list_objects_v2", "[CommonPrefixes[].Prefix, Contents[].Key][]", Bucket=bucket, Delimiter="/")
    if others := sorted(set(top) - set(OUR_PREFIXES)):
        raise BadSetup(
            f"--delete-data: s3://{bucket} also holds {', '.join(others[:5])}, which spotsweep did not write. "
            "Move or delete that first, or leave --delete-data out."
        )


def _delete_bucket(aws: Aws, bucket: str) -> None:
    s3 = aws.client("s3")
    for prefix in OUR_PREFIXES:
        while objects := s3.list_objects_v2(Bucket=bucket, Prefix=prefix).get("Contents"):
            keys = [{"Key": entry["Key"]} for entry in objects]
            reply = s3.delete_objects(Bucket=bucket, Delete={"Objects": keys})
            if errors := reply.get("Errors"):
                raise CloudError(f"The bucket {bucket} could not be emptied: {errors[0]['Message']}")
    s3.delete_bucket(Bucket=bucket)


def _describe(aws: Aws, name: str) -> dict[str, Any] | None:
    try:
        (described,) = aws.client("cloudformation").describe_stacks(StackName=name)["Stacks"]
    except ClientError as error:
        if "does not exist" in str(error):
            return None
        raise
    return described


def _check_is_ours(described: dict[str, Any]) -> None:
    if not described.get("Description", "").startswith("spotsweep"):
        raise BadSetup(f"The stack {described['StackName']} was not made by spotsweep. Choose another name.")


def _wait_until_stable(aws: Aws, name: str) -> dict[str, Any] | None:
    while (described := _describe(aws, name)) and described["StackStatus"].endswith("_IN_PROGRESS"):
        if described["StackStatus"] == "REVIEW_IN_PROGRESS":
            raise BadSetup(f"The stack {name} waits for a change set. Execute or delete it in the console.")
        aws.timing.sleep(aws.timing.poll)
    return described


def _parameters(described: dict[str, Any]) -> dict[str, str]:
    return {entry["ParameterKey"]: entry["ParameterValue"] for entry in described.get("Parameters", [])}


def _first_failure(aws: Aws, name: str) -> str:
    """Return the latest operation's first failure, from which the others follow. Events come newest first."""
    cause = "see its events in the CloudFormation console"
    for event in aws.each("cloudformation", "describe_stack_events", "StackEvents", StackName=name):
        reason = event.get("ResourceStatusReason", "")
        if reason == "User Initiated":
            break
        if event["ResourceStatus"].endswith("_FAILED"):
            cause = f"{event['LogicalResourceId']}: {reason}"
    return cause


def _best_zones(aws: Aws) -> list[str]:
    """Return the three zones that offer most of the GPU types. A region with fewer zones has some repeated."""
    standard = [{"Name": "zone-type", "Values": ["availability-zone"]}]
    described = aws.client("ec2").describe_availability_zones(Filters=standard)["AvailabilityZones"]
    zones = [zone["ZoneName"] for zone in described]
    offered = Counter(zone for _, zone in offerings(aws, GPU_TYPES))
    zones.sort(key=lambda zone: (-offered[zone], zone))
    return list(islice(cycle(zones), 3))


def _vpc_of(aws: Aws, subnets: list[str]) -> str:
    vpcs = set(aws.each("ec2", "describe_subnets", "Subnets[].VpcId", SubnetIds=subnets))
    if len(vpcs) != 1:
        raise BadSetup(f"--subnets: they lie in {len(vpcs)} VPCs. Give subnets of one.")
    return vpcs.pop()
