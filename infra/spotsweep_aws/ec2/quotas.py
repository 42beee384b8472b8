"""What the account may run: its plan, and its vCPU quotas."""

from contextlib import suppress

from botocore.exceptions import BotoCoreError, ClientError

from spotsweep_aws.account import Aws
from spotsweep_aws.ec2.offers import InstanceType, Shortlist
from spotsweep_aws.errors import BadSetup, code_of

QUOTAS = {
    "G and VT": {"spot": "L-3819A6DF", "on-demand": "L-DB2E81BA"},
    "P": {"spot": "L-7212CCBC", "on-demand": "L-417A185B"},
    "Standard": {"spot": "L-34B43A08", "on-demand": "L-1216C47A"},
}


def allowed_by_plan(aws: Aws, types: list[InstanceType]) -> list[InstanceType]:
    """Return those of the types that the account's plan lets it launch. Raise BadSetup if there is none."""
    if not _has_free_plan(aws):
        return types
    if free := [instance_type for instance_type in types if instance_type.is_free_tier]:
        return free
    raise BadSetup(free_plan_advice([instance_type.name for instance_type in types]))


def free_plan_advice(types: list[str]) -> str:
    return (
        f"This account is on AWS's free plan, which cannot launch {' or '.join(types)}, nor any GPU. Upgrade to the "
        "paid plan in the Billing console, or try it on a CPU with --set 'cloud.instance_types=[m7i-flex.large]'."
    )


def check_quota(aws: Aws, shortlist: Shortlist) -> list[str]:
    """Return a line about each quota that applies. Raise BadSetup if none of them admits a single instance."""
    quotas = aws.client("service-quotas")
    lines = []
    is_enough = False
    for family, needed in _fewest_cores(shortlist.types).items():
        for market in shortlist.markets:
            code = QUOTAS[family][market]
            try:
                cores = quotas.get_service_quota(ServiceCode="ec2", QuotaCode=code)["Quota"]["Value"]
            except ClientError as error:
                lines.append(f"Quota {code} ({family}, {market}) could not be read: {code_of(error)}.")
                is_enough = True
                continue
            lines.append(f"Quota {code} ({family}, {market}): {cores:.0f} vCPUs; an instance takes {needed}.")
            if market == "spot" and cores < 2 * needed:
                lines.append(f"Ask for {2 * needed}, since a reclaimed instance counts against it for some minutes.")
            is_enough |= cores >= needed
    if not is_enough:
        raise BadSetup("\n".join([*lines, quota_advice(shortlist)]))
    return lines


def quota_advice(shortlist: Shortlist) -> str:
    """Tell the user which quotas to raise in order to run these instance types."""
    requests = []
    for family, cores in _fewest_cores(shortlist.types).items():
        requests += [f"{2 * cores} of {QUOTAS[family][market]} ({family}, {market})" for market in shortlist.markets]
    return f"New accounts often have no vCPUs. In Service Quotas, under EC2, ask for {' or '.join(requests)}."


def _has_free_plan(aws: Aws) -> bool:
    with suppress(ClientError, BotoCoreError):  # Older accounts have no plan, and older stacks do not let us ask.
        return aws.client("freetier", region="us-east-1").get_account_plan_state()["accountPlanType"] == "FREE"
    return False


def _fewest_cores(types: list[InstanceType]) -> dict[str, int]:
    """Return the vCPUs of the smallest type in each family that has a quota of its own."""
    cores: dict[str, int] = {}
    for instance_type in sorted(types, key=lambda instance_type: instance_type.cores):
        cores.setdefault(_family(instance_type.name), instance_type.cores)
    return cores


def _family(instance_type: str) -> str:
    if instance_type.startswith(("g", "vt")):
        return "G and VT"
    return "P" if instance_type.startswith("p") else "Standard"
