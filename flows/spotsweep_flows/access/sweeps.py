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
    """A pointer says where the sweep of a local folder lives. It is stored in that folder as remote.json."""

    on: str  # The name of the sweep's backend.
    url: str | None
    region: str | None

    def save(self, folder: Store) -> None:
        record = {"format": 1, **asdict(self)}
        folder.put(keys.POINTER, json.dumps(record).encode())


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
    """Return the local folder that receives the results of a sweep that was given by its s3:// address."""
    name = address.rstrip("/").rpartition("/")[2]
    return Path("runs", name)


def key_name(name: str) -> str:
    """Make a sweep's name safe for S3 keys and EC2 tags."""
    return re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)
