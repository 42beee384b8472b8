"""A slot's checkpoint volume, which passes from each of its instances to the next."""

from typing import Any

from spotsweep_aws.account import Aws, as_tags, tagged, tags_of
from spotsweep_aws.ec2 import deadman
from spotsweep_aws.ec2.context import LaunchContext
from spotsweep_aws.ec2.ledger import Launch, LaunchRequest, Volume
from spotsweep_aws.errors import CloudError, ignoring
from spotsweep_aws.stack import Stack

DEVICE = "/dev/sdf"
CHECKPOINT_TAG = {"spotsweep:volume": "checkpoints"}  # Root volumes have all our other tags too.


def volumes_of(aws: Aws, stack: Stack, **tags: str) -> dict[str, dict[str, Any]]:
    """Describe, by id, the stack's checkpoint volumes that have these `spotsweep:` tags."""
    wanted = {f"spotsweep:{key}": value for key, value in {"stack": stack.name, **tags}.items()}
    volumes = aws.each("ec2", "describe_volumes", "Volumes", Filters=tagged(wanted | CHECKPOINT_TAG))
    return {volume["VolumeId"]: volume for volume in volumes if volume["State"] not in ("deleting", "deleted")}


def delete_volume(aws: Aws, stack: Stack, volume: str) -> None:
    with ignoring("InvalidVolume.NotFound"):
        aws.client("ec2").delete_volume(VolumeId=volume)
    deadman.disarm(aws, stack, volume)


class Volumes:
    """Manages one slot's volumes. `attach` and `release` never wait: call them again until they return True."""

    def __init__(self, context: LaunchContext, slot: int) -> None:
        self._context = context
        self._aws = context.aws
        self._stack = context.stack
        self._timing = context.aws.timing
        self._slot = slot

    def zone(self) -> str | None:
        """Return the zone of the slot's volume, if it has one."""
        return next((volume["AvailabilityZone"] for volume in self._existing().values()), None)

    def attach(self, launch: Launch, earlier: list[Launch]) -> bool:
        """Choose a volume, attach it to the launch's instance, and then release those of the earlier launches."""
        chosen = launch.volume
        if chosen is None:
            self._choose(launch, earlier)
            return False
        volume = self._existing().get(chosen.id, {})
        if any(attachment["InstanceId"] == launch.instance for attachment in volume.get("Attachments", [])):
            return self.release(earlier, keep=chosen.id)
        never_appeared = not volume and chosen.new and not self._is_recent(chosen.at)
        if volume.get("State") == "error" or never_appeared:
            raise CloudError(f"EC2 could not make the volume {chosen.id}. Check that the stack's KMS key is enabled.")
        if volume.get("State") == "available":
            with ignoring("IncorrectState", "VolumeInUse", "InvalidVolume.NotFound", "InvalidInstanceID.NotFound"):
                self._aws.client("ec2").attach_volume(VolumeId=chosen.id, InstanceId=launch.instance, Device=DEVICE)
        return False

    def release(self, launches: list[Launch], keep: str = "") -> bool:
        """Delete the volumes of these ended launches, except the one to `keep`, once EC2 has detached them."""
        unreleased = [launch for launch in launches if launch.may_have_a_volume]
        if not unreleased:
            return True
        existing = self._existing()
        volumes = [launch.volume for launch in unreleased if launch.volume]
        recorded = {volume.id: volume for volume in volumes if volume.id != keep}
        unwanted = _created_for(launches, existing) - {keep}
        is_busy = any(existing[name]["State"] in ("in-use", "creating") for name in unwanted)
        is_unseen = any(self._is_recent(volume.at) for name, volume in recorded.items() if name not in existing)
        has_just_ended = any(launch.end and self._is_recent(launch.end.noticed) for launch in unreleased)
        if is_unseen or (is_busy and has_just_ended):
            return False
        for name in unwanted:
            with ignoring("VolumeInUse", "IncorrectState"):  # It is stuck; its schedule or `reap` will delete it.
                delete_volume(self._aws, self._stack, name)
        for name in recorded.keys() - unwanted:  # Already gone. Having no tags, it is not even ours to delete.
            deadman.disarm(self._aws, self._stack, name)
        if not is_busy:
            for launch in unreleased:
                self._context.ledger.record(launch.number, "released", self._timing.now())
        return True

    def _choose(self, launch: Launch, earlier: list[Launch]) -> None:
        """Reuse the last volume if it is in this zone and comes free in time, or create one to be filled from S3."""
        request = launch.order
        earlier_ids = [other.volume.id for other in earlier if other.volume]
        last_id = earlier_ids[-1] if earlier_ids else ""
        last = self._existing().get(last_id, {})
        state = last["State"] if last.get("AvailabilityZone") == request.offer.zone else None
        if state == "in-use" and self._is_recent(request.at):
            return
        if state == "available":
            chosen = last_id
            new_deadline = as_tags({"spotsweep:deadline": request.tags["spotsweep:deadline"]})
            self._aws.client("ec2").create_tags(Resources=[chosen], Tags=new_deadline)
        else:
            chosen = self._create(request)
        deadman.arm(self._aws, self._stack, chosen, request.volume_gone_by - self._timing.shutdown)
        is_used = any(other.booted and other.volume and other.volume.id == chosen for other in earlier)
        self._context.ledger.record(launch.number, "volume", Volume(id=chosen, at=self._timing.now(), new=not is_used))

    def _create(self, request: LaunchRequest) -> str:
        volume = self._aws.client("ec2").create_volume(
            ClientToken=request.request["ClientToken"],
            AvailabilityZone=request.offer.zone,
            Size=request.volume_gib,
            VolumeType="gp3",
            Encrypted=True,
            KmsKeyId=self._stack.outputs["Key"],
            TagSpecifications=[{"ResourceType": "volume", "Tags": as_tags(request.tags | CHECKPOINT_TAG)}],
        )
        return volume["VolumeId"]

    def _existing(self) -> dict[str, dict[str, Any]]:
        return volumes_of(self._aws, self._stack, folder=self._context.folder, slot=str(self._slot))

    def _is_recent(self, moment: float) -> bool:
        """Whether EC2's replies may not yet show a change that was made at this moment."""
        return self._timing.now() < moment + self._timing.propagation


def _created_for(launches: list[Launch], volumes: dict[str, dict[str, Any]]) -> set[str]:
    """Find the launches' volumes by tag, in case a controller died before it could record one."""
    numbers = {str(launch.number) for launch in launches}
    return {name for name, volume in volumes.items() if tags_of(volume)["spotsweep:launch"] in numbers}
