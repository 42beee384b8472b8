"""Where a sweep can run."""

import os
from pathlib import Path
from typing import Literal

from spotsweep.home import home

On = Literal["local", "moto", "aws", "ray"]
ON_EC2 = ("aws", "moto")


def rehearsal_folder() -> Path:
    return Path(os.environ.get("SPOTSWEEP_MOTO_HOME") or home("moto")).resolve()
