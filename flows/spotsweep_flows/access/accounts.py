"""The two AWS accounts: the user's real one, and the rehearsal's on moto. All that differs between them is here.

boto3 is slow to import, so each method imports what it needs.
"""

import json
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Literal

from spotsweep.data.cache import cache_folder
from spotsweep.filesystem import holding, home
from spotsweep.hashing import digest
from spotsweep.store import FolderStore, Store
from spotsweep_flows.servers.shared import outlive_users, service, up_since

if TYPE_CHECKING:
    from spotsweep_aws.account import Aws, Timing
    from spotsweep_aws.stack import Stack


class Account(ABC):
    """An account holds the buckets that s3:// addresses name, and launches the instances."""

    name: ClassVar[str]
    poll_seconds: ClassVar[float]  # The time between two reads of a running sweep's trials.
    rents_gpus: ClassVar[bool]  # Otherwise its instances have what this computer has.
    notice: ClassVar[str] = ""  # What a run tells the user about this account.

    @property
    def timing(self) -> "Timing":
        """How long things take in this account, for a command that reads a sweep without connecting."""
        from spotsweep_aws.account import Timing

        return Timing()

    @abstractmethod
    def connect(self, region: str | None = None, stack: str | None = None) -> AbstractContextManager["Aws"]:
        """Open the account's clients. `stack` names the stack that the caller expects to find."""

    @abstractmethod
    def engine_ability(self, architecture: str) -> Literal["native", "emulated"] | None:
        """Return how this computer can build an image for the account's repository, or None if it cannot."""

    @abstractmethod
    def push_code(self, aws: "Aws", dependencies: str, tag: str) -> None:
        """Make the worker's image in the stack's repository, from the image of its dependencies there."""

    @abstractmethod
    def upload_function(self, aws: "Aws", stack: "Stack") -> list[str]:
        """Put what the stack's function runs in its bucket, and return the keys."""

    @abstractmethod
    def instance_tags(self, first_launch: int) -> dict[str, str]:
        """Return the account's own tags for the instances of a run that begins with this launch."""

    @abstractmethod
    def outlive_command(self) -> None:
        """Keep the account's instances and schedules going once this command has ended."""

    @abstractmethod
    def encrypt_mlflow_uploads(self, stack: "Stack") -> None:
        """Make an MLflow that keeps its artifacts in S3 encrypt ours with the stack's key."""

    @abstractmethod
    def running_since(self) -> float:
        """Return the earliest time at which an instance that is still running can have been launched."""

    @contextmanager
    def connect_to_stack(self, region: str | None, name: str) -> Iterator[tuple["Aws", "Stack"]]:
        from spotsweep_aws.stack import find_stack

        with self.connect(region, name) as aws:
            yield aws, find_stack(aws, name)

    @contextmanager
    def open_folder(self, address: str, region: str | None, *, writing: bool) -> Iterator[Store]:
        """Open a folder in a stack's bucket."""
        from spotsweep_aws.s3 import S3Store

        with self.connect(region) as aws:
            yield S3Store(address, aws)

    def fetch(self, url: str, stack: str) -> Path:
        """Download what an s3:// address names into the cache, and return its path there."""
        from spotsweep_aws.s3 import S3Store

        with self.connect(stack=stack) as aws:
            source = S3Store(url, aws)
            destination = cache_folder(home("cache", "s3") / digest(url, self.name))
            return source.fetch(destination)


