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
    """Escape the characters that cannot be printed, except for newlines."""
    return "".join(char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in text)


def say(text: str, where: Console = console) -> None:
    where.print(printable(text), soft_wrap=True)
    for listener in tuple(_listeners):
        listener(text)


def warn(text: str) -> None:
    say(text, errors)


@contextmanager
def copying_output_to(listener: Callable[[str], None]) -> Iterator[None]:
    """Pass `listener` the text of every `say` and `warn` during the block."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[int, int], None]]:
    """Yield a function of (done, total) that draws a bar on a terminal, or else prints a line every ten seconds."""
    said_at = time.monotonic()
    with Progress(console=errors, transient=True, disable=not errors.is_terminal) as bar:
        task = bar.add_task(label, visible=False)

        def progress(done: int, total: int) -> None:
            nonlocal said_at
            bar.update(task, completed=done, total=total, visible=True)
            if not errors.is_terminal and time.monotonic() > said_at + 10:
                said_at = time.monotonic()
                warn(f"{label}: {done:,} of {total:,}")

        yield progress


def show(renderable: RenderableType) -> None:
    if console.is_terminal:
        console.print(renderable)
    else:
        for line in console.render_lines(renderable, pad=False):
            say("".join(segment.text for segment in line).rstrip())


def table(columns: list[str], rows: list[list[Any]]) -> Table:
    built = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        cells = [printable(str(cell)) for cell in row]
        built.add_row(*cells)
    return built
