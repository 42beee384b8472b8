"""The local folder of a sweep that lives in S3: where it goes, and the pointer that it holds."""

import json
import re
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from spotsweep.errors import BadInput
from spotsweep.state import keys
from spotsweep.store import Store


@dataclass(frozen=True)
class Pointer:
    """The contents of remote.json."""

    on: str  # The name of the sweep's backend.
    url: str | None
    region: str | None

    def save(self, folder: Store) -> None:
        folder.put(keys.POINTER, json.dumps({"format": 1, **asdict(self)}).encode())


def read_pointer(folder: Store) -> Pointer | None:
    if (data := folder.get(keys.POINTER)) is None:
        return None
    with suppress(ValueError, TypeError, KeyError):
        fields = json.loads(data)
        if isinstance(fields["on"], str):
            return Pointer(fields["on"], fields.get("url"), fields.get("region"))
    raise BadInput(
        f"{folder.url}/{keys.POINTER} is damaged, or is not spotsweep's. Give the sweep's s3:// address instead."
    )


def results_folder(address: str) -> Path:
    """Where the results of a sweep that was given by its s3:// address are copied."""
    return Path("runs", address.rstrip("/").rpartition("/")[2])


def key_name(name: str) -> str:
    """A sweep's name as S3 keys and EC2 tags can hold it."""
    return re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)
