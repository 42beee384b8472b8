"""A sweep's launches, kept in its folder. Each fact is written once, so any controller can pick up after any other."""

import json
import threading
import uuid
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, Protocol

from pydantic import BaseModel, Field

from spotsweep_aws.ec2.offers import Offer

SNAPSHOT = "supervisors/ledger.json"

Reason = Literal["refused", "drained", "deadline", "reclaimed", "stopped", "lost", "crashed", "failed"]


class LedgerStore(Protocol):
    """The part of spotsweep's Store that the ledger uses."""

    def get(self, key: str) -> bytes | None: ...

    def put(self, key: str, data: bytes) -> None: ...

    def create(self, key: str, data: bytes) -> bool: ...

    def list(self, folder: str) -> dict[str, str]: ...


class LaunchRequest(BaseModel):
    """A request is recorded before EC2 is asked. It reserves the launch's worst-case cost, and can be sent again."""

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
    request: dict[str, Any]  # The arguments of RunInstances.
    progress: str | None = None  # How far the sweep had got.


class Volume(BaseModel):
    """The checkpoint volume that was chosen for a launch."""

    id: str
    at: float
    new: bool  # No worker has started on it, so it may be formatted if it is blank.


class Exit(BaseModel):
    """When and why a worker exited, or a controller terminated its instance."""

    at: float
    reason: Reason
    message: str = ""


class End(Exit):
    """How a launch ended. It is recorded once the instance neither works nor bills any more."""

    price: float = 0  # Dollars an hour.
    noticed: float = 0  # When a controller saw that, which can be long after its worker's exit.
    is_shutting_down: bool = False  # Whether the instance was then still holding on to its volume.


class Launch(BaseModel):
    """What is known about one launch. Each field after `number` is a fact, stored under the field's name."""

    number: int
    order: LaunchRequest
    answered: float | None = None  # When EC2 accepted the request.
    instance: str | None = None
    volume: Volume | None = None
    attached: float | None = None
    booted: float | None = None
    stopped: Exit | None = None  # When, and why, a controller terminated it.
    exit: Exit | None = None  # The worker's own report.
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


def _heartbeat_key(number: int) -> str:
    return f"heartbeats/{machine_name(number)}"


class Ledger:
    """Reads and records the facts of a sweep's launches. Facts never change, so each is fetched only once."""

    def __init__(self, folder: LedgerStore) -> None:
        self.folder = folder
        self._facts: dict[str, Any] = {}
        self._facts_in_snapshot = 0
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

    def load_snapshot(self) -> None:
        """Take the facts that were known earlier from one object, to spare a new process a request for each."""
        self._facts |= json.loads(self.folder.get(SNAPSHOT) or b"{}")
        self._facts_in_snapshot = len(self._facts)

    def save_snapshot(self) -> None:
        if len(self._facts) > self._facts_in_snapshot:
            self.folder.put(SNAPSHOT, json.dumps(self._facts).encode())
            self._facts_in_snapshot = len(self._facts)

    def slots_in_use(self, *, volumes: bool = True) -> set[int]:
        """Return the slots that may still have an instance or, with `volumes`, a volume."""
        launches = self.launches()
        return {launch.order.slot for launch in launches if not launch.end or (volumes and launch.may_have_a_volume)}

    def record(self, number: int, fact: str, value: BaseModel | str | float) -> bool:
        """Record a fact about a launch. Return False if another controller has recorded it first."""
        data = value.model_dump_json() if isinstance(value, BaseModel) else json.dumps(value)
        return self.folder.create(fact_key(number, fact), data.encode())

    def beat(self, number: int) -> None:
        """Write a heartbeat, by which a worker shows that its instance has not hung."""
        self.folder.put(_heartbeat_key(number), uuid.uuid4().hex.encode())

    def heartbeat(self, number: int) -> bytes | None:
        """Return a token that changes with each heartbeat."""
        return self.folder.get(_heartbeat_key(number))
