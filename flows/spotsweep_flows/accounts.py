"""The way in to the user's AWS account, or the rehearsal's. boto3 is slow to import, so local commands put this off."""

from collections.abc import Iterator
from contextlib import contextmanager

from spotsweep.locks import holding
from spotsweep_aws.account import Aws
from spotsweep_aws.errors import BadSetup
from spotsweep_aws.rehearsal.connect import connect
from spotsweep_aws.rehearsal.strict import BUCKET_PREFIX
from spotsweep_aws.s3 import S3Store
from spotsweep_aws.stack import Stack, deploy, find_stack
from spotsweep_flows.services import service
from spotsweep_flows.targets import On, rehearsal_folder


@contextmanager
def account(on: On, region: str | None = None, stack: str | None = None, reclaims: int = 0) -> Iterator[Aws]:
    """In the rehearsal's, `stack` is deployed anew, since moto forgets it."""
    if on != "moto":
        yield Aws.connect(region)
        return
    with service("moto", rehearsal_folder()) as url:
        aws = connect(url, reclaims)
        if stack:
            _ensure_stack(aws, stack)
        yield aws


def _ensure_stack(aws: Aws, name: str) -> None:
    with holding(rehearsal_folder() / "deploy.lock"):
        try:
            find_stack(aws, name)
        except BadSetup:
            deploy(aws, name, {}, {})


@contextmanager
def deployed(on: On, region: str | None, stack: str, reclaims: int = 0) -> Iterator[tuple[Aws, Stack]]:
    with account(on, region, stack, reclaims) as aws:
        yield aws, find_stack(aws, stack)


@contextmanager
def in_s3(address: str, on: On, region: str | None) -> Iterator[S3Store]:
    """A folder in a stack's bucket."""
    with account(on, region, stack=address.split("/")[2].removeprefix(BUCKET_PREFIX)) as aws:
        yield S3Store(address, aws)
