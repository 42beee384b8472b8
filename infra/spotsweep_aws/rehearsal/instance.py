"""A local process in the place of an instance. It does what the boot script would, around the same worker."""

import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

from spotsweep_aws.account import Aws
from spotsweep_aws.ec2.ledger import machine_name
from spotsweep_aws.rehearsal.connect import RECLAIM_TAG, instance_environment
from spotsweep_aws.s3 import S3Store

NOTICE_SECONDS = 120
SHUTDOWN_SECONDS = 10


class Instance:
    """Runs the worker as a subprocess, uploads its log, and plays out a reclaim if the instance is tagged for one."""

    def __init__(
        self, aws: Aws, endpoint: str, command: list[str], name: str, tags: dict[str, str], disk: Path
    ) -> None:
        folder = tags["spotsweep:folder"]
        launch = tags["spotsweep:launch"]
        self._store = S3Store(folder, aws)
        self._log = disk / f"{name}.log"
        self._log_key = f"logs/{machine_name(int(launch))}.log"
        self._uploaded_bytes = 0
        self._will_be_reclaimed = int(launch) < int(tags.get(RECLAIM_TAG, 0))
        self._notice_at = float("inf")
        self._kill_at = float("inf")
        disk.mkdir(parents=True, exist_ok=True)
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [*command, folder, launch, str(disk)], stdout=log, stderr=log, env=instance_environment(endpoint, name)
            )

    def began_a_trial(self) -> None:
        if self._will_be_reclaimed:
            self._notice_at = min(self._notice_at, time.time())

    @property
    def has_notice(self) -> bool:
        return time.time() >= self._notice_at

    @property
    def has_exited(self) -> bool:
        return self._process.poll() is not None

    def ending(self) -> str | None:
        if time.time() > self._notice_at + NOTICE_SECONDS:
            self._process.kill()
        if not self._upload_log():
            return None
        return "Server.SpotInstanceTermination" if self.has_notice else "Client.InstanceInitiatedShutdown"

    def shut_down(self) -> bool:
        self._kill_at = min(self._kill_at, time.time() + SHUTDOWN_SECONDS)
        self._process.send_signal(signal.SIGKILL if time.time() > self._kill_at else signal.SIGTERM)
        return self._upload_log()

    def _upload_log(self) -> bool:
        """Upload the log if it has grown. Return True if the process had exited, so that the log is complete."""
        has_exited = self.has_exited
        with suppress(FileNotFoundError):
            text = self._log.read_bytes()
            if len(text) != self._uploaded_bytes:
                self._store.put(self._log_key, text)
                self._uploaded_bytes = len(text)
        return has_exited
