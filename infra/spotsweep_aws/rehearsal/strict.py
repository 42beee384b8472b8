"""Makes moto refuse what AWS refuses, and answer what it leaves unanswered.

It sits inside the controller's clients. What must outlive a controller is kept in moto, as `rehearsal:` tags.
"""

import hashlib
import json
import re
from collections.abc import Callable
from datetime import UTC, datetime
from itertools import product
from typing import Any, NoReturn

import boto3
from botocore import xform_name
from botocore.exceptions import ClientError

from spotsweep_aws.account import Aws, as_tags, tagged, tags_of
from spotsweep_aws.ec2.offers import LIST_PRICES
from spotsweep_aws.ec2.quotas import QUOTAS
from spotsweep_aws.rehearsal.images import finish_build

Payload = dict[str, Any]  # A request, or a resource in a reply.
Moto = Callable[[str, Payload], Any]  # Sends an operation past this layer.

BUCKET_PREFIX = "spotsweep-rehearsal-"
FREE_TYPES = {"t3.micro", "t3.small", "t4g.micro", "t4g.small", "c7i-flex.large", "m7i-flex.large"}
VCPUS = 4  # What every instance takes of the quota.
AMI = {
    "ImageId": "ami-0123456789abcdef0",
    "RootDeviceName": "/dev/xvda",
    "BlockDeviceMappings": [{"DeviceName": "/dev/xvda", "Ebs": {"VolumeSize": 75}}],
}


def refuse(code: str, message: str = "", status: int = 400) -> NoReturn:
    reply: Any = {"Error": {"Code": code, "Message": message or code}, "ResponseMetadata": {"HTTPStatusCode": status}}
    raise ClientError(reply, "rehearsed")


