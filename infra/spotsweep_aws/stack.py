"""Deploying, finding and removing the CloudFormation stack."""

from collections import Counter
from dataclasses import dataclass, replace
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from botocore.exceptions import ClientError

from spotsweep_aws import kept
from spotsweep_aws.account import Aws, as_tags, tags_of
from spotsweep_aws.change_sets import changes_beyond_ci
from spotsweep_aws.errors import BadSetup, CloudError, ignoring

TEMPLATE = Path(__file__).with_name("template.yaml")
REVISION = 3
OLDEST_REVISION = 2  # Sweeps run on it too, without CodeBuild and the function.
MORE_ZONES = ("ZoneD", "ZoneE", "ZoneF")  # The parameters for the zones after the first three.
GPU_TYPES = ["g6.xlarge", "g5.xlarge", "g4dn.xlarge"]  # A new VPC takes first the zones that offer most of these.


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

    @property
    def revision(self) -> int:
        return int(self.outputs.get("Revision", 1))

    @property
    def is_current(self) -> bool:
        return self.revision >= REVISION

    @property
    def upgrade_advice(self) -> str:
        return f"An earlier spotsweep made the stack. As an administrator, run `spotsweep deploy --stack {self.name}`."

    def check_revision(self) -> None:
        if self.revision < OLDEST_REVISION:
            raise BadSetup(self.upgrade_advice)


def find_stack(aws: Aws, name: str) -> Stack:
    stack = existing_stack(aws, name)
    if not stack or not stack.outputs:
        raise BadSetup(f"There is no finished stack {name} in {aws.region}. Run `spotsweep deploy --stack {name}`.")
    return stack


def existing_stack(aws: Aws, name: str) -> Stack | None:
    """Return the stack in whatever state it is. One that could not be created has no outputs."""
    described = _describe(aws, name)
    return _as_stack(described) if described else None


def deploy(aws: Aws, name: str, changes: dict[str, str], tags: dict[str, str]) -> tuple[Stack, bool]:
    """Create or update the stack, and return it with whether anything changed.

    Parameters and tags that are not given stay as they are.
    """
    cloudformation = aws.client("cloudformation")
    existing = _make_deployable(aws, name)
    parameters = _new_parameters(aws, name, existing, changes)
    request = {
        "StackName": name,
        "TemplateBody": TEMPLATE.read_text(),
        "Parameters": [{"ParameterKey": key, "ParameterValue": value} for key, value in parameters.items()],
        "Tags": as_tags((existing.tags if existing else {}) | tags),
        "Capabilities": ["CAPABILITY_NAMED_IAM"],
    }
    if existing and _is_ci(aws, existing):
        _check_ci_can_update(aws, existing, request)
    create_or_update = cloudformation.update_stack if existing else cloudformation.create_stack
    try:
        create_or_update(**request)
    except ClientError as error:
        if "No updates are to be performed" not in str(error):
            raise
        return find_stack(aws, name), False
    _wait_for_status(aws, name, "CREATE_COMPLETE", "UPDATE_COMPLETE")
    if not existing and "KeptKey" in parameters:
        kept.set_rotation(aws, parameters["KeptKey"], rotates=True)
    return find_stack(aws, name), True


def destroy(aws: Aws, stack: Stack, *, delete_data: bool) -> None:
    """Delete the stack. Its KMS key always stays, because nothing can list what else has been encrypted with it."""
    if stack.outputs:
        _prepare_removal(aws, stack, delete_data)
    aws.client("cloudformation").delete_stack(StackName=stack.name)
    if _wait_until_stable(aws, stack.name):
        raise CloudError(f"The stack {stack.name} could not be deleted: {_first_failure(aws, stack.name)}")
    if stack.outputs:
        kept.set_rotation(aws, stack.outputs["Key"], rotates=False)
    if stack.outputs and delete_data:
        kept.delete_bucket(aws, stack.outputs["Bucket"])


