"""One-time schedules that remove an instance or a volume even if no controller is left to do it."""

import json
from datetime import UTC, datetime

from spotsweep_aws.account import Aws
from spotsweep_aws.schedules import delete_schedule, put_schedule, schedules_of
from spotsweep_aws.stack import Stack


def arm(aws: Aws, stack: Stack, resource: str, at: float) -> None:
    """Schedule the removal of an instance or a volume, or move its schedule to a new time."""
    is_instance = resource.startswith("i-")
    action = "terminateInstances" if is_instance else "deleteVolume"
    partition = stack.outputs["SchedulerRole"].split(":")[1]
    target = f"arn:{partition}:scheduler:::aws-sdk:ec2:{action}"
    request = json.dumps({"InstanceIds": [resource]} if is_instance else {"VolumeId": resource})
    when = f"at({datetime.fromtimestamp(at, UTC):%Y-%m-%dT%H:%M:%S})"
    put_schedule(aws, stack, resource, {"Arn": target, "Input": request}, ScheduleExpression=when)


def disarm(aws: Aws, stack: Stack, resource: str) -> None:
    delete_schedule(aws, stack, resource)


def armed(aws: Aws, stack: Stack) -> dict[str, float]:
    """Map each resource that has a schedule to the time the schedule was made."""
    return schedules_of(aws, stack, "i-", "vol-")
