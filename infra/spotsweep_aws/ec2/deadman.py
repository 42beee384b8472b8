"""One-time schedules that remove an instance or a volume even if no controller is left to do it."""

import json
from datetime import UTC, datetime

from botocore.exceptions import ClientError

from spotsweep_aws.account import Aws
from spotsweep_aws.errors import code_of, ignoring
from spotsweep_aws.stack import Stack


def arm(aws: Aws, stack: Stack, resource: str, at: float) -> None:
    """Schedule the removal of an instance or a volume, or move its schedule to a new time."""
    is_instance = resource.startswith("i-")
    action = "terminateInstances" if is_instance else "deleteVolume"
    role = stack.outputs["SchedulerRole"]
    partition = role.split(":")[1]
    schedule = {
        "Name": f"{stack.name}.{resource}",
        "ScheduleExpression": f"at({datetime.fromtimestamp(at, UTC):%Y-%m-%dT%H:%M:%S})",
        "ScheduleExpressionTimezone": "UTC",
        "FlexibleTimeWindow": {"Mode": "OFF"},
        "ActionAfterCompletion": "DELETE",
        "Target": {
            "Arn": f"arn:{partition}:scheduler:::aws-sdk:ec2:{action}",
            "RoleArn": role,
            "Input": json.dumps({"InstanceIds": [resource]} if is_instance else {"VolumeId": resource}),
        },
    }
    try:
        aws.client("scheduler").create_schedule(**schedule)
    except ClientError as error:
        if code_of(error) != "ConflictException":
            raise
        aws.client("scheduler").update_schedule(**schedule)


def disarm(aws: Aws, stack: Stack, resource: str) -> None:
    with ignoring("ResourceNotFoundException"):
        aws.client("scheduler").delete_schedule(Name=f"{stack.name}.{resource}")


def armed(aws: Aws, stack: Stack) -> dict[str, float]:
    """Map each resource that has a schedule to the time the schedule was made. No stack's name has a dot."""
    schedules = aws.each("scheduler", "list_schedules", "Schedules", GroupName="default", NamePrefix=f"{stack.name}.")
    return {
        schedule["Name"].partition(".")[2]: schedule["CreationDate"].timestamp()
        for schedule in schedules
        if schedule["Name"].startswith((f"{stack.name}.i-", f"{stack.name}.vol-"))
    }
