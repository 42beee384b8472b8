"""Values as people read them."""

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
