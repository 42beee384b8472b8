"""The state of the git repository that the user's project lies in."""

import subprocess
from pathlib import Path

from pydantic import BaseModel

TIMEOUT_SECONDS = 10


class GitState(BaseModel):
    commit: str
    dirty: bool  # Whether tracked files differ from the commit.


def git_state(folder: Path) -> GitState | None:
    """Return the state of the repository that holds the folder, or None if git knows of no commit there."""
    try:
        commit = _git(folder, "rev-parse", "--verify", "HEAD")
        changes = _git(folder, "status", "--porcelain", "--untracked-files=no")
    except (OSError, subprocess.SubprocessError):
        return None
    return GitState(commit=commit.decode().strip(), dirty=bool(changes))


def _git(folder: Path, *arguments: str) -> bytes:
    command = ["git", "--no-optional-locks", *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, check=True, timeout=TIMEOUT_SECONDS).stdout