def fingerprint(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def list_price(instance_type: str) -> float:
    return LIST_PRICES.get(instance_type, 0.2)


def spot_price(instance_type: str, zone: str) -> float:
    """Make up a spot price: about 40% of the list price, varying by zone."""
    return round(list_price(instance_type) * (0.36 + 0.02 * (ord(zone[-1]) % 5)), 4)


class Strict:
    """Intercepts a session's calls. A method named `<service>_<operation>` handles that call; moto gets the rest.

    `lag` is how long a change takes to show.
    """

    shutdown_seconds: float = 0  # For which an instance is shutting down, with its volumes still attached.
    spot_vcpus: float = 64  # The account's quota.
    quota_lag: float = 0  # For which an instance that has ended still counts against it.
    has_free_plan = False

    def __init__(self, aws: Aws, *, lag: float = 0) -> None:
        self._aws = aws
        self._now = aws.timing.now
        self._lag = lag
        self._first_seen: dict[tuple[str, str], float] = {}  # By resource and state.

    def install(self, session: boto3.Session) -> None:
        strict = self

        class Intercepted:
            def _make_api_call(self: Any, operation: str, request: Payload) -> Any:
                moto = super()._make_api_call  # type: ignore[misc]
                return strict.call(self.meta.service_model.service_name, operation, request, moto)

        session.events.register("creating-client-class", lambda base_classes, **_: base_classes.insert(0, Intercepted))

    def call(self, service: str, operation: str, request: Payload, moto: Moto) -> Any:
        handler = getattr(self, f"{service.replace('-', '_')}_{xform_name(operation)}", None)
        return handler(request, moto) if handler else moto(operation, request)

    def refusal(self, market: str, instance_type: str, zone: str) -> str | None:
        """Return the error code for a launch if there is no capacity for it. Tests override this."""
        return None

    def _age(self, resource: str, state: str) -> float:
        """Return how long ago we first saw a resource in a state."""
        now = self._now()
        return now - self._first_seen.setdefault((resource, state), now)

    def _is_hidden(self, resource: Payload) -> bool:
        return self._now() - float(tags_of(resource).get("rehearsal:at", 0)) < self._lag

    def _replayed(self, request: Payload, earlier: list[Payload]) -> Payload | None:
        """Return the resource that an earlier request with the same client token made, if there is one."""
        if len(request["ClientToken"]) > 64:
            refuse("InvalidParameterValue", "The client token is too long")
        if earlier and tags_of(earlier[0])["rehearsal:request"] != fingerprint(request):
            refuse("IdempotentParameterMismatch")
        return earlier[0] if earlier else None

    def _with_tags(self, request: Payload, token: str, **more: str) -> Payload:
        """Add the `rehearsal:` tags, by which the resource's age and a replay of its request are known."""
        own = {"token": token, "request": fingerprint(request), "at": str(self._now()), **more}
        first, *others = request["TagSpecifications"]
        tags = first["Tags"] + as_tags({f"rehearsal:{key}": value for key, value in own.items()})
        return request | {"TagSpecifications": [first | {"Tags": tags}, *others]}

    def ec2_run_instances(self, request: Payload, moto: Moto) -> Any:
        if len(request["UserData"].encode()) > 16 * 1024:
            refuse("InvalidUserData.Malformed")
        if request["BlockDeviceMappings"][0]["Ebs"]["VolumeSize"] < 75:
            refuse("InvalidBlockDeviceMapping", "The volume is smaller than its snapshot")
        (subnet,) = moto("DescribeSubnets", {"SubnetIds": [request["NetworkInterfaces"][0]["SubnetId"]]})["Subnets"]
        zone = subnet["AvailabilityZone"]
        token = f"{request['ClientToken']} {zone}"
        found = moto("DescribeInstances", {"Filters": tagged({"rehearsal:token": token})})["Reservations"]
        if earlier := self._replayed(request, [reservation["Instances"][0] for reservation in found]):
            return {"Instances": [earlier]}
        market = "spot" if "InstanceMarketOptions" in request else "on-demand"
        self._check_account(market, request["InstanceType"], moto)
        if code := self.refusal(market, request["InstanceType"], zone):
            refuse(code, status=500 if code == "InsufficientInstanceCapacity" else 400)
        return moto("RunInstances", self._with_tags(request, token, market=market))

    def _check_account(self, market: str, instance_type: str, moto: Moto) -> None:
        """Refuse a launch that the account's plan or its spot quota does not allow."""
        if self.has_free_plan and instance_type not in FREE_TYPES:
            refuse("InvalidParameterCombination", "The specified instance type is not eligible for Free Tier.")
        if market == "spot":
            found = moto("DescribeInstances", {"Filters": tagged({"rehearsal:market": "spot"})})["Reservations"]
            counted = sum(self._since_end(reservation["Instances"][0]) < self.quota_lag for reservation in found)
            if VCPUS * (counted + 1) > self.spot_vcpus:
                refuse("MaxSpotInstanceCountExceeded")

    def _since_end(self, resource: Payload) -> float:
        """Return how long ago an instance ended, or that of a volume did. It is negative for one that has not."""
        return self._now() - float(tags_of(resource).get("rehearsal:ended", "inf"))

    def ec2_describe_instances(self, request: Payload, moto: Moto) -> Any:
        try:
            reply = moto("DescribeInstances", request)
        except ClientError as error:
            if "InvalidInstanceID.NotFound" not in str(error):
                raise
            # It went down with an earlier rehearsal, and should not be billed for the time since.
            gone = {"State": {"Name": "terminated"}, "StateTransitionReason": "(1970-01-02 00:00:00 GMT)"}
            return {"Reservations": [{"Instances": [gone]}]}
        found = reply["Reservations"]
        visible = [reservation for reservation in found if not self._is_hidden(reservation["Instances"][0])]
        if request.get("InstanceIds") and not visible:
            refuse("InvalidInstanceID.NotFound")
        for reservation in visible:
            for instance in reservation["Instances"]:
                self._correct_state(instance)
        return reply | {"Reservations": visible}

    def _correct_state(self, instance: Payload) -> None:
        """Show a recent change of state as still under way, and say why a terminated instance ended."""
        tags = tags_of(instance)
        state = instance["State"]["Name"]
        if state == "running" and self._age(instance["InstanceId"], state) < self._lag:
            instance["State"]["Name"] = "pending"
        if 0 <= self._since_end(instance) < max(self._lag, self.shutdown_seconds):
            instance["State"]["Name"] = "shutting-down"
        if "rehearsal:reason" in tags:
            instance["StateReason"] = {"Code": tags["rehearsal:reason"], "Message": tags["rehearsal:reason"]}
            ended = datetime.fromtimestamp(float(tags["rehearsal:ended"]), UTC)
            instance["StateTransitionReason"] = f"Initiated ({ended:%Y-%m-%d %H:%M:%S} GMT)"

    def _instance(self, name: str, moto: Moto) -> Payload:
        return self.ec2_describe_instances({"InstanceIds": [name]}, moto)["Reservations"][0]["Instances"][0]

    def ec2_terminate_instances(self, request: Payload, moto: Moto) -> Any:
        for name in request["InstanceIds"]:
            instance = self._instance(name, moto)
            if "InstanceId" in instance and "rehearsal:reason" not in tags_of(instance):
                terminate(moto, name, "Client.UserInitiatedShutdown", self._now())
        return {}

    def ec2_create_volume(self, request: Payload, moto: Moto) -> Any:
        token = f"{request['ClientToken']} {request['AvailabilityZone']}"
        filters = {"Filters": tagged({"rehearsal:token": token})}
        if moto("DescribeInstances", filters)["Reservations"]:
            refuse("IdempotentParameterMismatch")
        found = moto("DescribeVolumes", filters)["Volumes"]
        return self._replayed(request, found) or moto("CreateVolume", self._with_tags(request, token))

    def ec2_describe_volumes(self, request: Payload, moto: Moto) -> Any:
        volumes = [volume for volume in moto("DescribeVolumes", request)["Volumes"] if not self._is_hidden(volume)]
        for volume in volumes:
            if 0 <= self._since_end(volume) < self.shutdown_seconds:
                volume["State"] = "in-use"
            if volume["State"] == "in-use":
                self._first_seen.pop((volume["VolumeId"], "available"), None)
            elif self._age(volume["VolumeId"], "available") < self._lag:
                volume["State"] = "in-use" if (volume["VolumeId"], "attached") in self._first_seen else "creating"
        return {"Volumes": volumes}

    def _available(self, volume_id: str, moto: Moto) -> Payload:
        """Describe a volume, or refuse as EC2 does if it is not available."""
        volumes = self.ec2_describe_volumes({"VolumeIds": [volume_id]}, moto)["Volumes"]
        if not volumes:
            refuse("InvalidVolume.NotFound")
        if volumes[0]["State"] != "available":
            refuse("VolumeInUse" if volumes[0]["State"] == "in-use" else "IncorrectState")
        return volumes[0]

    def ec2_attach_volume(self, request: Payload, moto: Moto) -> Any:
        volume = self._available(request["VolumeId"], moto)
        instance = self._instance(request["InstanceId"], moto)
        if instance["State"]["Name"] != "running":
            refuse("IncorrectState")
        if instance["Placement"]["AvailabilityZone"] != volume["AvailabilityZone"]:
            refuse("InvalidVolume.ZoneMismatch")
        self._first_seen.setdefault((request["VolumeId"], "attached"), self._now())
        return moto("AttachVolume", request)

    def ec2_delete_volume(self, request: Payload, moto: Moto) -> Any:
        self._available(request["VolumeId"], moto)
        return moto("DeleteVolume", request)

    def ec2_describe_spot_price_history(self, request: Payload, moto: Moto) -> Any:
        zones = [zone["ZoneName"] for zone in moto("DescribeAvailabilityZones", {})["AvailabilityZones"]]
        prices = [
            {"InstanceType": name, "AvailabilityZone": zone, "SpotPrice": str(spot_price(name, zone))}
            for name, zone in product(request["InstanceTypes"], zones)
        ]
        return {"SpotPriceHistory": prices}

    def ec2_describe_images(self, request: Payload, moto: Moto) -> Any:
        return {"Images": [AMI]}

    def ssm_get_parameter(self, request: Payload, moto: Moto) -> Any:
        is_public = request["Name"].startswith("/aws/")
        return {"Parameter": {"Value": AMI["ImageId"]}} if is_public else moto("GetParameter", request)

    def pricing_get_products(self, request: Payload, moto: Moto) -> Any:
        name = next(match["Value"] for match in request["Filters"] if match["Field"] == "instanceType")
        term = {"priceDimensions": {"hour": {"pricePerUnit": {"USD": str(list_price(name))}}}}
        return {"PriceList": [json.dumps({"terms": {"OnDemand": {"term": term}}})]}

    def service_quotas_get_service_quota(self, request: Payload, moto: Moto) -> Any:
        is_spot = any(request["QuotaCode"] == codes["spot"] for codes in QUOTAS.values())
        return {"Quota": {"Value": self.spot_vcpus if is_spot else Strict.spot_vcpus}}

    def freetier_get_account_plan_state(self, request: Payload, moto: Moto) -> Any:
        return {"accountPlanType": "FREE" if self.has_free_plan else "PAID"}

    def ec2_describe_instance_types(self, request: Payload, moto: Moto) -> Any:
        reply = moto("DescribeInstanceTypes", request)
        for description in reply["InstanceTypes"]:
            description["FreeTierEligible"] = description["InstanceType"] in FREE_TYPES
        return reply

    def scheduler_create_schedule(self, request: Payload, moto: Moto) -> Any:
        if not re.fullmatch(r"[0-9a-zA-Z_.-]{1,64}", request["Name"]):
            refuse("ValidationException", "Invalid schedule name")
        return moto("CreateSchedule", request)

    def codebuild_list_builds_for_project(self, request: Payload, moto: Moto) -> Any:
        return {"ids": []}

    def codebuild_start_build(self, request: Payload, moto: Moto) -> Any:
        return {"build": finish_build(self._aws, request)}

    def kms_describe_key(self, request: Payload, moto: Moto) -> Any:
        moto("PutKeyPolicy", request | {"PolicyName": "default", "Policy": "{}"})  # moto cannot print a stack's policy.
        return moto("DescribeKey", request)

    def cloudformation_create_stack(self, request: Payload, moto: Moto) -> Any:
        name = BUCKET_PREFIX + request["StackName"].lower()
        taken = set(self._aws.each("s3", "list_buckets", "Buckets[].Name"))  # A removed stack leaves its bucket.
        while name in taken:
            name += "-again"
        return moto("CreateStack", _for_moto(request, name))

    def cloudformation_update_stack(self, request: Payload, moto: Moto) -> Any:
        (stack,) = moto("DescribeStacks", {"StackName": request["StackName"]})["Stacks"]
        has_same_parameters = all(parameter in stack["Parameters"] for parameter in request["Parameters"])
        if has_same_parameters and tags_of(stack) == tags_of(request):
            refuse("ValidationError", "No updates are to be performed.")
        bucket = next(output["OutputValue"] for output in stack["Outputs"] if output["OutputKey"] == "Bucket")
        return moto("UpdateStack", _for_moto(request, bucket))


def _for_moto(request: Payload, name: str) -> Payload:
    """Name the bucket and the repository in the template, and keep what moto would wrongly delete, or fail to.

    moto makes up an invalid name for a repository, and the next rehearsal must find the bucket under the same name.
    """
    template = request["TemplateBody"]
    for key, neighbour in (("BucketName", "BucketEncryption"), ("RepositoryName", "EmptyOnDelete")):
        template = template.replace(f"{neighbour}:", f"{key}: {name}\n      {neighbour}:")
    template = template.replace("RetainExceptOnCreate", "Retain")
    template = re.sub(r"Type: AWS::EC2::.*", r"\g<0>\n    DeletionPolicy: Retain", template)
    return request | {"TemplateBody": template}


def terminate(moto: Moto, instance: str, reason: str, now: float) -> None:
    """Terminate an instance in moto, and tag it and its volumes with when and why it ended."""
    attached = [{"Name": "attachment.instance-id", "Values": [instance]}]
    volumes = [volume["VolumeId"] for volume in moto("DescribeVolumes", {"Filters": attached})["Volumes"]]
    tags = as_tags({"rehearsal:reason": reason, "rehearsal:ended": str(now)})
    moto("CreateTags", {"Resources": [instance, *volumes], "Tags": tags})
    moto("TerminateInstances", {"InstanceIds": [instance]})
