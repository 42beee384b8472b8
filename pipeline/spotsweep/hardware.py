"""What this computer has, found without the seconds that importing torch takes."""

import platform
import shutil
import sys


def has_gpu() -> bool:
    """Return a good guess at whether torch will find a GPU."""
    return bool(shutil.which("nvidia-smi")) or (sys.platform == "darwin" and platform.machine() == "arm64")
