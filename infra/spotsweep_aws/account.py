"""The way in to an AWS account: its clients, and the time as it passes there."""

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
    """In seconds."""

    poll: float = 10
    visible: float = 300  # For a new resource to show in replies.
    shortest_launch: float = 600  # Less would all go to booting.
    useful_launch: float = 1800  # The budget is shared out only while each instance gets this long.
    boot: float = 1800  # For the worker to start, pulling the image included.
    impaired: float = 300  # For a machine that fails its status checks to recover.
    silent: float = 600  # For a machine's next heartbeat.
    shutdown: float = 120  # For a machine to save its work and go.
    volume_linger: float = 1800  # For a volume to outlive its deadline, so that a relaunch can take it over.
    capacity: float = 1800  # To wait for some.
    outage: float = 1800  # To wait for a network that is down.
    now: Callable[[], float] = time.time
    sleep: Callable[[float], None] = time.sleep
    wait: Callable[[threading.Event, float], bool] = threading.Event.wait


class Aws:
    def __init__(self, session: boto3.Session, timing: Timing | None = None, endpoint: str | None = None) -> None:
        self.session, self.timing, self._endpoint = session, timing or Timing(), endpoint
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
        with self._lock:
            if (key := (service, region, retry)) not in self._clients:
                config = Config(
                    retries={"mode": "standard", "total_max_attempts": 8 if retry else 1},
                    max_pool_connections=64,
                    connect_timeout=10,
                    proxies={} if self._endpoint else None,
                )
                region = region or (self.session.region_name if service == "s3" else self.region)
                self._clients[key] = self.session.client(service, region, endpoint_url=self._endpoint, config=config)
            return self._clients[key]

    def each(self, service: str, operation: str, path: str, **request: Any) -> Iterator[Any]:
        """What a JMESPath finds, over all the pages of a reply."""
        return filter(None, self.client(service).get_paginator(operation).paginate(**request).search(path))

    def instances(self, **request: Any) -> list[dict[str, Any]]:
        return list(self.each("ec2", "describe_instances", "Reservations[].Instances[]", **request))


def as_tags(tags: dict[str, str]) -> list[dict[str, str]]:
    return [{"Key": key, "Value": value} for key, value in tags.items()]


def tags_of(resource: dict[str, Any]) -> dict[str, str]:
    return {tag["Key"]: tag["Value"] for tag in resource.get("Tags", [])}


def tagged(tags: dict[str, str]) -> list[dict[str, Any]]:
    return [{"Name": f"tag:{key}", "Values": [value]} for key, value in tags.items()]
