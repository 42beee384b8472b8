"""Where state that outlives a sweep is kept."""

import os
from pathlib import Path


def home(*parts: str) -> Path:
    """A folder under $SPOTSWEEP_HOME, created if need be."""
    folder = Path(os.environ.get("SPOTSWEEP_HOME") or "~/.spotsweep").expanduser().resolve().joinpath(*parts)
    folder.mkdir(parents=True, exist_ok=True)
    return folder
