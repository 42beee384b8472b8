"""One-time schedules that remove an instance or a volume even if we are gone."""

import json
from datetime import UTC, datetime

from botocore.exceptions import ClientError

from spotsweep_aws.account import Aws
from spotsweep_aws.errors import code_of, ignoring
from spotsweep_aws.stack import Stack


def arm(aws: Aws, stack: Stack, resource: str, at: float) -> None:
    is_instance = resource.startswith("i-")
    action = "terminateInstances" if is_instance else "deleteVolume"
    schedule = {
        "Name": f"{stack.name}.{resource}",
        "ScheduleExpression": f"at({datetime.fromtimestamp(at, UTC):%Y-%m-%dT%H:%M:%S})",
        "ScheduleExpressionTimezone": "UTC",
        "FlexibleTimeWindow": {"Mode": "OFF"},
        "ActionAfterCompletion": "DELETE",
        "Target": {
            "Arn": f"arn:{stack.outputs['SchedulerRole'].split(':')[1]}:scheduler:::aws-sdk:ec2:{action}",
            "RoleArn": stack.outputs["SchedulerRole"],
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
    """The resources that have a schedule, each with the time that it was made. No stack's name has a dot."""
    schedules = aws.each("scheduler", "list_schedules", "Schedules", GroupName="default", NamePrefix=f"{stack.name}.")
    return {
        each["Name"].partition(".")[2]: each["CreationDate"].timestamp()
        for each in schedules
        if each["Name"].startswith((f"{stack.name}.i-", f"{stack.name}.vol-"))
    }