def offerings(aws: Aws, types: list[str]) -> set[tuple[str, str]]:
    """Return the pairs of instance type and zone that EC2 offers."""
    request = {"LocationType": "availability-zone", "Filters": [{"Name": "instance-type", "Values": types}]}
    found = aws.each("ec2", "describe_instance_type_offerings", "InstanceTypeOfferings", **request)
    return {(offering["InstanceType"], offering["Location"]) for offering in found}


def _make_deployable(aws: Aws, name: str) -> Stack | None:
    """Bring the stack out of any state in which it cannot be updated, and return it if it then exists."""
    described = _wait_until_stable(aws, name)
    if not described:
        return None
    stack = _as_stack(described)
    status = described["StackStatus"]
    if status == "DELETE_FAILED":
        raise BadSetup(f"The stack {name} is half deleted. Run `spotsweep destroy --stack {name}` again first.")
    if status.startswith("ROLLBACK_"):  # A failed creation can only be deleted.
        destroy(aws, replace(stack, outputs={}), delete_data=False)
        return None
    if status == "UPDATE_ROLLBACK_FAILED":
        aws.client("cloudformation").continue_update_rollback(StackName=name)
        _wait_for_status(aws, name, "UPDATE_ROLLBACK_COMPLETE")
    return stack


def _is_ci(aws: Aws, stack: Stack) -> bool:
    if "DeployRole" not in stack.outputs:
        return False
    role = stack.outputs["DeployRole"].rpartition("/")[2]
    return f":assumed-role/{role}/" in aws.client("sts").get_caller_identity()["Arn"]


def _check_ci_can_update(aws: Aws, stack: Stack, request: dict[str, Any]) -> None:
    if not stack.is_current:  # Its role may not even preview the update.
        raise BadSetup(f"This update changes IAM, which CI may not. {stack.upgrade_advice}")
    if resources := changes_beyond_ci(aws, request):
        raise BadSetup(
            f"This update changes {', '.join(resources)}, which CI may not. "
            f"As an administrator, run `spotsweep deploy --stack {stack.name}`."
        )


def _new_parameters(aws: Aws, name: str, existing: Stack | None, changes: dict[str, str]) -> dict[str, str]:
    """Apply the changes to an existing stack's parameters, or to those that a new stack starts with."""
    parameters = existing.parameters if existing else {}
    parameters = _zone_parameters(aws, parameters) | parameters | changes
    if not existing and (key := kept.reusable_key(aws, name)):
        parameters["KeptKey"] = key
    if changes.get("SubnetIds"):
        parameters |= {"Network": "existing", "VpcId": _vpc_of(aws, changes["SubnetIds"].split(","))}
    if parameters.get("Network") == "private" and len(set(parameters["Zones"].split(","))) < 3:
        raise BadSetup(f"A private network needs three zones, and {aws.region} has fewer. Use --subnets.")
    if _makes_provider(parameters) and not (existing and _makes_provider(existing.parameters)):
        parameters["OidcProviderArn"] = _github_provider(aws)
    return parameters


def _zone_parameters(aws: Aws, parameters: dict[str, str]) -> dict[str, str]:
    """Choose the zones that the stack has yet to choose. A region with fewer than three has some repeated."""
    if MORE_ZONES[0] in parameters:
        return {}
    zones = _gpu_types_by_zone(aws)
    first = parameters["Zones"].split(",") if parameters else list(islice(cycle(zones), 3))
    # A zone that offers no GPU would add nothing, and may be one that takes no new subnets.
    others = [zone for zone, gpu_types in zones.items() if gpu_types and zone not in first]
    return {"Zones": ",".join(first)} | dict(zip(MORE_ZONES, others, strict=False))


def _makes_provider(parameters: dict[str, str]) -> bool:
    trusts_github = parameters.get("DeploySubject") or parameters.get("RunSubject")
    return bool(trusts_github) and not parameters.get("OidcProviderArn")


def _github_provider(aws: Aws) -> str:
    """Return the ARN of the account's OIDC provider for GitHub, of which it can have only one, or an empty string."""
    providers = aws.client("iam").list_open_id_connect_providers()["OpenIDConnectProviderList"]
    arns = [provider["Arn"] for provider in providers]
    return next((arn for arn in arns if arn.endswith("/token.actions.githubusercontent.com")), "")


