"""A stack's EventBridge schedules. Each is called `<stack>.<name>`, and deletes itself after its last time."""

from typing import Any

from botocore.exceptions import ClientError

from spotsweep_aws.account import Aws
from spotsweep_aws.errors import code_of, ignoring
from spotsweep_aws.stack import Stack


def put_schedule(aws: Aws, stack: Stack, name: str, target: dict[str, Any], **when: Any) -> None:
    """Create a schedule, or replace the one that has this name."""
    schedule = {
        "Name": f"{stack.name}.{name}",
        "ScheduleExpressionTimezone": "UTC",
        "FlexibleTimeWindow": {"Mode": "OFF"},
        "ActionAfterCompletion": "DELETE",
        "Target": target | {"RoleArn": stack.outputs["SchedulerRole"]},
        **when,
    }
    try:
        aws.client("scheduler").create_schedule(**schedule)
    except ClientError as error:
        if code_of(error) != "ConflictException":
            raise
        aws.client("scheduler").update_schedule(**schedule)


def delete_schedule(aws: Aws, stack: Stack, name: str) -> None:
    with ignoring("ResourceNotFoundException"):
        aws.client("scheduler").delete_schedule(Name=f"{stack.name}.{name}")


def schedules_of(aws: Aws, stack: Stack, *prefixes: str) -> dict[str, float]:
    """Map the names that start with one of these prefixes to the times at which their schedules were made."""
    ours = f"{stack.name}."  # No stack's name has a dot.
    schedules = aws.each("scheduler", "list_schedules", "Schedules", GroupName="default", NamePrefix=ours)
    wanted = tuple(ours + prefix for prefix in prefixes)
    return {
        schedule["Name"].removeprefix(ours): schedule["CreationDate"].timestamp()
        for schedule in schedules
        if schedule["Name"].startswith(wanted)
    }
