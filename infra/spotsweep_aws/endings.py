"""Why an instance ended, and when."""

import re
from datetime import UTC, datetime
from typing import Any

from spotsweep_aws.account import Timing
from spotsweep_aws.ledger import Exit, Launch, Reason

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
