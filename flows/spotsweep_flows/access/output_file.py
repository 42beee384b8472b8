"""Writing the file that `-o` names, without destroying a file that the user needs."""

import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

from spotsweep.data.listing import is_image
from spotsweep.errors import BadInput
from spotsweep.filesystem import replacing

STREAMS = {"-": 1, "/dev/stdout": 1, "/dev/stderr": 2}

ReasonToKeep = Callable[[Path], str | None]  # Says why an existing file must not be replaced, or gives None.


def is_stream(out: Path) -> bool:
    """Whether `out` is a pipe, a device or an open descriptor, which is written to and never replaced."""
    return _descriptor(out) is not None or (out.exists() and not out.is_file() and not out.is_dir())


@contextmanager
def writing(out: Path, inputs: Iterable[Path], reason_to_keep: ReasonToKeep) -> Iterator[IO[str]]:
    """Open `out` for text. A regular file is written whole or not at all, and never replaces one of the `inputs`."""
    with ExitStack() as stack:
        target: int | Path
        if is_stream(out):
            sys.stdout.flush()
            descriptor = _descriptor(out)
            target = out if descriptor is None else os.dup(descriptor)
        else:
            target = stack.enter_context(_replacing(out, list(inputs), reason_to_keep))
        yield stack.enter_context(open(target, "w", encoding="utf-8", errors="backslashreplace"))  # noqa: PTH123


def _descriptor(out: Path) -> int | None:
    """Return the descriptor that `out` names, if any. Opened by name, it would truncate a file redirected with >>."""
    numbered = re.fullmatch(r"/(?:dev|proc/self)/fd/(\d+)", str(out))
    return int(numbered[1]) if numbered else STREAMS.get(str(out))


@contextmanager
def _replacing(out: Path, inputs: list[Path], reason_to_keep: ReasonToKeep) -> Iterator[Path]:
    _refuse_to_destroy(out, inputs, reason_to_keep)
    with ExitStack() as stack:
        try:
            real = out.resolve()  # A link stays a link.
            real.parent.mkdir(parents=True, exist_ok=True)
            staged = stack.enter_context(replacing(real))
        except (OSError, RuntimeError) as error:  # A loop of links raises RuntimeError.
            raise BadInput(f"-o: {out} cannot be written ({error}). Name another file.") from None
        yield staged
        _refuse_to_destroy(out, inputs, reason_to_keep)  # Check again, since the work may have taken hours.


def _refuse_to_destroy(out: Path, inputs: list[Path], reason_to_keep: ReasonToKeep) -> None:
    if out.is_dir():
        raise BadInput(f"-o: {out} is a folder. Name a file.")
    if is_image(out) or (out.exists() and is_image(out.resolve())):
        raise BadInput(f"-o: {out} is named as an image, and the output is text. Name another file.")
    if not out.exists():
        return
    if any(path.exists() and path.samefile(out) for path in inputs):
        raise BadInput(f"-o: {out} is also an input. Name another file.")
    if not os.access(out, os.W_OK):
        raise BadInput(f"-o: {out} is read-only. Name another file.")
    if out.stat().st_size and (reason := reason_to_keep(out)):
        raise BadInput(f"-o: {out} {reason}. Name another file, or add --force to replace it.")
