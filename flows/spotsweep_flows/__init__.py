"""The Prefect flows, the `spotsweep` command, and the Python API: `run`, `detach` and `load`."""

from typing import Any


def __getattr__(name: str) -> Any:
    if name not in ("run", "detach", "load", "Result"):
        raise AttributeError(name)
    from spotsweep_flows import api  # Imported on first use, so that the command starts quickly.

    return getattr(api, name)
