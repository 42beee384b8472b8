"""Dry runs of recipes in a process of their own, since a user's model may hang, exit or crash."""

import gc
import json
import os
import pickle
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from spotsweep.errors import BadInput, SweepError, explain
from spotsweep.spec.data_spec import DataSpec
from spotsweep.spec.resolve import ResolvedRecipe
from spotsweep.store import on_disk

# The two processes communicate through these files of a temporary folder.
ARGUMENTS = "job.pickle"
OUTCOMES = "outcomes.jsonl"
LOG = "log.txt"

Launcher = Callable[[Path], int]  # Calls `main` on a folder in another process, and gives its exit code.


def in_a_new_interpreter(folder: Path) -> int:
    return subprocess.call([sys.executable, "-P", "-m", __name__, folder], stdin=subprocess.DEVNULL)


def in_a_fork(folder: Path) -> int:
    """Launch the dry run in a fork, which spares a new interpreter's seconds of importing torch.

    The calling process must have imported torch, and must have only one thread.
    """
    if (child := os.fork()) == 0:
        os.closerange(3, 256)  # This closes the sweep folder's lock, which a model that hangs here must not keep.
        main(folder)
    _, status = os.waitpid(child, 0)
    return os.waitstatus_to_exitcode(status)


def dry_run(
    recipes: list[ResolvedRecipe], shape: DataSpec, files: dict[str, bytes], seconds: float, launch: Launcher
) -> list[str | None]:
    """Return why each recipe could not be built, or None. It raises if one shows a mistake in the sweep file."""
    errors: list[str | None] = []
    while untried := recipes[len(errors) :]:
        arguments = pickle.dumps((untried, shape, seconds))
        with on_disk(files | {ARGUMENTS: arguments, OUTCOMES: b"", LOG: b""}) as folder:
            code = launch(folder)
            outcomes = [json.loads(line) for line in (folder / OUTCOMES).read_text().splitlines()]
            log = (folder / LOG).read_text(errors="replace")
        for error, exit_code in outcomes:
            if exit_code == BadInput.exit_code:
                raise BadInput(error)
            if exit_code:
                raise SweepError(error, exit_code)
            errors.append(error)
        if len(outcomes) < len(untried):
            errors.append(_why_it_ended(code, log, seconds))
    return errors


def _why_it_ended(code: int, log: str, seconds: float) -> str:
    if code == -signal.SIGALRM:
        return f"it was still being built or exported after {seconds:g} s."
    last_line = log.strip().rpartition("\n")[2]
    return f"its process ended with code {code}. {last_line}".strip()


def _try_each(recipes: list[ResolvedRecipe], shape: DataSpec, seconds: float, folder: Path) -> None:
    from spotsweep.preflight.build_and_export import dry_run_recipe

    exported = []
    for recipe in recipes:
        signal.setitimer(signal.ITIMER_REAL, seconds)  # Unhandled, it ends the process even inside a library's call.
        error = None
        exit_code = None
        try:
            dry_run_recipe(recipe, shape, folder, export=recipe.model not in exported)
            exported.append(recipe.model)
        except SweepError as refusal:
            error = str(refusal)
            exit_code = refusal.exit_code
        except (Exception, SystemExit) as failure:
            error = explain(failure)
        with (folder / OUTCOMES).open("a") as outcomes:
            print(json.dumps([error, exit_code]), file=outcomes)
        if exit_code:
            return


def main(folder: Path) -> NoReturn:
    """Try the folder's recipes, and end the process without the libraries' exit handlers, which take seconds."""
    try:
        gc.freeze()
        gc.enable()
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        with (folder / LOG).open("w") as log:
            os.dup2(log.fileno(), sys.stdout.fileno())
            os.dup2(log.fileno(), sys.stderr.fileno())
        recipes, shape, seconds = pickle.loads((folder / ARGUMENTS).read_bytes())
        _try_each(recipes, shape, seconds, folder)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
