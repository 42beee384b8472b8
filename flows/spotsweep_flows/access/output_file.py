"""The file that `-o` names."""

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


def is_stream(out: Path) -> bool:
    """Whether it is a pipe, a device or an open descriptor, which is written to and never replaced."""
    return _descriptor(out) is not None or (out.exists() and not out.is_file() and not out.is_dir())


@contextmanager
def writing(out: Path, inputs: Iterable[Path], objection: Callable[[Path], str | None]) -> Iterator[IO[str]]:
    """A file is written whole or not at all. `objection` says why one that exists must stay, if it must."""
    with ExitStack() as stack:
        target: int | Path
        if is_stream(out):
            sys.stdout.flush()
            target = out if (descriptor := _descriptor(out)) is None else os.dup(descriptor)
        else:
            target = stack.enter_context(_replacing(out, list(inputs), objection))
        yield stack.enter_context(open(target, "w", encoding="utf-8", errors="backslashreplace"))  # noqa: PTH123


def _descriptor(out: Path) -> int | None:
    """Opening one of these by name would truncate a file that the shell has opened with >>."""
    numbered = re.fullmatch(r"/(?:dev|proc/self)/fd/(\d+)", str(out))
    return int(numbered[1]) if numbered else STREAMS.get(str(out))


@contextmanager
def _replacing(out: Path, inputs: list[Path], objection: Callable[[Path], str | None]) -> Iterator[Path]:
    _refuse_to_destroy(out, inputs, objection)
    with ExitStack() as stack:
        try:
            real = out.resolve()  # A link stays a link.
            real.parent.mkdir(parents=True, exist_ok=True)
            staged = stack.enter_context(replacing(real))
        except (OSError, RuntimeError) as error:  # The latter is for a loop of links.
            raise BadInput(f"-o: {out} cannot be written ({error}). Name another file.") from None
        yield staged
        _refuse_to_destroy(out, inputs, objection)  # The work may have taken hours.


def _refuse_to_destroy(out: Path, inputs: list[Path], objection: Callable[[Path], str | None]) -> None:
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
    if out.stat().st_size and (reason := objection(out)):
        raise BadInput(f"-o: {out} {reason}. Name another file, or add --force to replace it.")
