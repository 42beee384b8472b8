"""How many vCPUs the account may run."""

from botocore.exceptions import ClientError

from spotsweep_aws.account import Aws
from spotsweep_aws.ec2.offers import InstanceType
from spotsweep_aws.errors import BadSetup, code_of

QUOTAS = {
    "G and VT": {"spot": "L-3819A6DF", "on-demand": "L-DB2E81BA"},
    "P": {"spot": "L-7212CCBC", "on-demand": "L-417A185B"},
    "Standard": {"spot": "L-34B43A08", "on-demand": "L-1216C47A"},
}


def check_quota(aws: Aws, types: list[InstanceType]) -> list[str]:
    """Return a line about each quota that applies. Raise BadSetup if none of them admits a single instance."""
    quotas = aws.client("service-quotas")
    lines = []
    is_enough = False
    for family in sorted({_family(instance_type.name) for instance_type in types}):
        needed = min(instance_type.cores for instance_type in types if _family(instance_type.name) == family)
        for market, code in QUOTAS[family].items():
            try:
                cores = quotas.get_service_quota(ServiceCode="ec2", QuotaCode=code)["Quota"]["Value"]
            except ClientError as error:
                lines.append(f"Quota {code} ({family}, {market}) could not be read: {code_of(error)}.")
                is_enough = True
            else:
                lines.append(f"Quota {code} ({family}, {market}): {cores:.0f} vCPUs; an instance takes {needed}.")
                is_enough |= cores >= needed
    if not is_enough:
        advice = quota_advice([instance_type.name for instance_type in types])
        raise BadSetup("\n".join([*lines, advice]))
    return lines


def quota_advice(types: list[str]) -> str:
    """Tell the user which quotas to raise in order to run these instance types."""
    codes = []
    for family in sorted({_family(name) for name in types}):
        codes += [f"{code} ({family}, {market})" for market, code in QUOTAS[family].items()]
    return f"New accounts often have none. In Service Quotas, ask for more vCPUs under EC2's {' or '.join(codes)}."


def _family(instance_type: str) -> str:
    if instance_type.startswith(("g", "vt")):
        return "G and VT"
    return "P" if instance_type.startswith("p") else "Standard"
