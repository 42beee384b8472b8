"""What a run was asked to do, and where: the sweep's folder and its machines."""

import json
import os
import re
import time
import uuid
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self

from spotsweep.errors import BadInput
from spotsweep.store import FolderStore, Store
from spotsweep_flows.display import say
from spotsweep_flows.inputs import Inputs
from spotsweep_flows.machines import Machines, ThisComputer
from spotsweep_flows.places import POINTER, account

if TYPE_CHECKING:
    from spotsweep_aws.account import Aws


@dataclass(frozen=True)
class Request:
    inputs: Inputs
    folder: Path  # The sweep folder; or, when that is in S3, where its results are copied.
    address: str | None = None  # In S3. Unless given, a cloud sweep gets a new one.
    interrupt: int = 0
    promote: bool = False

    @classmethod
    def of(cls, inputs: Inputs, out: str | None, interrupt: int = 0, promote: bool = False) -> Self:
        if interrupt and inputs.on != "moto":
            raise BadInput("--interrupt reclaims pretend instances. Add --on moto.")
        if not out or not out.startswith("s3://"):
            return cls(inputs, Path(out) if out else _default_folder(inputs), None, interrupt, promote)
        if inputs.on == "local":
            raise BadInput("--out: a local sweep needs a local folder. Add --on aws, or give one.")
        address = out.rstrip("/")
        return cls(inputs, Path("runs", address.rpartition("/")[2]), address, interrupt, promote)

    def open(self, lock: int, resources: ExitStack) -> tuple[Store, Machines]:
        on, cloud = self.inputs.on, self.inputs.config.cloud
        held_on, held_address = _holdings(self.folder)
        address = self.address or held_address
        is_remote = bool(address) or on in ("aws", "moto")
        if held_on not in (None, on if is_remote else "local") or held_address not in (None, address):
            raise BadInput(f"{self.folder} holds a sweep that runs --on {held_on}. Choose another --out.")
        if not is_remote:
            return FolderStore(self.folder), ThisComputer(lock) if on == "local" else _cluster()

        from spotsweep_aws.s3 import S3Store

        aws = resources.enter_context(account(on, cloud.region, cloud.stack, self.interrupt))
        address, machines = (str(address), _cluster()) if on == "ray" else self._instances(aws, address)
        pointer = {"format": 1, "on": on, "url": address, "region": aws.session.region_name}
        FolderStore(self.folder).put(POINTER, json.dumps(pointer).encode())
        say(f"The sweep lives in {address}")
        return S3Store(address, aws), machines

    def _instances(self, aws: "Aws", address: str | None) -> tuple[str, Machines]:
        from spotsweep_aws.stack import find_stack
        from spotsweep_flows.cloud import Instances

        config, on = self.inputs.config, self.inputs.on
        stack = find_stack(aws, config.cloud.stack)
        address = (
            address or f"{stack.url}/sweeps/{key_name(config.name)}-{time.strftime('%Y%m%d')}-{uuid.uuid4().hex[:6]}"
        )
        if not re.fullmatch(rf"{re.escape(stack.url)}/sweeps/[\w.-]{{1,120}}", address, re.ASCII):
            raise BadInput(f"--out: the stack {stack.name} runs sweeps in {stack.url}/sweeps/NAME, not in {address}.")
        if on == "aws":
            encryption = {"ServerSideEncryption": "aws:kms", "SSEKMSKeyId": stack.outputs["Key"]}
            os.environ.setdefault("MLFLOW_S3_UPLOAD_EXTRA_ARGS", json.dumps(encryption))
        return address, Instances(aws, stack, on)


def key_name(name: str) -> str:
    """A sweep's name as S3 keys and EC2 tags can hold it."""
    return re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)


def _cluster() -> Machines:
    from spotsweep_flows.cluster import Cluster

    return Cluster()


def _holdings(folder: Path) -> tuple[str | None, str | None]:
    """Where the sweep that a folder already holds runs, and its address if it lives in S3."""
    store = FolderStore(folder)
    pointer = json.loads(store.get(POINTER) or "{}")
    return "local" if store.get("sweep.json") else pointer.get("on"), pointer.get("url")


def _default_folder(inputs: Inputs) -> Path:
    """runs/<name>, unless that holds the sweep as it ran somewhere else, such as its rehearsal."""
    usual, other = (Path("runs", inputs.config.name + suffix) for suffix in ("", f"-{inputs.on}"))
    is_taken = _holdings(usual)[0] not in (None, inputs.on if inputs.on in ("aws", "moto") else "local")
    return other if is_taken or other.exists() else usual
