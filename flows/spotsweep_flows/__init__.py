"""The Prefect flows, the `spotsweep` command, and the Python API."""

from importlib import import_module
from typing import Any

# The module of each public name. It is imported on first use, so that the command starts quickly.
MODULES = {
    "run": "api",
    "detach": "api",
    "load": "api",
    "evaluate": "api",
    "compare": "api",
    "Result": "result",
    "audit": "auditing",
}


def __getattr__(name: str) -> Any:
    if name not in MODULES:
        raise AttributeError(name)
    return getattr(import_module(f"{__name__}.{MODULES[name]}"), name)


def __dir__() -> list[str]:
    return list(MODULES)
