"""A slot's checkpoint volume, which passes from each of its instances to the next."""

from typing import Any

from spotsweep_aws.account import Aws, as_tags, tagged, tags_of
from spotsweep_aws.ec2 import deadman
from spotsweep_aws.ec2.context import LaunchContext
from spotsweep_aws.ec2.launch_request import client_token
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

    def zone(self, earlier: list[Launch]) -> str | None:
        """Return the zone of the volume that the slot's next instance should take over, if there is one."""
        return self._to_take_over(earlier).get("AvailabilityZone")

    def attach(self, launch: Launch, earlier: list[Launch]) -> bool:
        """Choose a volume, and attach it to the launch's instance."""
        chosen = launch.volume or self._choose(launch, earlier)
        if chosen is None:
            return False
        volume = self._existing().get(chosen.id, {})
        if any(attachment["InstanceId"] == launch.instance for attachment in volume.get("Attachments", [])):
            return True
        never_appeared = not volume and chosen.new and not self._is_recent(chosen.at)
        if volume.get("State") == "error" or never_appeared:
            raise CloudError(f"EC2 could not make the volume {chosen.id}. Check that the stack's KMS key is enabled.")
        if volume.get("State") == "available":
            with ignoring("IncorrectState", "VolumeInUse", "InvalidVolume.NotFound", "InvalidInstanceID.NotFound"):
                self._aws.client("ec2").attach_volume(VolumeId=chosen.id, InstanceId=launch.instance, Device=DEVICE)
        return False

    def release(self, launches: list[Launch], keep: str = "") -> bool:
        """Delete the volumes of these ended launches, except the one to `keep`. Return False if waiting would help.

        A volume that stays attached is left to a later step, to its schedule or to `reap`.
        """
        is_done = True
        for launch in launches:
            if launch.may_have_a_volume and not self._release(launch, keep):
                is_done = False
        return is_done

    def _release(self, launch: Launch, keep: str) -> bool:
        assert launch.end
        existing = self._existing()
        unwanted = _volumes_for(launch, existing) - {keep}
        if any(existing[name]["State"] in ("in-use", "creating") for name in unwanted):
            # A GPU instance takes minutes to shut down, and a terminated one lets go of its volume in seconds.
            return launch.end.is_shutting_down or not self._is_recent(launch.end.noticed)
        if (chosen := launch.volume) and chosen.id not in existing:
            if chosen.new and not launch.attached and self._is_recent(chosen.at):
                return False  # It may have yet to show.
            deadman.disarm(self._aws, self._stack, chosen.id)  # Having no tags, it is not even ours to delete.
        for name in unwanted:
            with ignoring("VolumeInUse", "IncorrectState"):  # It is stuck; its schedule or `reap` will delete it.
                delete_volume(self._aws, self._stack, name)
        self._context.ledger.record(launch.number, "released", self._timing.now())
        return True

    def _to_take_over(self, earlier: list[Launch]) -> dict[str, Any]:
        """Describe the slot's last volume if it is free, or worth waiting for. Otherwise the result is empty.

        A worker that has reported its exit has also saved its checkpoints to S3, unless it crashed.
        """
        chosen = [launch.volume.id for launch in earlier if launch.volume]
        if not chosen:
            return {}
        volume = self._existing().get(chosen[-1], {})
        workers = _workers_on(chosen[-1], earlier)
        has_newest_checkpoints = any(not last.exit or last.exit.reason == "crashed" for last in workers[-1:])
        return volume if volume.get("State") == "available" or has_newest_checkpoints else {}

    def _choose(self, launch: Launch, earlier: list[Launch]) -> Volume | None:
        """Reuse the last volume if it is in this zone and comes free in time, or create one to be filled from S3."""
        request = launch.order
        last = self._to_take_over(earlier)
        state = last["State"] if last.get("AvailabilityZone") == request.offer.zone else None
        if state == "in-use" and self._is_recent(request.at):
            return None
        if state == "available":
            chosen = last["VolumeId"]
            new_deadline = as_tags({"spotsweep:deadline": request.tags["spotsweep:deadline"]})
            self._aws.client("ec2").create_tags(Resources=[chosen], Tags=new_deadline)
        else:
            chosen = self._create(request)
        deadman.arm(self._aws, self._stack, chosen, request.volume_gone_by - self._timing.shutdown)
        volume = Volume(id=chosen, at=self._timing.now(), new=not _workers_on(chosen, earlier))
        return volume if self._context.ledger.record(launch.number, "volume", volume) else None

    def _create(self, request: LaunchRequest) -> str:
        volume = self._aws.client("ec2").create_volume(
            ClientToken=client_token(f"volume {request.request['ClientToken']}"),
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


def _volumes_for(launch: Launch, volumes: dict[str, dict[str, Any]]) -> set[str]:
    """Find a launch's volumes. One is known only by its tag if a controller died before it could record it."""
    names = {name for name, volume in volumes.items() if tags_of(volume)["spotsweep:launch"] == str(launch.number)}
    if launch.volume and launch.volume.id in volumes:
        names.add(launch.volume.id)
    return names


def _workers_on(volume: str, launches: list[Launch]) -> list[Launch]:
    """Return the launches whose workers have started on this volume."""
    return [launch for launch in launches if launch.booted and launch.volume and launch.volume.id == volume]
