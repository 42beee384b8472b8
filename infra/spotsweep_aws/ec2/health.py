"""Whether an instance has hung, when and why it ended, and whether it got the sweep any further."""

import re
from datetime import UTC, datetime
from typing import Any

from spotsweep_aws.account import Timing
from spotsweep_aws.ec2.context import LaunchContext, Silence
from spotsweep_aws.ec2.ledger import Exit, Launch, Reason

DOWNLOAD_SECONDS_PER_GIB = 20  # The first heartbeat follows the download of the data.
EXTERNAL_REASONS = ("refused", "reclaimed", "stopped")  # EC2 or the user ended the launch.
RECLAIM_CODES = {"Server.SpotInstanceTermination", "Server.SpotInstanceShutdown"}
FATAL_CODES = {
    "Client.InternalError",
    "Client.InvalidKMSKey.InvalidState",
    "Client.VolumeLimitExceeded",
    "Client.InvalidSnapshot.NotFound",
}


def find_hang(context: LaunchContext, launch: Launch) -> str | None:
    """Say how an instance whose worker has started is known to have hung, or return None if it has not."""
    if _fails_status_checks(context, launch):
        return "it has hung, by EC2's status checks."
    silence = _measure_silence(context, launch)
    download_seconds = 0 if silence.heartbeat else DOWNLOAD_SECONDS_PER_GIB * launch.order.volume_gib
    if silence.seconds > context.aws.timing.silent + download_seconds:
        return f"it has hung, with no heartbeat for {silence.seconds / 60:.0f} min."
    return None


def _fails_status_checks(context: LaunchContext, launch: Launch) -> bool:
    timing = context.aws.timing
    path = "InstanceStatuses[].*[].Details[?Status == 'failed'][].ImpairedSince"  # Its own, its host's, its disks'.
    failing = context.aws.each("ec2", "describe_instance_status", path, InstanceIds=[launch.instance])
    return any(timing.now() > since.timestamp() + timing.impaired for since in failing)


def _measure_silence(context: LaunchContext, launch: Launch) -> Silence:
    timing = context.aws.timing
    now = timing.now()
    heartbeat = (context.ledger.heartbeat(launch.number) or b"").decode()
    seconds = 0.0
    if (last := context.silences.get(launch.number)) and last.heartbeat == heartbeat:
        # The time for which we slept says nothing about the instance.
        seconds = last.seconds + min(now - last.at, 2 * timing.check_in)
    context.silences[launch.number] = Silence(heartbeat, seconds, now)
    return context.silences[launch.number]


def stalled_launches(launches: list[Launch], progress: str) -> list[Launch]:
    """Return the launches that began and ended with the sweep where it is now, unless EC2 or the user ended them."""
    started_here = [launch for launch in launches if launch.instance and launch.order.progress == progress]
    return [launch for launch in started_here if launch.end and launch.end.reason not in EXTERNAL_REASONS]


def had_time_to_work(launch: Launch, timing: Timing) -> bool:
    """Return False if booting took nearly all the time that the budget paid for."""
    return launch.booted is not None and launch.order.wrap_up_at - launch.booted > timing.silent


def infer_end(launch: Launch, instance: dict[str, Any], timing: Timing) -> Exit:
    """Work out when and why an instance ended. An unknown time is put as late as it can have been.

    `instance` is EC2's description, which is empty once EC2 has forgotten the instance.
    """
    upper_bounds = [timing.now(), launch.order.stopped_by]
    upper_bounds += [report.at + 2 * timing.shutdown for report in (launch.exit, launch.stopped) if report]
    if match := re.search(r"\((\d{4}-\d\d-\d\d \d\d:\d\d:\d\d)", instance.get("StateTransitionReason", "")):
        upper_bounds.append(datetime.fromisoformat(match[1]).replace(tzinfo=UTC).timestamp() + 1)
    at = max(launch.order.at, min(upper_bounds))
    reason, message = _cause(launch, instance.get("StateReason", {}), at)
    return Exit(at=at, reason=reason, message=message)


def _cause(launch: Launch, state: dict[str, str], at: float) -> tuple[Reason, str]:
    if launch.exit and launch.exit.reason != "stopped":  # A worker that powers off after a notice looks self-initiated.
        return launch.exit.reason, launch.exit.message
    if launch.stopped:
        return launch.stopped.reason, launch.stopped.message
    if state.get("Code") in RECLAIM_CODES:
        return "reclaimed", ""
    if state.get("Code") in FATAL_CODES:
        return "failed", f"EC2 ended it at launch ({state.get('Message')}). Check the KMS key and the EBS quota."
    if at >= launch.order.deadline:
        return "deadline", ""
    # Without a volume it powered off because no controller attached one.
    if state.get("Code") == "Client.InstanceInitiatedShutdown" and launch.attached and not launch.exit:
        return ("crashed", "its worker died.") if launch.booted else ("failed", "it crashed while booting.")
    return "lost", ""
