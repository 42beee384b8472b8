"""Names and seeds that depend on values alone."""

import hashlib
import json
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np


def digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()[:16]


def image_hash(image: "bytes | np.ndarray") -> str:
    """Of a file's bytes, or of pixels. A manifest knows each image by that of its source."""
    return hashlib.sha256(image if isinstance(image, bytes) else image.tobytes()).hexdigest()[:24]


def stable_seed(*values: object) -> int:
    """32 bits, which is all that torch's CPU generator and Optuna's samplers use."""
    return int(digest(*values)[:8], 16)
