"""A sweep's launches, kept in its folder. Each fact is written once, so any controller can pick up after any other."""

import json
import threading
import uuid
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, Protocol

from pydantic import BaseModel, Field

from spotsweep_aws.ec2.offers import Offer

Reason = Literal["refused", "drained", "deadline", "reclaimed", "stopped", "lost", "crashed", "failed"]


class LedgerStore(Protocol):
    def get(self, key: str) -> bytes | None: ...

    def put(self, key: str, data: bytes) -> None: ...

    def create(self, key: str, data: bytes) -> bool: ...

    def list(self, folder: str) -> dict[str, str]: ...


class LaunchRequest(BaseModel):
    """Written before EC2 is asked. It reserves the launch's worst case, and holds the request for replay."""

    writer: str = Field(default_factory=lambda: uuid.uuid4().hex)
    slot: int
    offer: Offer
    image: str
    at: float
    wrap_up_at: float
    deadline: float
    stopped_by: float  # The latest that the instance can bill.
    volume_gone_by: float
    volume_gib: int
    extras: float  # Dollars an hour for the root volume and the address.
    volume_price: float  # Dollars an hour.
    tags: dict[str, str]
    request: dict[str, Any]
    progress: str | None = None  # How far the sweep had got.


class Volume(BaseModel):
    id: str
    at: float
    new: bool  # No worker has started on it, so it may be formatted if it is blank.


class Exit(BaseModel):
    """The worker's own account."""

    at: float
    reason: Reason
    message: str = ""


class End(Exit):
    """The instance is known to be gone."""

    price: float = 0


class Launch(BaseModel):
    number: int
    order: LaunchRequest
    answered: float | None = None  # When EC2 took the order.
    instance: str | None = None
    volume: Volume | None = None
    attached: float | None = None
    booted: float | None = None
    stopped: Exit | None = None  # When, and why, a controller terminated it.
    exit: Exit | None = None
    end: End | None = None
    released: float | None = None  # When its volume was deleted, or passed to a later launch.

    @property
    def machine(self) -> str:
        return machine_name(self.number)

    def is_running(self, now: float) -> bool:
        return not (self.end or self.exit or self.stopped) and now < self.order.stopped_by

    @property
    def may_have_a_volume(self) -> bool:
        return bool(self.instance and not self.released)


def machine_name(number: int) -> str:
    return f"launch-{number:04}"


def fact_key(number: int, fact: str) -> str:
    return f"launches/{number:04}/{fact}.json"


class Ledger:
    def __init__(self, folder: LedgerStore) -> None:
        self.folder = folder
        self._facts: dict[str, Any] = {}
        self._lock = threading.Lock()

    def launches(self) -> list[Launch]:
        with self._lock, ThreadPoolExecutor(16) as threads:
            unread = [key for key in self.folder.list("launches") if key not in self._facts]
            for key, data in zip(unread, threads.map(self.folder.get, unread), strict=True):
                self._facts[key] = json.loads(data or b"")
            facts: dict[int, dict[str, Any]] = defaultdict(dict)
            for key, value in self._facts.items():
                _, number, fact = key.removesuffix(".json").split("/")
                facts[int(number)][fact] = value
        return [Launch(number=number, **facts[number]) for number in sorted(facts)]

    def slots_in_use(self, *, volumes: bool = True) -> set[int]:
        """Those that may still have an instance, or a volume."""
        unsettled = (each for each in self.launches() if not each.end or (volumes and each.may_have_a_volume))
        return {launch.order.slot for launch in unsettled}

    def beat(self, number: int) -> None:
        """For a worker, to show that its machine has not hung."""
        self.folder.put(f"heartbeats/{machine_name(number)}", uuid.uuid4().hex.encode())

    def heartbeat(self, number: int) -> bytes | None:
        """A token that changes with each beat."""
        return self.folder.get(f"heartbeats/{machine_name(number)}")

    def record(self, number: int, fact: str, value: BaseModel | str | float) -> bool:
        """False when another controller has recorded it first."""
        data = value.model_dump_json() if isinstance(value, BaseModel) else json.dumps(value)
        return self.folder.create(fact_key(number, fact), data.encode())
