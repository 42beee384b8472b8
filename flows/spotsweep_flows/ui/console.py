"""Printing. The user's own text is never read as markup."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rich.console import Console, RenderableType
from rich.progress import Progress
from rich.table import Table

console = Console(markup=False, highlight=False, emoji=False)
errors = Console(markup=False, highlight=False, emoji=False, stderr=True)
_listeners: list[Callable[[str], None]] = []
if not console.is_terminal:
    console.width = 1000  # Logs wrap by themselves.


def printable(text: str) -> str:
    return "".join(letter if letter.isprintable() or letter == "\n" else repr(letter)[1:-1] for letter in text)


def say(text: str, where: Console = console) -> None:
    where.print(printable(text), soft_wrap=True)
    for listener in tuple(_listeners):
        listener(text)


def warn(text: str) -> None:
    say(text, errors)


@contextmanager
def overheard_by(listener: Callable[[str], None]) -> Iterator[None]:
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


@contextmanager
def counting(what: str) -> Iterator[Callable[[int, int], None]]:
    """A bar on a terminal; otherwise a line every ten seconds."""
    said_at = time.monotonic()
    with Progress(console=errors, transient=True, disable=not errors.is_terminal) as bar:
        task = bar.add_task(what, visible=False)

        def progress(done: int, total: int) -> None:
            nonlocal said_at
            bar.update(task, completed=done, total=total, visible=True)
            if not errors.is_terminal and time.monotonic() > said_at + 10:
                said_at = time.monotonic()
                warn(f"{what}: {done:,} of {total:,}")

        yield progress


def show(renderable: RenderableType) -> None:
    if console.is_terminal:
        console.print(renderable)
    else:
        for line in console.render_lines(renderable, pad=False):
            say("".join(segment.text for segment in line).rstrip())


def table(header: list[str], rows: list[list[Any]]) -> Table:
    built = Table(*header, box=None, pad_edge=False)
    for row in rows:
        built.add_row(*(printable(str(cell)) for cell in row))
    return built
