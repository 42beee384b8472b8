"""What can be launched, where, and at what price."""

import json
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from typing import Any, Literal

from botocore.exceptions import BotoCoreError, ClientError
from pydantic import BaseModel

from spotsweep_aws.account import Aws
from spotsweep_aws.errors import BadSetup
from spotsweep_aws.stack import Stack, offerings

Market = Literal["spot", "on-demand"]

AMI = "/aws/service/deeplearning/ami/{}/base-oss-nvidia-driver-gpu-amazon-linux-2023/latest/ami-id"
# Dollars an hour in us-east-1 in July 2026, for when the Pricing API cannot be asked. Elsewhere, double.
LIST_PRICES = {"g4dn.xlarge": 0.526, "g6.xlarge": 0.8048, "g5.xlarge": 1.006, "g6e.xlarge": 1.861}


class Offer(BaseModel, frozen=True):
    """An instance type that can be launched in one zone and market, and its price there."""

    market: Market
    type: str
    zone: str
    subnet: str
    price: float  # Dollars an hour, now.
    ceiling: float  # The on-demand price, which a spot price never passes.
    gpu: bool

    def __str__(self) -> str:
        return f"{self.market} {self.type} in {self.zone} at ${self.price:.3f} an hour"


@dataclass(frozen=True)
class InstanceType:
    """An EC2 instance type, as the account's region describes and prices it."""

    name: str
    architecture: str
    cores: int
    gpu: str | None  # Its model, such as T4.
    gpus: float
    is_free_tier: bool  # An account on the free plan can launch no other.
    price: float  # Dollars an hour, on demand.


@dataclass(frozen=True)
class Shortlist:
    """The instance types and markets that a sweep may use, and how long each type would take over its work."""

    types: list[InstanceType]
    markets: list[Market]
    seconds: dict[str, float]  # By type.

    @property
    def names(self) -> list[str]:
        return [instance_type.name for instance_type in self.types]


def instance_types(aws: Aws, names: list[str]) -> list[InstanceType]:
    """Describe those of the named instance types that the region has."""
    filters = [{"Name": "instance-type", "Values": names}]
    descriptions = list(aws.each("ec2", "describe_instance_types", "InstanceTypes", Filters=filters))
    for description in descriptions:
        if description["EbsInfo"].get("NvmeSupport") == "unsupported":
            name = description["InstanceType"]
            raise BadSetup(f"cloud.instance_types: {name} has no NVMe, so it cannot find its volume. Use a newer type.")
    types = [_instance_type(aws, description) for description in descriptions]
    if not types:
        raise BadSetup(f"cloud.instance_types: {aws.region} has none of {', '.join(names)}. Check the names.")
    if len({instance_type.architecture for instance_type in types}) > 1:
        raise BadSetup("cloud.instance_types: mixes Arm and x86 types, which need different images. Keep one kind.")
    return types


def ranked_offers(aws: Aws, stack: Stack, shortlist: Shortlist, volume_zone: str | None = None) -> list[Offer]:
    """List the offers, best first: spot before on-demand, then the volume's zone, then by the price of the work."""
    names = shortlist.names
    now = aws.timing.now()
    offered = offerings(aws, names)
    spot = spot_prices(aws, names, now, now)
    offers = []
    for subnet in aws.each("ec2", "describe_subnets", "Subnets", SubnetIds=stack.outputs["Subnets"].split(",")):
        for instance_type in shortlist.types:
            key = instance_type.name, subnet["AvailabilityZone"]
            if key in offered:
                offers += _offers_in(subnet, instance_type, spot.get(key))
    offers = [offer for offer in offers if offer.market in shortlist.markets]
    if not offers:
        raise BadSetup(f"cloud.instance_types: no zone of the stack offers {', '.join(names)}. Add other types.")

    def rank(offer: Offer) -> tuple[bool, bool, float, str]:
        price_of_work = offer.price * shortlist.seconds[offer.type]
        return offer.market != "spot", offer.zone != volume_zone, price_of_work, offer.zone

    return sorted(offers, key=rank)


