"""What all commands print alike."""

from __future__ import annotations

import contextlib
import json
import math
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import IntEnum
from typing import TypeVar

from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

from restride.support.texts import escaped

Item = TypeVar("Item")


class Exit(IntEnum):
    FINE = 0
    FAILED = 1
    BAD_INPUT = 2
    AMBIGUOUS = 3


def console() -> Console:
    """Text is never taken for markup, and in a pipe never wrapped."""
    return Console(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 100_000)


def wants_colour() -> bool:
    return sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def print_table(headers: Sequence[str], rows: Iterable[Sequence[str]], *, text_columns: int) -> None:
    """The columns after the first `text_columns` hold numbers."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for position, header in enumerate(headers):
        is_text = position < text_columns
        table.add_column(header, justify="left" if is_text else "right", no_wrap=not is_text, overflow="fold")
    for row in rows:
        table.add_row(*map(escaped, row))
    console().print(table)


def print_json(value: object) -> None:
    print(json.dumps(_strict(value), indent=2))


def _strict(value: object) -> object:
    """JSON has no NaN, no infinity and no complex numbers, so those become text."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_strict, value))
    return (
        str(value) if isinstance(value, complex) or (isinstance(value, float) and not math.isfinite(value)) else value
    )


@contextlib.contextmanager
def progress_bar(description: str) -> Iterator[Callable[[int, int | None], None]]:
    """A bar on standard error, if that is a terminal. It is drawn only when told, so it never disturbs a timing."""
    errors, drawn = Console(stderr=True), 0.0
    with Progress(
        console=errors,
        auto_refresh=False,
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
        disable=not errors.is_terminal,
    ) as bar:
        task = bar.add_task(description, total=None)

        def tell(done: int, total: int | None) -> None:
            nonlocal drawn
            if time.monotonic() > drawn + 0.1:
                bar.update(task, completed=done, total=total, refresh=True)
                drawn = time.monotonic()

        yield tell


def with_progress(items: Sequence[Item], description: str) -> Iterator[Item]:
    with progress_bar(description) as tell:
        for done, item in enumerate(items):
            tell(done, len(items))
            yield item


def duration(seconds: float) -> str:
    """
    >>> duration(0.0000123), duration(0.0456), duration(7.89)
    ('12.3 us', '45.6 ms', '7.89 s')
    """
    scale, unit = (1, "s") if seconds >= 0.9995 else (1e3, "ms") if seconds >= 0.9995e-3 else (1e6, "us")
    return f"{seconds * scale:.3g} {unit}" if seconds < 999 else f"{seconds:.0f} s"
