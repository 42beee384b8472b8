"""Noticing a machine that has hung, and launches that get a sweep no further."""

from spotsweep_aws.account import Timing
from spotsweep_aws.ledger import Launch
from spotsweep_aws.site import Site

MAX_FRUITLESS = 3
BLAMELESS = ("refused", "reclaimed", "stopped")
DOWNLOAD_SECONDS_PER_GIB = 20  # The first heartbeat follows the download of the data.


class Watchdog:
    """Watches one launch, once its worker has started."""

    def __init__(self, site: Site) -> None:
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