def spot_prices(aws: Aws, types: list[str], since: float, until: float) -> dict[tuple[str, str], float]:
    """Return the highest price of each type in each zone. The history starts with the price that held at `since`."""
    history = aws.each(
        "ec2",
        "describe_spot_price_history",
        "SpotPriceHistory",
        InstanceTypes=types,
        ProductDescriptions=["Linux/UNIX"],
        StartTime=datetime.fromtimestamp(since, UTC),
        EndTime=datetime.fromtimestamp(until, UTC),
    )
    prices: dict[tuple[str, str], float] = {}
    for entry in history:
        key = entry["InstanceType"], entry["AvailabilityZone"]
        prices[key] = max(prices.get(key, 0), float(entry["SpotPrice"]))
    return prices


def machine_image(aws: Aws, architecture: str) -> dict[str, Any]:
    """Describe AWS's Deep Learning Base AMI, which has the NVIDIA driver, Docker and the AWS CLI."""
    image_id = aws.client("ssm").get_parameter(Name=AMI.format(architecture))["Parameter"]["Value"]
    (image,) = aws.client("ec2").describe_images(ImageIds=[image_id])["Images"]
    return {key: image[key] for key in ("ImageId", "RootDeviceName", "BlockDeviceMappings")}


def _offers_in(subnet: dict[str, Any], instance_type: InstanceType, spot_price: float | None) -> list[Offer]:
    offer = partial(
        Offer,
        type=instance_type.name,
        zone=subnet["AvailabilityZone"],
        subnet=subnet["SubnetId"],
        ceiling=instance_type.price,
        gpu=bool(instance_type.gpu),
    )
    offers = [offer(market="on-demand", price=instance_type.price)]
    if spot_price is not None:
        offers.append(offer(market="spot", price=spot_price))
    return offers


def _instance_type(aws: Aws, description: dict[str, Any]) -> InstanceType:
    gpu = description.get("GpuInfo", {}).get("Gpus", [{}])[0]
    return InstanceType(
        name=description["InstanceType"],
        architecture="arm64" if "arm64" in description["ProcessorInfo"]["SupportedArchitectures"] else "x86_64",
        cores=description["VCpuInfo"]["DefaultVCpus"],
        gpu=gpu.get("Name"),
        gpus=gpu.get("Count") or gpu.get("GpuPartitionSize", 0),  # The count of a part of a GPU is 0.
        is_free_tier=description["FreeTierEligible"],
        price=_on_demand_price(aws, description["InstanceType"]),
    )


def _on_demand_price(aws: Aws, name: str) -> float:
    if price := max(_published_prices(aws, name), default=0):
        return price
    if name in LIST_PRICES:
        return LIST_PRICES[name] * (1 if aws.region == "us-east-1" else 2)
    raise BadSetup(
        f"cloud.instance_types: without a price for {name}, cloud.max_cost_usd cannot be enforced. "
        "Allow pricing:GetProducts."
    )


def _published_prices(aws: Aws, name: str) -> list[float]:
    """Ask the Pricing API for a type's on-demand prices. The list is empty if the API cannot be reached."""
    wanted = {
        "instanceType": name,
        "regionCode": aws.region,
        "operatingSystem": "Linux",
        "tenancy": "Shared",
        "preInstalledSw": "NA",
        "capacitystatus": "Used",
        "marketoption": "OnDemand",
    }
    filters = [{"Type": "TERM_MATCH", "Field": field, "Value": value} for field, value in wanted.items()]
    products = []
    with suppress(ClientError, BotoCoreError):  # Organisations often deny us-east-1, where this API lives.
        pricing = aws.client("pricing", region="us-east-1")
        products = pricing.get_products(ServiceCode="AmazonEC2", Filters=filters)["PriceList"]
    prices = []
    for product in products:
        for term in json.loads(product)["terms"].get("OnDemand", {}).values():
            prices += [float(dimension["pricePerUnit"]["USD"]) for dimension in term["priceDimensions"].values()]
    return prices