class AwsAccount(Account):
    """This is the real account that the user is logged in to."""

    name = "aws"
    poll_seconds = 3
    rents_gpus = True

    def connect(self, region: str | None = None, stack: str | None = None) -> AbstractContextManager["Aws"]:
        from spotsweep_aws.account import Aws

        return nullcontext(Aws.connect(region))

    def engine_ability(self, architecture: str) -> Literal["native", "emulated"] | None:
        from spotsweep_worker import engine

        return engine.ability(architecture)

    def push_code(self, aws: "Aws", dependencies: str, tag: str) -> None:
        from spotsweep_aws.registry import login
        from spotsweep_worker.image import add_code

        add_code(dependencies, tag, login(aws))

    def upload_function(self, aws: "Aws", stack: "Stack") -> list[str]:
        from spotsweep_worker.package import upload_function

        return upload_function(aws, stack)

    def instance_tags(self, first_launch: int) -> dict[str, str]:
        return {}

    def outlive_command(self) -> None:
        """AWS does so anyway."""

    def encrypt_mlflow_uploads(self, stack: "Stack") -> None:
        endpoint = os.environ.get("MLFLOW_S3_ENDPOINT_URL") or os.environ.get("AWS_ENDPOINT_URL_S3")
        if endpoint and ".amazonaws.com" not in endpoint:  # Another store, such as MinIO, could not use the key.
            return
        encryption = {"ServerSideEncryption": "aws:kms", "SSEKMSKeyId": stack.outputs["Key"]}
        os.environ.setdefault("MLFLOW_S3_UPLOAD_EXTRA_ARGS", json.dumps(encryption))

    def running_since(self) -> float:
        return 0


@dataclass(frozen=True)
class RehearsalAccount(Account):
    """This account is a moto server on loopback. Its instances are local processes, and its buckets are on disk."""

    name = "moto"
    poll_seconds = 1
    rents_gpus = False
    notice = "This is a rehearsal on this computer: its instances and costs are simulated."

    interruptions: int = 0  # How many of its spot instances are reclaimed.

    @property
    def timing(self) -> "Timing":
        from spotsweep_aws.rehearsal.connect import TIMING

        return TIMING

    @property
    def folder(self) -> Path:
        return Path(os.environ.get("SPOTSWEEP_MOTO_HOME") or home("moto")).resolve()

    @contextmanager
    def connect(self, region: str | None = None, stack: str | None = None) -> Iterator["Aws"]:
        """moto forgets its stacks when it stops, so `stack` is deployed again if need be."""
        from spotsweep_aws.rehearsal.connect import connect

        with service("moto", self.folder) as url:
            aws = connect(url)
            if stack:
                self._ensure_stack(aws, stack)
            yield aws

    def _ensure_stack(self, aws: "Aws", name: str) -> None:
        from spotsweep_aws.errors import BadSetup
        from spotsweep_aws.stack import deploy, find_stack

        with holding(self.folder / "deploy.lock"):
            try:
                find_stack(aws, name)
            except BadSetup:
                deploy(aws, name, {}, {})

    @contextmanager
    def open_folder(self, address: str, region: str | None, *, writing: bool) -> Iterator[Store]:
        """Reading needs no server, since the buckets are on this disk."""
        path = address.removeprefix("s3://")
        if not writing:
            yield FolderStore(self.folder / "buckets" / path)
            return
        from spotsweep_aws.rehearsal.strict import BUCKET_PREFIX
        from spotsweep_aws.s3 import S3Store

        bucket = path.partition("/")[0]
        with self.connect(stack=bucket.removeprefix(BUCKET_PREFIX)) as aws:
            yield S3Store(address, aws)

    def engine_ability(self, architecture: str) -> None:
        """No engine could push to moto, so the rehearsal's CodeBuild is asked instead."""

    def push_code(self, aws: "Aws", dependencies: str, tag: str) -> None:
        from spotsweep_aws.rehearsal.images import put_manifest

        put_manifest(aws, f"{dependencies.partition('@')[0]}:{tag}")

    def upload_function(self, aws: "Aws", stack: "Stack") -> list[str]:
        """The rehearsal's server calls the function's code as it is installed here."""
        return []

    def instance_tags(self, first_launch: int) -> dict[str, str]:
        from spotsweep_aws.rehearsal.connect import RECLAIM_TAG

        return {RECLAIM_TAG: str(first_launch + self.interruptions)}

    def outlive_command(self) -> None:
        outlive_users(self.folder)

    def encrypt_mlflow_uploads(self, stack: "Stack") -> None:
        """The user's MLflow is real, and could not use the rehearsal's key."""

    def running_since(self) -> float:
        """A rehearsal's instances end with the server that launched them."""
        return up_since(self.folder)
