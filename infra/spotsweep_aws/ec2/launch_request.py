"""Turning an offer and a share of the budget into the complete request for an instance."""

import hashlib
from dataclasses import dataclass
from typing import Any

from spotsweep_aws.account import as_tags
from spotsweep_aws.ec2.budget import ADDRESS_PRICE, GIB_PRICE, Budget, allowance
from spotsweep_aws.ec2.context import LaunchContext
from spotsweep_aws.ec2.ledger import Launch, LaunchRequest
from spotsweep_aws.ec2.offers import Offer, Shortlist
from spotsweep_aws.stack import Stack

IMAGE_GIB = 30  # Room on the root volume for the worker's image.
WRAP_UP_SHARE = 0.1  # Of a launch's time, kept back for testing the best trial.


@dataclass(frozen=True, kw_only=True)
class LaunchPlan:
    """What all of a run's launches have in common. It is plain data, so that it can be sent to the function."""

    budget: Budget
    shortlist: Shortlist
    ami: dict[str, Any]
    image: str
    volume_gib: int
    tags: dict[str, str]
    first_launch: int  # The number of the run's first launch. How earlier ones ended is no reason to give up.


def build_request(
    context: LaunchContext, plan: LaunchPlan, slot: int, offer: Offer, launches: list[Launch]
) -> LaunchRequest | None:
    """Build the request for the launch that follows `launches`. Return None if the budget has too little left."""
    timing = context.aws.timing
    root_gib = _snapshot_gib(plan.ami) + IMAGE_GIB
    volume_price = plan.volume_gib * GIB_PRICE
    extras = root_gib * GIB_PRICE + ADDRESS_PRICE
    at = timing.now()
    seconds = allowance(plan.budget, launches, offer.ceiling + extras, volume_price, timing)
    if seconds < timing.shortest_launch:
        return None
    number = len(launches)
    deadline = at + seconds
    wrap_up_seconds = max(WRAP_UP_SHARE * seconds, min(timing.shutdown, seconds / 2))
    stopped_by = deadline + 2 * timing.shutdown
    tags = _tags(plan, context.stack, context.folder, slot, number, deadline)
    request = LaunchRequest(
        slot=slot,
        offer=offer,
        image=plan.image,
        at=at,
        wrap_up_at=deadline - wrap_up_seconds,
        deadline=deadline,
        stopped_by=stopped_by,
        volume_gone_by=stopped_by + timing.volume_linger,
        volume_gib=plan.volume_gib,
        extras=extras,
        volume_price=volume_price,
        tags=tags,
        request=_run_instances_arguments(plan, context.stack, offer, tags, root_gib),
    )
    request.request["ClientToken"] = client_token(f"{context.folder} {number} {at}")
    request.request["UserData"] = context.user_data(request, number)
    return request


def client_token(name: str) -> str:
    """Return the token by which EC2 recognises a request that is sent again. No two requests may share a name."""
    return hashlib.sha256(name.encode()).hexdigest()


def _snapshot_gib(ami: dict[str, Any]) -> int:
    root = next(device for device in ami["BlockDeviceMappings"] if device["DeviceName"] == ami["RootDeviceName"])
    return root["Ebs"]["VolumeSize"]


def _tags(plan: LaunchPlan, stack: Stack, folder: str, slot: int, number: int, deadline: float) -> dict[str, str]:
    ours = {"stack": stack.name, "folder": folder, "slot": slot, "launch": number, "deadline": int(deadline)}
    tags = {"Name": f"spotsweep {folder.rpartition('/')[2]}"} | stack.tags | plan.tags
    return tags | {f"spotsweep:{key}": str(value) for key, value in ours.items()}


def _run_instances_arguments(
    plan: LaunchPlan, stack: Stack, offer: Offer, tags: dict[str, str], root_gib: int
) -> dict[str, Any]:
    interface = {
        "DeviceIndex": 0,
        "SubnetId": offer.subnet,
        "Groups": [stack.outputs["WorkerGroup"]],
        "DeleteOnTermination": True,
    }
    if stack.parameters["Network"] == "public":
        interface["AssociatePublicIpAddress"] = True
    disk = {
        "VolumeSize": root_gib,
        "VolumeType": "gp3",
        "DeleteOnTermination": True,
        "Encrypted": True,
        "KmsKeyId": stack.outputs["Key"],
    }
    arguments = {
        "ImageId": plan.ami["ImageId"],
        "InstanceType": offer.type,
        "MinCount": 1,
        "MaxCount": 1,
        "IamInstanceProfile": {"Arn": stack.outputs["WorkerProfile"]},
        "NetworkInterfaces": [interface],
        "BlockDeviceMappings": [{"DeviceName": plan.ami["RootDeviceName"], "Ebs": disk}],
        "MetadataOptions": {"HttpTokens": "required", "HttpPutResponseHopLimit": 2},  # The container is a hop further.
        "InstanceInitiatedShutdownBehavior": "terminate",
        "TagSpecifications": [{"ResourceType": kind, "Tags": as_tags(tags)} for kind in ("instance", "volume")],
    }
    if offer.market == "spot":
        options = {"SpotInstanceType": "one-time", "InstanceInterruptionBehavior": "terminate"}
        arguments["InstanceMarketOptions"] = {"MarketType": "spot", "SpotOptions": options}
    if offer.type[0] == "t" and offer.type[1].isdigit():  # Unlimited bursting would bill above the hourly price.
        arguments["CreditSpecification"] = {"CpuCredits": "standard"}
    return arguments
