"""Trying recipes in a process of their own, since a user's model may hang, exit or crash."""

import json
import os
import pickle
import signal
import sys
from pathlib import Path
from subprocess import DEVNULL, PIPE, CompletedProcess, run

from spotsweep.errors import BadInput, SweepError, explain
from spotsweep.spec.recipe import Recipe
from spotsweep.spec.shape import Shape
from spotsweep.store import on_disk

OUTCOMES = "outcomes.jsonl"


def dry_run(recipes: list[Recipe], shape: Shape, files: dict[str, bytes], seconds: float) -> list[str | None]:
    """For each recipe, why it could not be built, or None. Raises if one shows a mistake in the sweep file."""
    errors: list[str | None] = []
    while untried := recipes[len(errors) :]:
        with on_disk(files | {OUTCOMES: b""}) as folder:
            job = pickle.dumps((untried, shape, folder, seconds))
            child = run([sys.executable, "-P", "-m", __name__], input=job, stdout=DEVNULL, stderr=PIPE)
            outcomes = [json.loads(line) for line in (folder / OUTCOMES).read_text().splitlines()]
        for error, exit_code in outcomes:
            if exit_code:
                raise BadInput(error) if exit_code == BadInput.exit_code else SweepError(error, exit_code)
            errors.append(error)
        if len(outcomes) < len(untried):
            errors.append(_why_it_ended(child, seconds))
    return errors


def _why_it_ended(child: CompletedProcess[bytes], seconds: float) -> str:
    if child.returncode == -signal.SIGALRM:
        return f"it was still being built or exported after {seconds:g} s."
    last_words = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    return f"its process ended with code {child.returncode}. {last_words}".strip()


def _try_each(recipes: list[Recipe], shape: Shape, folder: Path, seconds: float) -> None:
    from spotsweep.training.trying import try_recipe

    exported = []
    for recipe in recipes:
        signal.setitimer(signal.ITIMER_REAL, seconds)  # Unhandled, it ends the process even inside a library's call.
        error, exit_code = None, None
        try:
            try_recipe(recipe, shape, folder, export=recipe.model not in exported)
            exported.append(recipe.model)
        except SweepError as refusal:
            error, exit_code = str(refusal), refusal.exit_code
        except Exception as failure:
            error = explain(failure)
        with (folder / OUTCOMES).open("a") as outcomes:
            print(json.dumps([error, exit_code]), file=outcomes)
        if exit_code:
            return


if __name__ == "__main__":
    _try_each(*pickle.load(sys.stdin.buffer))
    os._exit(0)  # The libraries' exit handlers take seconds.
