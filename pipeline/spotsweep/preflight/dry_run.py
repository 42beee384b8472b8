"""Trying recipes in a process of their own, since a user's model may hang, exit or crash."""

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

JOB, OUTCOMES, LOG = "job.pickle", "outcomes.jsonl", "log.txt"

Launcher = Callable[[Path], int]  # Calls `main` on a folder in another process, and gives its exit code.


def in_a_new_interpreter(folder: Path) -> int:
    return subprocess.call([sys.executable, "-P", "-m", __name__, folder], stdin=subprocess.DEVNULL)


def in_a_fork(folder: Path) -> int:
    """For a process with one thread that has imported torch, which a new interpreter would take seconds to do."""
    if (child := os.fork()) == 0:
        os.closerange(3, 256)  # The folder's lock among them, which a model that hangs here must not keep.
        main(folder)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def dry_run(
    recipes: list[ResolvedRecipe], shape: DataSpec, files: dict[str, bytes], seconds: float, launch: Launcher
) -> list[str | None]:
    """For each recipe, why it could not be built, or None. Raises if one shows a mistake in the sweep file."""
    errors: list[str | None] = []
    while untried := recipes[len(errors) :]:
        with on_disk(files | {JOB: pickle.dumps((untried, shape, seconds)), OUTCOMES: b"", LOG: b""}) as folder:
            code = launch(folder)
            outcomes = [json.loads(line) for line in (folder / OUTCOMES).read_text().splitlines()]
            log = (folder / LOG).read_text(errors="replace")
        for error, exit_code in outcomes:
            if exit_code:
                raise BadInput(error) if exit_code == BadInput.exit_code else SweepError(error, exit_code)
            errors.append(error)
        if len(outcomes) < len(untried):
            errors.append(_why_it_ended(code, log, seconds))
    return errors


def _why_it_ended(code: int, log: str, seconds: float) -> str:
    if code == -signal.SIGALRM:
        return f"it was still being built or exported after {seconds:g} s."
    last_words = log.strip().rpartition("\n")[2]
    return f"its process ended with code {code}. {last_words}".strip()


def _try_each(recipes: list[ResolvedRecipe], shape: DataSpec, seconds: float, folder: Path) -> None:
    from spotsweep.preflight.build_and_export import try_recipe

    exported = []
    for recipe in recipes:
        signal.setitimer(signal.ITIMER_REAL, seconds)  # Unhandled, it ends the process even inside a library's call.
        error, exit_code = None, None
        try:
            try_recipe(recipe, shape, folder, export=recipe.model not in exported)
            exported.append(recipe.model)
        except SweepError as refusal:
            error, exit_code = str(refusal), refusal.exit_code
        except (Exception, SystemExit) as failure:
            error = explain(failure)
        with (folder / OUTCOMES).open("a") as outcomes:
            print(json.dumps([error, exit_code]), file=outcomes)
        if exit_code:
            return


def main(folder: Path) -> NoReturn:
    """Try the folder's job, and end the process without the libraries' exit handlers, which take seconds."""
    try:
        gc.freeze()
        gc.enable()
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        with (folder / LOG).open("w") as log:
            os.dup2(log.fileno(), sys.stdout.fileno())
            os.dup2(log.fileno(), sys.stderr.fileno())
        recipes, shape, seconds = pickle.loads((folder / JOB).read_bytes())
        _try_each(recipes, shape, seconds, folder)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
