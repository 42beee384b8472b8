"""Noticing a machine that has hung, and launches that get a sweep no further."""

import re
from datetime import UTC, datetime
from typing import Any

from spotsweep_aws.account import Timing
from spotsweep_aws.ec2.context import LaunchContext
from spotsweep_aws.ec2.ledger import Exit, Launch, Reason

MAX_FRUITLESS = 3
BLAMELESS = ("refused", "reclaimed", "stopped")
DOWNLOAD_SECONDS_PER_GIB = 20  # The first heartbeat follows the download of the data.


class Watchdog:
    """Watches one launch, once its worker has started."""

    def __init__(self, site: LaunchContext) -> None:
        self._site = site
        self._timing = site.aws.timing
        self._heartbeat: bytes | None = None
        self._silence = 0.0  # Counted in polls, since the time for which we slept says nothing about the machine.

    def hang(self, launch: Launch) -> str | None:
        """How the machine is known to have hung, if it has. Call this once in each poll."""
        if self._fails_status_checks(launch):
            return "it has hung, by EC2's status checks."
        if self._is_silent(launch):
            return f"it has hung, with no heartbeat for {self._silence / 60:.0f} min."
        return None

    def _fails_status_checks(self, launch: Launch) -> bool:
        path = "InstanceStatuses[].*[].Details[?Status == 'failed'][].ImpairedSince"  # Its own, its host's, its disks'.
        failing = self._site.aws.each("ec2", "describe_instance_status", path, InstanceIds=[launch.instance])
        return any(self._timing.now() > since.timestamp() + self._timing.impaired for since in failing)

    def _is_silent(self, launch: Launch) -> bool:
        heartbeat = self._site.ledger.heartbeat(launch.number)
        self._silence = self._silence + self._timing.poll if heartbeat == self._heartbeat else 0
        self._heartbeat = heartbeat
        download = 0 if heartbeat else DOWNLOAD_SECONDS_PER_GIB * launch.order.volume_gib
        return self._silence > self._timing.silent + download


def fruitless(launches: list[Launch], progress: str) -> list[Launch]:
    """The instances that began and ended with the sweep where it is now, unless EC2 or the user ended them."""
    ended = (each for each in launches if each.instance and each.end and each.end.reason not in BLAMELESS)
    return [each for each in ended if each.order.progress == progress]


def had_time_to_work(launch: Launch, timing: Timing) -> bool:
    """False if booting took nearly all the time that the budget bought."""
    return launch.booted is not None and launch.order.wrap_up_at - launch.booted > timing.silent


RECLAIMED = {"Server.SpotInstanceTermination", "Server.SpotInstanceShutdown"}
INCURABLE = {
    "Client.InternalError",
    "Client.InvalidKMSKey.InvalidState",
    "Client.VolumeLimitExceeded",
    "Client.InvalidSnapshot.NotFound",
}


def ending(launch: Launch, instance: dict[str, Any], timing: Timing) -> Exit:
    """`instance` is empty once EC2 has forgotten it. An unknown end is put as late as it can have been."""
    order = launch.order
    ends = [timing.now(), order.stopped_by]
    ends += [said.at + 2 * timing.shutdown for said in (launch.exit, launch.stopped) if said]
    if stamp := re.search(r"\((\d{4}-\d\d-\d\d \d\d:\d\d:\d\d)", instance.get("StateTransitionReason", "")):
        ends.append(datetime.fromisoformat(stamp[1]).replace(tzinfo=UTC).timestamp() + 1)
    at = max(order.at, min(ends))
    reason, message = _cause(launch, instance.get("StateReason", {}), at)
    return Exit(at=at, reason=reason, message=message)


def _cause(launch: Launch, state: dict[str, str], at: float) -> tuple[Reason, str]:
    if launch.exit and launch.exit.reason != "stopped":  # A worker that powers off after a notice looks self-initiated.
        return launch.exit.reason, launch.exit.message
    if launch.stopped:
        return launch.stopped.reason, launch.stopped.message
    if state.get("Code") in RECLAIMED:
        return "reclaimed", ""
    if state.get("Code") in INCURABLE:
        return "failed", f"EC2 ended it at launch ({state.get('Message')}). Check the KMS key and the EBS quota."
    if at >= launch.order.deadline:
        return "deadline", ""
    # Without a volume it powered off because no controller brought one.
    if state.get("Code") == "Client.InstanceInitiatedShutdown" and launch.attached and not launch.exit:
        return ("crashed", "its worker died.") if launch.booted else ("failed", "it crashed while booting.")
    return "lost", ""
