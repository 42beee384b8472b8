"""Removing what a stack's sweeps have left behind. It touches only what carries the stack's tag."""

from typing import Any

from spotsweep_aws.account import Aws, tagged, tags_of
from spotsweep_aws.ec2 import deadman
from spotsweep_aws.ec2.runs import RUN_PREFIX
from spotsweep_aws.ec2.volumes import delete_volume, volumes_of
from spotsweep_aws.errors import ignoring
from spotsweep_aws.schedules import delete_schedule, schedules_of
from spotsweep_aws.stack import Stack


def instances(aws: Aws, stack: Stack) -> list[dict[str, Any]]:
    """Describe the stack's instances that have not been terminated."""
    found = aws.instances(Filters=tagged({"spotsweep:stack": stack.name}))
    return [instance for instance in found if instance["State"]["Name"] != "terminated"]


def stop_functions(aws: Aws, stack: Stack) -> None:
    """Delete the schedules that invoke the stack's function, so that it launches nothing more."""
    for name in schedules_of(aws, stack, RUN_PREFIX):
        delete_schedule(aws, stack, name)


def reap(aws: Aws, stack: Stack, *, all_volumes: bool = False) -> list[str]:
    """Remove what is past its deadline, and schedules that have nothing left to remove. Return their names.

    With `all_volumes`, detached volumes and unneeded schedules are removed however young they are.
    """
    timing = aws.timing
    removed = []

    def is_overdue(resource: dict[str, Any], grace: float) -> bool:
        return timing.now() > float(tags_of(resource).get("spotsweep:deadline", "inf")) + grace

    schedules = deadman.armed(aws, stack)  # First, so that each one's resource is older than the listings below.
    alive = set()
    for instance in instances(aws, stack):
        if is_overdue(instance, timing.shutdown):
            aws.client("ec2").terminate_instances(InstanceIds=[instance["InstanceId"]])
            removed.append(instance["InstanceId"])
        else:
            alive.add(instance["InstanceId"])
    for volume in volumes_of(aws, stack).values():
        alive.add(volume["VolumeId"])
        if volume["State"] in ("available", "error") and (all_volumes or is_overdue(volume, timing.volume_linger)):
            with ignoring("VolumeInUse"):
                delete_volume(aws, stack, volume["VolumeId"])
                removed.append(volume["VolumeId"])
    for resource, created in schedules.items():
        if resource not in alive and (all_volumes or timing.now() > created + timing.propagation):
            deadman.disarm(aws, stack, resource)
            removed.append(f"the schedule of {resource}")
    return removed
