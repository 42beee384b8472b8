"""Deploying, finding and removing the CloudFormation stack."""

from collections import Counter
from dataclasses import dataclass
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
    _refuse_a_stranger(described)
    outputs = {each["OutputKey"]: each["OutputValue"] for each in described["Outputs"]}
    return Stack(name, outputs, _parameters(described), tags_of(described))


def deploy(aws: Aws, name: str, changes: dict[str, str], tags: dict[str, str]) -> tuple[Stack, bool]:
    """Create or update. Parameters and tags that are not given stay as they are. True if anything changed."""
    cloudformation, described = aws.client("cloudformation"), _settled(aws, name)
    if described:
        _refuse_a_stranger(described)
    if described and described["StackStatus"].startswith("ROLLBACK_"):  # A failed creation can only be deleted.
        cloudformation.delete_stack(StackName=name)
        described = _settled(aws, name)
    parameters = (_parameters(described) if described else {"Zones": ",".join(_best_zones(aws))}) | changes
    if changes.get("SubnetIds"):
        parameters |= {"Network": "existing", "VpcId": _vpc_of(aws, changes["SubnetIds"].split(","))}
    if parameters.get("Network") == "private" and len(set(parameters["Zones"].split(","))) < 3:
        raise BadSetup(f"A private network needs three zones, and {aws.region} has fewer. Use --subnets.")
    try:
        (cloudformation.update_stack if described else cloudformation.create_stack)(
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
    if (status := (_settled(aws, name) or {}).get("StackStatus")) not in ("CREATE_COMPLETE", "UPDATE_COMPLETE"):
        raise CloudError(f"The stack {name} ended as {status}: {_first_failure(aws, name)}")
    return find_stack(aws, name), True


def destroy(aws: Aws, stack: Stack, *, delete_data: bool) -> None:
    """The key always stays, because nothing can list what else has been encrypted with it."""
    holders = aws.client("iam").list_entities_for_policy(PolicyArn=stack.outputs["RunnerPolicy"])
    names = [each[f"{kind}Name"] for kind in ("User", "Group", "Role") for each in holders[f"Policy{kind}s"]]
    if others := set(names) - {stack.outputs.get("RunRole", "").rpartition("/")[2]}:
        raise BadSetup(f"IAM keeps a policy that is in use. Detach the runner policy from {', '.join(sorted(others))}.")
    if delete_data:
        _refuse_other_data(aws, stack.outputs["Bucket"])
    aws.client("cloudformation").delete_stack(StackName=stack.name)
    if _settled(aws, stack.name):
        raise CloudError(f"The stack {stack.name} could not be deleted: {_first_failure(aws, stack.name)}")
    if delete_data:
        _delete_bucket(aws, stack.outputs["Bucket"])


def _refuse_other_data(aws: Aws, bucket: str) -> None:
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
            reply = s3.delete_objects(Bucket=bucket, Delete={"Objects": [{"Key": each["Key"]} for each in objects]})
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


def _refuse_a_stranger(described: dict[str, Any]) -> None:
    if not described.get("Description", "").startswith("spotsweep"):
        raise BadSetup(f"The stack {described['StackName']} was not made by spotsweep. Choose another name.")


def _settled(aws: Aws, name: str) -> dict[str, Any] | None:
    while (described := _describe(aws, name)) and described["StackStatus"].endswith("_IN_PROGRESS"):
        if described["StackStatus"] == "REVIEW_IN_PROGRESS":
            raise BadSetup(f"The stack {name} waits for a change set. Execute or delete it in the console.")
        aws.timing.sleep(aws.timing.poll)
    return described


def _parameters(described: dict[str, Any]) -> dict[str, str]:
    return {each["ParameterKey"]: each["ParameterValue"] for each in described.get("Parameters", [])}


def _first_failure(aws: Aws, name: str) -> str:
    """Of the latest operation. Events come newest first, and later failures only follow from the first."""
    cause = "see its events in the CloudFormation console"
    for event in aws.each("cloudformation", "describe_stack_events", "StackEvents", StackName=name):
        reason = event.get("ResourceStatusReason", "")
        if reason == "User Initiated":
            break
        if event["ResourceStatus"].endswith("_FAILED"):
            cause = f"{event['LogicalResourceId']}: {reason}"
    return cause


def _best_zones(aws: Aws) -> list[str]:
    standard = [{"Name": "zone-type", "Values": ["availability-zone"]}]
    described = aws.client("ec2").describe_availability_zones(Filters=standard)["AvailabilityZones"]
    zones = [each["ZoneName"] for each in described]
    offered = Counter(zone for _, zone in offerings(aws, GPU_TYPES))
    return (sorted(zones, key=lambda zone: (-offered[zone], zone)) * 3)[:3]


def offerings(aws: Aws, types: list[str]) -> set[tuple[str, str]]:
    """The pairs of instance type and zone that exist."""
    request = {"LocationType": "availability-zone", "Filters": [{"Name": "instance-type", "Values": types}]}
    found = aws.each("ec2", "describe_instance_type_offerings", "InstanceTypeOfferings", **request)
    return {(each["InstanceType"], each["Location"]) for each in found}


def _vpc_of(aws: Aws, subnets: list[str]) -> str:
    if len(vpcs := set(aws.each("ec2", "describe_subnets", "Subnets[].VpcId", SubnetIds=subnets))) != 1:
        raise BadSetup(f"--subnets: they lie in {len(vpcs)} VPCs. Give subnets of one.")
    return vpcs.pop()
