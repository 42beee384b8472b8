"""How many vCPUs the account may run."""

import re

from botocore.exceptions import ClientError

from spotsweep_aws.account import Aws
from spotsweep_aws.ec2.offers import InstanceType
from spotsweep_aws.errors import BadSetup, code_of

QUOTAS = {
    "G and VT": {"spot": "L-3819A6DF", "on-demand": "L-DB2E81BA"},
    "P": {"spot": "L-7212CCBC", "on-demand": "L-417A185B"},
    "Standard": {"spot": "L-34B43A08", "on-demand": "L-1216C47A"},
}


def _family(instance_type: str) -> str:
    return "G and VT" if re.match("g|vt", instance_type) else "P" if instance_type.startswith("p") else "Standard"


def quota_advice(types: list[str]) -> str:
    families = sorted(set(map(_family, types)))
    codes = [f"{code} ({family}, {market})" for family in families for market, code in QUOTAS[family].items()]
    return f"New accounts often have none. In Service Quotas, ask for more vCPUs under EC2's {' or '.join(codes)}."


def check_quota(aws: Aws, types: list[InstanceType]) -> list[str]:
    """A line for each quota. Raises if none admits a single instance."""
    quotas, lines, is_enough = aws.client("service-quotas"), [], False
    for family in sorted({_family(each.name) for each in types}):
        needed = min(each.cores for each in types if _family(each.name) == family)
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
        raise BadSetup("\n".join([*lines, quota_advice([each.name for each in types])]))
    return lines
