"""Turning an offer and a share of the budget into the whole request for an instance."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from spotsweep_aws.account import Timing, as_tags
from spotsweep_aws.ec2.budget import ADDRESS_PRICE, GIB_PRICE, Budget, allowance
from spotsweep_aws.ec2.ledger import Launch, LaunchRequest
from spotsweep_aws.ec2.offers import InstanceType, Offer
from spotsweep_aws.stack import Stack

IMAGE_GIB = 30  # Room on the root volume for the worker's image.
WRAP_UP_SHARE = 0.1  # Of a launch's time, kept back for testing the best trial.


@dataclass(frozen=True, kw_only=True)
class LaunchPlan:
    """What all of a sweep's launches have in common."""

    budget: Budget
    types: list[InstanceType]
    ami: dict[str, Any]
    image: str
    volume_gib: int
    tags: dict[str, str]
    user_data: Callable[[int, float, bool], str]  # From the launch's number, its deadline and whether it has a GPU.


def build_request(
    plan: LaunchPlan, stack: Stack, folder: str, slot: int, offer: Offer, launches: list[Launch], timing: Timing
) -> LaunchRequest | None:
    """For the launch that follows `launches`. None when the budget has too little left."""
    root = next(each for each in plan.ami["BlockDeviceMappings"] if each["DeviceName"] == plan.ami["RootDeviceName"])
    root_gib, volume_price = root["Ebs"]["VolumeSize"] + IMAGE_GIB, plan.volume_gib * GIB_PRICE
    extras, at, number = root_gib * GIB_PRICE + ADDRESS_PRICE, timing.now(), len(launches)
    seconds = allowance(plan.budget, launches, offer.ceiling + extras, volume_price, timing)
    if seconds < timing.shortest_launch:
        return None
    deadline = at + seconds
    stopped_by = deadline + 2 * timing.shutdown
    own_tags = {"stack": stack.name, "folder": folder, "slot": slot, "launch": number, "deadline": int(deadline)}
    tags = {"Name": f"spotsweep {folder.rpartition('/')[2]}"} | stack.tags | plan.tags
    tags |= {f"spotsweep:{key}": str(value) for key, value in own_tags.items()}
    request = _request(plan, stack, offer, tags, root_gib) | {
        "ClientToken": hashlib.sha256(f"{folder} {number} {at}".encode()).hexdigest(),
        "UserData": plan.user_data(number, deadline, offer.gpu),
    }
    return LaunchRequest(
        slot=slot,
        offer=offer,
        image=plan.image,
        at=at,
        wrap_up_at=deadline - max(WRAP_UP_SHARE * seconds, min(timing.shutdown, seconds / 2)),
        deadline=deadline,
        stopped_by=stopped_by,
        volume_gone_by=stopped_by + timing.volume_linger,
        volume_gib=plan.volume_gib,
        extras=extras,
        volume_price=volume_price,
        tags=tags,
        request=request,
    )


def _request(plan: LaunchPlan, stack: Stack, offer: Offer, tags: dict[str, str], root_gib: int) -> dict[str, Any]:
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
    request = {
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
        request["InstanceMarketOptions"] = {"MarketType": "spot", "SpotOptions": options}
    if offer.type[0] == "t" and offer.type[1].isdigit():  # Unlimited bursting would bill above the hourly price.
        request["CreditSpecification"] = {"CpuCredits": "standard"}
    return request