def _prepare_removal(aws: Aws, stack: Stack, delete_data: bool) -> None:
    """Raise if deleting the stack would fail or do harm. Otherwise tag what is to be kept."""
    if _makes_provider(stack.parameters) and not stack.is_current:
        raise BadSetup(
            "Deleting this stack would delete the account's OIDC provider for GitHub, which other roles may rely on. "
            f"{stack.upgrade_advice} The provider is then kept."
        )
    with ignoring("NoSuchEntity"):  # An earlier try has deleted the policy.
        _check_policy_is_detached(aws, stack)
    if delete_data:
        kept.check_no_other_data(aws, stack.outputs["Bucket"])
    kept.mark(aws, stack.name, stack.outputs["Key"], stack.outputs["Bucket"])


def _check_policy_is_detached(aws: Aws, stack: Stack) -> None:
    holders = aws.client("iam").list_entities_for_policy(PolicyArn=stack.outputs["RunnerPolicy"])
    names = set()
    for kind in ("User", "Group", "Role"):
        names |= {holder[f"{kind}Name"] for holder in holders[f"Policy{kind}s"]}
    own_role = stack.outputs.get("RunRole", "").rpartition("/")[2]
    if others := names - {own_role}:
        raise BadSetup(f"IAM keeps a policy that is in use. Detach the runner policy from {', '.join(sorted(others))}.")


def _describe(aws: Aws, name: str) -> dict[str, Any] | None:
    try:
        (described,) = aws.client("cloudformation").describe_stacks(StackName=name)["Stacks"]
    except ClientError as error:
        if "does not exist" in str(error):
            return None
        raise
    return described


def _as_stack(described: dict[str, Any]) -> Stack:
    name = described["StackName"]
    if not described.get("Description", "").startswith("spotsweep"):
        raise BadSetup(f"The stack {name} was not made by spotsweep. Choose another name.")
    outputs = {output["OutputKey"]: output["OutputValue"] for output in described.get("Outputs", [])}
    parameters = {entry["ParameterKey"]: entry["ParameterValue"] for entry in described.get("Parameters", [])}
    return Stack(name, outputs, parameters, tags_of(described))


def _wait_until_stable(aws: Aws, name: str) -> dict[str, Any] | None:
    while (described := _describe(aws, name)) and described["StackStatus"].endswith("_IN_PROGRESS"):
        if described["StackStatus"] == "REVIEW_IN_PROGRESS":
            raise BadSetup(f"The stack {name} waits for a change set. Execute or delete it in the console.")
        aws.timing.sleep(aws.timing.poll)
    return described


def _wait_for_status(aws: Aws, name: str, *wanted: str) -> None:
    described = _wait_until_stable(aws, name)
    status = described["StackStatus"] if described else None
    if status not in wanted:
        raise CloudError(f"The stack {name} ended as {status}: {_first_failure(aws, name)}")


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


def _gpu_types_by_zone(aws: Aws) -> dict[str, int]:
    """Return how many of the GPU types each of the region's available zones offers, the most first."""
    standard = [{"Name": "zone-type", "Values": ["availability-zone"]}, {"Name": "state", "Values": ["available"]}]
    described = aws.client("ec2").describe_availability_zones(Filters=standard)["AvailabilityZones"]
    zones = [zone["ZoneName"] for zone in described]
    offered = Counter(zone for _, zone in offerings(aws, GPU_TYPES))
    return {zone: offered[zone] for zone in sorted(zones, key=lambda zone: (-offered[zone], zone))}


def _vpc_of(aws: Aws, subnets: list[str]) -> str:
    vpcs = set(aws.each("ec2", "describe_subnets", "Subnets[].VpcId", SubnetIds=subnets))
    if len(vpcs) != 1:
        raise BadSetup(f"--subnets: they lie in {len(vpcs)} VPCs. Give subnets of one.")
    return vpcs.pop()
