"""A slot's checkpoint volume, which passes from each of its instances to the next."""

from typing import Any

from spotsweep_aws.account import Aws, as_tags, tagged, tags_of
from spotsweep_aws.ec2 import deadman
from spotsweep_aws.ec2.context import LaunchContext
from spotsweep_aws.ec2.ledger import Launch, Volume
from spotsweep_aws.errors import CloudError, ignoring
from spotsweep_aws.stack import Stack

DEVICE = "/dev/sdf"
KIND = {"spotsweep:volume": "checkpoints"}  # Root volumes have all our other tags too.


def volumes_of(aws: Aws, stack: Stack, **tags: str) -> dict[str, dict[str, Any]]:
    filters = tagged({f"spotsweep:{key}": value for key, value in {"stack": stack.name, **tags}.items()} | KIND)
    found = aws.each("ec2", "describe_volumes", "Volumes", Filters=filters)
    return {each["VolumeId"]: each for each in found if each["State"] not in ("deleting", "deleted")}


def delete_volume(aws: Aws, stack: Stack, volume: str) -> None:
    with ignoring("InvalidVolume.NotFound"):
        aws.client("ec2").delete_volume(VolumeId=volume)
    deadman.disarm(aws, stack, volume)


class Volumes:
    """`attach` and `release` do what can be done now, and are called again until they return True."""

    def __init__(self, site: LaunchContext, slot: int) -> None:
        self._site, self._slot, self._aws, self._timing = site, slot, site.aws, site.aws.timing

    def _existing(self) -> dict[str, dict[str, Any]]:
        return volumes_of(self._aws, self._site.stack, folder=self._site.folder, slot=str(self._slot))

    def _is_recent(self, moment: float) -> bool:
        return self._timing.now() < moment + self._timing.visible

    def zone(self) -> str | None:
        return next((volume["AvailabilityZone"] for volume in self._existing().values()), None)

    def attach(self, launch: Launch, earlier: list[Launch]) -> bool:
        if (chosen := launch.volume) is None:
            self._choose(launch, earlier)
            return False
        volume = self._existing().get(chosen.id, {})
        if any(each["InstanceId"] == launch.instance for each in volume.get("Attachments", [])):
            return self.release(earlier, keep=chosen.id)
        if volume.get("State") == "error" or (not volume and chosen.new and not self._is_recent(chosen.at)):
            raise CloudError(f"EC2 could not make the volume {chosen.id}. Check that the stack's KMS key is enabled.")
        if volume.get("State") == "available":
            with ignoring("IncorrectState", "VolumeInUse", "InvalidVolume.NotFound", "InvalidInstanceID.NotFound"):
                self._aws.client("ec2").attach_volume(VolumeId=chosen.id, InstanceId=launch.instance, Device=DEVICE)
        return False

    def _choose(self, launch: Launch, earlier: list[Launch]) -> None:
        """The last volume if it is in this zone and comes free in time. Otherwise a new one, to be filled from S3."""
        order, ec2, stack = launch.order, self._aws.client("ec2"), self._site.stack
        last = self._existing().get(next((each.volume.id for each in reversed(earlier) if each.volume), ""), {})
        state = last["State"] if last.get("AvailabilityZone") == order.offer.zone else None
        if state == "in-use" and self._is_recent(order.at):
            return
        if state == "available":
            chosen = last["VolumeId"]
            ec2.create_tags(Resources=[chosen], Tags=as_tags({"spotsweep:deadline": order.tags["spotsweep:deadline"]}))
        else:
            chosen = ec2.create_volume(
                ClientToken=order.request["ClientToken"],
                AvailabilityZone=order.offer.zone,
                Size=order.volume_gib,
                VolumeType="gp3",
                Encrypted=True,
                KmsKeyId=stack.outputs["Key"],
                TagSpecifications=[{"ResourceType": "volume", "Tags": as_tags(order.tags | KIND)}],
            )["VolumeId"]
        deadman.arm(self._aws, stack, chosen, order.volume_gone_by - self._timing.shutdown)
        is_used = any(each.booted and each.volume and each.volume.id == chosen for each in earlier)
        self._site.ledger.record(launch.number, "volume", Volume(id=chosen, at=self._timing.now(), new=not is_used))

    def release(self, launches: list[Launch], keep: str = "") -> bool:
        """Delete the volumes of these launches, which have ended, once EC2 has detached them."""
        if not (unreleased := [each for each in launches if each.may_have_a_volume]):
            return True
        existing, numbers = self._existing(), {str(each.number) for each in launches}
        recorded = {each.volume.id: each.volume for each in unreleased if each.volume and each.volume.id != keep}
        # By tag, in case a controller died before it could record one.
        doomed = {name for name, volume in existing.items() if tags_of(volume)["spotsweep:launch"] in numbers} - {keep}
        is_busy = any(existing[name]["State"] in ("in-use", "creating") for name in doomed)
        is_unseen = any(self._is_recent(each.at) for name, each in recorded.items() if name not in existing)
        if is_unseen or (is_busy and any(each.end and self._is_recent(each.end.at) for each in unreleased)):
            return False
        for name in doomed:
            with ignoring("VolumeInUse", "IncorrectState"):  # It is stuck; its schedule or `reap` will get it.
                delete_volume(self._aws, self._site.stack, name)
        for name in recorded.keys() - doomed:  # Already gone. Having no tags, it is not even ours to delete.
            deadman.disarm(self._aws, self._site.stack, name)
        for each in () if is_busy else unreleased:
            self._site.ledger.record(each.number, "released", self._timing.now())
        return True
