"""What happens on AWS without being asked: instances boot, are reclaimed and power off, and schedules fire."""

import json
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any, Protocol

from spotsweep_aws.account import Aws, tags_of
from spotsweep_aws.ec2.volumes import DEVICE
from spotsweep_aws.errors import ignoring
from spotsweep_aws.rehearsal.strict import terminate

VOLUME_WAIT_SECONDS = 600  # As in the boot script.


class Machine(Protocol):
    """What runs on a booted instance."""

    def ending(self) -> str | None:
        """Return EC2's reason code once the machine has powered off or been reclaimed, and None until then."""

    def shut_down(self) -> bool:
        """Ask the machine to stop, as a termination does. Return True once it has."""


class World:
    """Moves moto's instances and schedules on with each `tick`.

    `aws` reaches moto directly. `boot` starts a machine from an instance's id, its tags and its volume's id.
    `invoke` starts the stack's function with an event.
    """

    def __init__(
        self, aws: Aws, boot: Callable[[str, dict[str, str], str], Machine], invoke: Callable[[str], None]
    ) -> None:
        self._aws = aws
        self._boot = boot
        self._invoke = invoke
        self._invoked_at: dict[str, float] = {}  # By schedule.
        self._moto = aws.client("ec2")._make_api_call
        self.machines: dict[str, Machine] = {}

    def tick(self) -> None:
        now = self._aws.timing.now()
        filters = [{"Name": "instance-state-name", "Values": ["running"]}]
        running = {instance["InstanceId"]: instance for instance in self._aws.instances(Filters=filters)}
        for name, machine in list(self.machines.items()):
            if name not in running and machine.shut_down():
                del self.machines[name]
        for name, instance in running.items():
            if reason := self._advance(name, instance, now):
                terminate(self._moto, name, reason, now)
        self._fire_schedules(now)

    def _advance(self, name: str, instance: dict[str, Any], now: float) -> str | None:
        """Boot the instance once it has its volume. Return EC2's reason code if it ends now."""
        tags = tags_of(instance)
        if "spotsweep:deadline" not in tags:
            return None
        if now >= float(tags["spotsweep:deadline"]):
            return "Client.InstanceInitiatedShutdown"
        if name in self.machines:
            return self.machines[name].ending()
        for mapping in instance["BlockDeviceMappings"]:
            if mapping["DeviceName"] == DEVICE:
                self.machines[name] = self._boot(name, tags, mapping["Ebs"]["VolumeId"])
                return None
        return "Client.InstanceInitiatedShutdown" if now > float(tags["rehearsal:at"]) + VOLUME_WAIT_SECONDS else None

    def _fire_schedules(self, now: float) -> None:
        scheduler = self._aws.client("scheduler")
        for name in list(self._aws.each("scheduler", "list_schedules", "Schedules[].Name")):
            with ignoring("ResourceNotFoundException"):
                schedule = scheduler.get_schedule(Name=name)
                if self._advance_schedule(schedule, now):
                    scheduler.delete_schedule(Name=name)

    def _advance_schedule(self, schedule: dict[str, Any], now: float) -> bool:
        """Call a schedule's target if that is due, and return whether the schedule has had its last time."""
        if schedule["ScheduleExpression"].startswith("at("):
            due = schedule["ScheduleExpression"].removeprefix("at(").removesuffix(")")
            is_due = now >= datetime.fromisoformat(due).replace(tzinfo=UTC).timestamp()
            if is_due:
                self._fire(schedule["Target"], now)
            return is_due
        if now >= schedule["EndDate"].timestamp():
            return True
        if now >= self._invoked_at.get(schedule["Name"], 0) + self._aws.timing.check_in:
            self._invoked_at[schedule["Name"]] = now
            self._invoke(schedule["Target"]["Input"])
        return False

    def _fire(self, target: dict[str, str], now: float) -> None:
        request = json.loads(target["Input"])
        with ignoring("InvalidVolume.NotFound", "VolumeInUse"):
            if target["Arn"].endswith(":ec2:deleteVolume"):
                self._moto("DeleteVolume", request)
            elif target["Arn"].endswith(":ec2:terminateInstances"):
                (reservation,) = self._moto("DescribeInstances", request)["Reservations"]
                if reservation["Instances"][0]["State"]["Name"] == "running":
                    terminate(self._moto, request["InstanceIds"][0], "Client.UserInitiatedShutdown", now)
