"""A local process in the place of an instance. It does what the boot script would, around the same worker."""

import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

from spotsweep_aws.account import Aws
from spotsweep_aws.ec2.ledger import machine_name
from spotsweep_aws.rehearsal.connect import instance_environment
from spotsweep_aws.s3 import S3Store

NOTICE_SECONDS = 120
SHUTDOWN_SECONDS = 10


class Instance:
    def __init__(
        self, aws: Aws, endpoint: str, command: list[str], name: str, tags: dict[str, str], disk: Path
    ) -> None:
        folder, launch = tags["spotsweep:folder"], tags["spotsweep:launch"]
        self._store, self._log_key = S3Store(folder, aws), f"logs/{machine_name(int(launch))}.log"
        self._is_doomed, self._log, self._shipped = tags["rehearsal:reclaim"] == "True", disk / f"{name}.log", 0
        self._notice_at = self._kill_at = float("inf")
        disk.mkdir(parents=True, exist_ok=True)
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [*command, folder, launch, str(disk)], stdout=log, stderr=log, env=instance_environment(endpoint, name)
            )

    def began_a_trial(self) -> None:
        if self._is_doomed:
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
        if not self._ship_log():
            return None
        return "Server.SpotInstanceTermination" if self.has_notice else "Client.InstanceInitiatedShutdown"

    def shut_down(self) -> bool:
        self._kill_at = min(self._kill_at, time.time() + SHUTDOWN_SECONDS)
        self._process.send_signal(signal.SIGKILL if time.time() > self._kill_at else signal.SIGTERM)
        return self._ship_log()

    def _ship_log(self) -> bool:
        """True if that was the last of it."""
        has_exited = self.has_exited
        with suppress(FileNotFoundError):
            if len(text := self._log.read_bytes()) != self._shipped:
                self._store.put(self._log_key, text)
                self._shipped = len(text)
        return has_exited
