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
    name: str
    architecture: str
    cores: int
    gpu: bool
    price: float


def instance_types(aws: Aws, names: list[str]) -> list[InstanceType]:
    """Those of the names that this region has."""
    request = {"Filters": [{"Name": "instance-type", "Values": names}]}
    described = list(aws.each("ec2", "describe_instance_types", "InstanceTypes", **request))
    for each in described:
        if each["EbsInfo"].get("NvmeSupport") == "unsupported":
            raise BadSetup(f"cloud.instance_types: {each['InstanceType']} cannot find its volume. Use a newer type.")
    types = [
        InstanceType(
            name=each["InstanceType"],
            architecture="arm64" if "arm64" in each["ProcessorInfo"]["SupportedArchitectures"] else "x86_64",
            cores=each["VCpuInfo"]["DefaultVCpus"],
            gpu="GpuInfo" in each,
            price=_on_demand_price(aws, each["InstanceType"]),
        )
        for each in described
    ]
    if not types:
        raise BadSetup(f"cloud.instance_types: {aws.region} has none of {', '.join(names)}. Check the names.")
    if len({each.architecture for each in types}) > 1:
        raise BadSetup("cloud.instance_types: mixes Arm and x86 types, which need different images. Keep one kind.")
    return types


def _on_demand_price(aws: Aws, name: str) -> float:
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
    terms = [term for product in products for term in json.loads(product)["terms"].get("OnDemand", {}).values()]
    prices = [float(each["pricePerUnit"]["USD"]) for term in terms for each in term["priceDimensions"].values()]
    if price := max(prices, default=0) or LIST_PRICES.get(name, 0) * (1 if aws.region == "us-east-1" else 2):
        return price
    raise BadSetup(f"cloud.instance_types: without a price for {name} no cap can be kept. Allow pricing:GetProducts.")


def spot_prices(aws: Aws, types: list[str], since: float, until: float) -> dict[tuple[str, str], float]:
    """The highest price of each type in each zone. The history starts with the price that held at `since`."""
    prices: dict[tuple[str, str], float] = {}
    times = {"StartTime": datetime.fromtimestamp(since, UTC), "EndTime": datetime.fromtimestamp(until, UTC)}
    request = {"InstanceTypes": types, "ProductDescriptions": ["Linux/UNIX"], **times}
    for each in aws.each("ec2", "describe_spot_price_history", "SpotPriceHistory", **request):
        key = each["InstanceType"], each["AvailabilityZone"]
        prices[key] = max(prices.get(key, 0), float(each["SpotPrice"]))
    return prices


def ranked_offers(aws: Aws, stack: Stack, types: list[InstanceType], home_zone: str | None = None) -> list[Offer]:
    """Spot before on-demand; then the zone where a volume waits; then the cheapest."""
    names, now = [each.name for each in types], aws.timing.now()
    offered, spot = offerings(aws, names), spot_prices(aws, names, now, now)
    offers = []
    for subnet in aws.each("ec2", "describe_subnets", "Subnets", SubnetIds=stack.outputs["Subnets"].split(",")):
        zone, subnet_id = subnet["AvailabilityZone"], subnet["SubnetId"]
        for each in (each for each in types if (each.name, zone) in offered):
            offer = partial(Offer, type=each.name, zone=zone, subnet=subnet_id, ceiling=each.price, gpu=each.gpu)
            offers.append(offer(market="on-demand", price=each.price))
            if (each.name, zone) in spot:
                offers.append(offer(market="spot", price=spot[each.name, zone]))
    if not offers:
        raise BadSetup(f"cloud.instance_types: no zone of the stack offers {', '.join(names)}. Add other types.")
    return sorted(offers, key=lambda offer: (offer.market != "spot", offer.zone != home_zone, offer.price, offer.zone))


def machine_image(aws: Aws, architecture: str) -> dict[str, Any]:
    """AWS's Deep Learning Base AMI, which has the NVIDIA driver, Docker and the AWS CLI."""
    image_id = aws.client("ssm").get_parameter(Name=AMI.format(architecture))["Parameter"]["Value"]
    return aws.client("ec2").describe_images(ImageIds=[image_id])["Images"][0]
