"""A slot's checkpoint volume, which passes from each of its instances to the next."""

from typing import Any

from spotsweep_aws import deadman
from spotsweep_aws.account import Aws, as_tags, tagged, tags_of
from spotsweep_aws.errors import CloudError, ignoring
from spotsweep_aws.ledger import Launch, Ledger, Volume
from spotsweep_aws.stack import Stack

DEVICE = "/dev/sdf"
KIND = {"spotsweep:volume": "checkpoints"}  # Root volumes have all our other tags too.


def delete_volume(aws: Aws, stack: Stack, volume: str) -> None:
    with ignoring("InvalidVolume.NotFound"):
        aws.client("ec2").delete_volume(VolumeId=volume)
    deadman.disarm(aws, stack, volume)


class Volumes:
    """Each method does what can be done now, and is called again until it returns True."""

    def __init__(self, aws: Aws, stack: Stack, ledger: Ledger, folder: str, slot: int) -> None:
        self._aws, self._stack, self._ledger = aws, stack, ledger
        self._filters = tagged(
            {"spotsweep:stack": stack.name, "spotsweep:folder": folder, "spotsweep:slot": str(slot), **KIND}
        )

    def _existing(self) -> dict[str, dict[str, Any]]:
        volumes = self._aws.each("ec2", "describe_volumes", "Volumes", Filters=self._filters)
        return {each["VolumeId"]: each for each in volumes if each["State"] not in ("deleting", "deleted")}

    def zone(self) -> str | None:
        return next((volume["AvailabilityZone"] for volume in self._existing().values()), None)

    def attach(self, launch: Launch, earlier: list[Launch]) -> bool:
        existing, order, now = self._existing(), launch.order, self._aws.timing.now()
        if launch.volume is None:
            self._choose(launch, earlier, existing)
            return False
        volume = existing.get(launch.volume.id)
        if volume and any(each["InstanceId"] == launch.instance for each in volume.get("Attachments", [])):
            return self.release(earlier, keep=launch.volume.id)
        if volume and volume["State"] == "available":
            with ignoring("IncorrectState", "VolumeInUse", "InvalidVolume.NotFound", "InvalidInstanceID.NotFound"):
                self._aws.client("ec2").attach_volume(
                    VolumeId=launch.volume.id, InstanceId=launch.instance, Device=DEVICE
                )
        elif (
            volume["State"] == "error"
            if volume
            else launch.volume.new and now > order.at + 2 * self._aws.timing.visible
        ):
            raise CloudError(
                f"EC2 could not make the volume {launch.volume.id}. Check that the stack's KMS key is enabled."
            )
        return False

    def _choose(self, launch: Launch, earlier: list[Launch], existing: dict[str, dict[str, Any]]) -> None:
        """The last volume if it is in this zone and comes free in time. Otherwise a new one, to be filled from S3."""
        order, ec2, timing = launch.order, self._aws.client("ec2"), self._aws.timing
        last = next((each.volume.id for each in reversed(earlier) if each.volume), "")
        state = (
            existing[last]["State"]
            if last in existing and existing[last]["AvailabilityZone"] == order.offer.zone
            else None
        )
        if state == "in-use" and timing.now() < order.at + timing.visible:
            return
        if state == "available":
            chosen = last
            ec2.create_tags(Resources=[last], Tags=as_tags({"spotsweep:deadline": order.tags["spotsweep:deadline"]}))
        else:
            chosen = ec2.create_volume(
                ClientToken=order.request["ClientToken"],
                AvailabilityZone=order.offer.zone,
                Size=order.volume_gib,
                VolumeType="gp3",
                Encrypted=True,
                KmsKeyId=self._stack.outputs["Key"],
                TagSpecifications=[{"ResourceType": "volume", "Tags": as_tags(order.tags | KIND)}],
            )["VolumeId"]
        deadman.arm(self._aws, self._stack, chosen, order.volume_gone_by - timing.shutdown)
        is_used = any(each.booted and each.volume and each.volume.id == chosen for each in earlier)
        self._ledger.record(launch.number, "volume", Volume(id=chosen, new=not is_used))

    def release(self, launches: list[Launch], keep: str | None = None) -> bool:
        """Delete the volumes of these launches, which have ended, once EC2 has detached them."""
        timing, unreleased = self._aws.timing, [each for each in launches if each.instance and not each.released]
        if not unreleased:
            return True
        existing, numbers = self._existing(), {str(each.number) for each in launches}
        # By tag too, in case a controller died before it could record one.
        doomed = {name for name, volume in existing.items() if tags_of(volume)["spotsweep:launch"] in numbers}
        doomed = (doomed | {each.volume.id for each in unreleased if each.volume}) - {keep or ""}
        unseen = any(
            each.volume and each.volume.new and each.volume.id in doomed - existing.keys() for each in unreleased
        )
        busy = any(existing[name]["State"] in ("in-use", "creating") for name in doomed & existing.keys())
        last = unreleased[-1]
        if (busy and last.end and timing.now() < last.end.at + timing.visible) or (
            unseen and timing.now() < last.order.at + timing.visible
        ):
            return False
        for name in doomed:
            with ignoring("VolumeInUse", "IncorrectState"):  # It is stuck; its schedule or `reap` will get it.
                delete_volume(self._aws, self._stack, name)
        for each in unreleased if not busy else ():
            self._ledger.record(each.number, "released", timing.now())
        return True
