"""An AWS account's clients, and the clock and timeouts that go with them."""

import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import boto3
from botocore.config import Config

from spotsweep_aws.errors import BadSetup


@dataclass(frozen=True)
class Timing:
    """How long to wait for things on AWS, in seconds, and the clock by which to wait."""

    poll: float = 10
    propagation: float = 300  # For a new resource to show in replies.
    shortest_launch: float = 600  # Less would all go to booting.
    useful_launch: float = 1800  # The budget is shared out only while each instance gets this long.
    boot: float = 1800  # For the worker to start, pulling the image included.
    impaired: float = 300  # For an instance that fails its status checks to recover.
    silent: float = 600  # For an instance's next heartbeat.
    shutdown: float = 120  # For an instance to save its work and go.
    log_upload: float = 20  # For an instance to upload its log once its worker has exited.
    resend: float = 30  # For EC2 to answer a request that another controller may have sent.
    quota: float = 900  # For an instance that has ended to stop counting against the vCPU quota.
    check_in: float = 60  # Between two signs of life from a controller, and between two invocations of the function.
    handover: float = 300  # For the function to take its first step.
    volume_linger: float = 1800  # For a volume to outlive its deadline, so that a relaunch can take it over.
    capacity: float = 1800  # To wait for EC2 to have capacity.
    outage: float = 1800  # To wait for a network that is down.
    now: Callable[[], float] = time.time
    sleep: Callable[[float], None] = time.sleep
    wait: Callable[[threading.Event, float], bool] = threading.Event.wait


class Aws:
    """Makes and caches the boto3 clients of one account. Threads may share it."""

    def __init__(self, session: boto3.Session, timing: Timing | None = None, endpoint: str | None = None) -> None:
        self.session = session
        self.timing = timing or Timing()
        self._endpoint = endpoint
        self._clients: dict[tuple[str, str | None, bool], Any] = {}
        self._lock = threading.Lock()  # Sessions are not thread-safe, though clients are.

    @classmethod
    def connect(cls, region: str | None = None) -> "Aws":
        return cls(boto3.Session(region_name=region))

    @property
    def region(self) -> str:
        if not self.session.region_name:
            raise BadSetup("No AWS region is set. Set cloud.region, --region or AWS_DEFAULT_REGION.")
        return self.session.region_name

    def client(self, service: Any, *, region: str | None = None, retry: bool = True) -> Any:
        key = (service, region, retry)
        with self._lock:
            if key not in self._clients:
                self._clients[key] = self._new_client(service, region, retry)
            return self._clients[key]

    def _new_client(self, service: Any, region: str | None, retry: bool) -> Any:
        config = Config(
            retries={"mode": "standard", "total_max_attempts": 8 if retry else 1},
            max_pool_connections=64,
            connect_timeout=10,
            proxies={} if self._endpoint else None,
        )
        if not region:
            region = self.session.region_name if service == "s3" else self.region  # Only S3 works without one.
        return self.session.client(service, region, endpoint_url=self._endpoint, config=config)

    def each(self, service: str, operation: str, path: str, **request: Any) -> Iterator[Any]:
        """Iterate over what the JMESPath `path` finds in all the pages of an operation's reply."""
        pages = self.client(service).get_paginator(operation).paginate(**request)
        return filter(None, pages.search(path))

    def instances(self, **request: Any) -> list[dict[str, Any]]:
        return list(self.each("ec2", "describe_instances", "Reservations[].Instances[]", **request))


def as_tags(tags: dict[str, str]) -> list[dict[str, str]]:
    return [{"Key": key, "Value": value} for key, value in tags.items()]


def tags_of(resource: dict[str, Any]) -> dict[str, str]:
    return {tag["Key"]: tag["Value"] for tag in resource.get("Tags", [])}


def tagged(tags: dict[str, str]) -> list[dict[str, Any]]:
    """Return the EC2 filters that match resources with all of these tags."""
    return [{"Name": f"tag:{key}", "Values": [value]} for key, value in tags.items()]
