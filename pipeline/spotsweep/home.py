"""Where state that outlives a sweep is kept."""

import os
import re
from pathlib import Path

from spotsweep.errors import BadInput


def home(*parts: str) -> Path:
    """A folder under $SPOTSWEEP_HOME, created if need be."""
    root = Path(os.environ.get("SPOTSWEEP_HOME") or "~/.spotsweep").expanduser().resolve()
    if re.search(r"\?|%[0-9a-fA-F]{2}", str(root)):  # MLflow and Prefect put it in a URL as it is.
        raise BadInput(f"SPOTSWEEP_HOME: {root} has a ? or a % in it. Choose another folder.")
    (folder := root.joinpath(*parts)).mkdir(parents=True, exist_ok=True)
    return folder
