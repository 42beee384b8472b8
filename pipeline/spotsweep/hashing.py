"""Names and seeds that depend on values alone."""

import hashlib
import json
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np


def digest(*values: object) -> str:
    """Return 16 hexadecimal digits that are the same for the same values, in any process."""
    text = json.dumps(values, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def image_hash(image: "bytes | np.ndarray") -> str:
    """Hash a file's bytes, or an array's pixels. A manifest identifies each image by the hash of its source."""
    data = image if isinstance(image, bytes) else image.tobytes()
    return hashlib.sha256(data).hexdigest()[:24]


def stable_seed(*values: object) -> int:
    """Derive a seed of 32 bits, which is all that torch's CPU generator and Optuna's samplers use."""
    return int(digest(*values)[:8], 16)
