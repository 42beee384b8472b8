"""From what the user types for a sweep to its folder, wherever that lives."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from spotsweep.home import home
from spotsweep.store import FolderStore, Store
from spotsweep_flows.services import service

if TYPE_CHECKING:
    from spotsweep_aws.account import Aws

On = Literal["local", "moto", "aws", "ray"]
POINTER = "remote.json"  # In the local folder of a sweep that lives in S3.


@dataclass(frozen=True)
class Place:
    store: Store
    on: On
    folder: FolderStore | None  # Where the user finds the results, if the sweep was given by its local folder.
    region: str | None = None


def rehearsal_folder() -> Path:
    return Path(os.environ.get("SPOTSWEEP_MOTO_HOME") or home("moto")).resolve()


@contextmanager
def account(on: On, region: str | None = None, stack: str | None = None, reclaims: int = 0) -> Iterator["Aws"]:
    """The user's AWS account; or the rehearsal's, in which `stack` is deployed anew, since moto forgets it."""
    if on != "moto":
        from spotsweep_aws.account import Aws

        yield Aws.connect(region)
        return
    with service("moto", rehearsal_folder()) as url:
        from spotsweep_aws.rehearsal.connect import connect, ensure_stack

        aws = connect(url, reclaims)
        if stack:
            ensure_stack(aws, stack, rehearsal_folder())
        yield aws


@contextmanager
def opened(address: str, on: On = "aws", *, writing: bool = False) -> Iterator[Place]:
    folder, region = None, None
    if not address.startswith("s3://"):
        folder = FolderStore(address)
        if (pointer := folder.get(POINTER)) is None:
            yield Place(folder, "local", folder)
            return
        address, on, region = map(json.loads(pointer).get, ("url", "on", "region"))
    if on == "moto" and not writing:  # Its buckets are on this disk, so it need not be started.
        yield Place(FolderStore(rehearsal_folder() / "buckets" / address.removeprefix("s3://")), on, folder)
        return
    from spotsweep_aws.rehearsal.strict import BUCKET_PREFIX
    from spotsweep_aws.s3 import S3Store

    with account(on, region, address.split("/")[2].removeprefix(BUCKET_PREFIX)) as aws:
        yield Place(S3Store(address, aws), on, folder, region)
