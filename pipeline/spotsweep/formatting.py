"""Values as people read them."""

import re
from typing import Any


def describe(params: dict[str, Any]) -> str:
    """`name=sgd lr=0.0312`, with a key's section only where two keys would read the same."""
    leaves = [key.rpartition(".")[2] for key in params]
    pairs = zip(params.items(), leaves, strict=True)
    return " ".join(f"{key if leaves.count(leaf) > 1 else leaf}={brief(value)}" for (key, value), leaf in pairs)


def brief(value: object) -> str:
    if isinstance(value, bool) or value is None:
        return "null" if value is None else str(value).lower()
    return f"{value:.3g}" if isinstance(value, float) else str(value)


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


# After `user:` or `password=`. A reference to a variable is no secret.
IN_URL = re.compile(r"(://[^\s:/@]*):(?!\$\{\w+\}@)\S*@")
IN_QUERY = re.compile(r"(password=)(?!\$\{)[^\s&]*", re.IGNORECASE)


def without_password(text: str) -> str:
    return IN_QUERY.sub(r"\1", IN_URL.sub(r"\1@", text))
