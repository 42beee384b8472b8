"""Names and seeds that depend on values alone."""

import hashlib
import json


def digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()[:16]


def stable_seed(*values: object) -> int:
    """32 bits, which is all that torch's CPU generator and Optuna's samplers use."""
    return int(digest(*values)[:8], 16)
