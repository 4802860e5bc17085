"""Output that all commands share: exit codes, tables, JSON and progress bars."""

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


class ExitCode(IntEnum):
    OK = 0
    FAILED = 1
    BAD_INPUT = 2
    AMBIGUOUS = 3


def console() -> Console:
    """Return a console that never interprets markup, and that does not wrap lines when its output is piped."""
    return Console(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 100_000)


def use_colour() -> bool:
    return sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def print_table(headers: Sequence[str], rows: Iterable[Sequence[str]], *, text_columns: int) -> None:
    """Print a table. The first `text_columns` columns are text, and the others are right-aligned numbers."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for position, header in enumerate(headers):
        is_text = position < text_columns
        table.add_column(header, justify="left" if is_text else "right", no_wrap=not is_text, overflow="fold")
    for row in rows:
        table.add_row(*map(escaped, row))
    console().print(table)


def print_json(value: object) -> None:
    print(json.dumps(_json_compatible(value), indent=2))


def _json_compatible(value: object) -> object:
    """Replace every NaN, infinity and complex number by a string, because JSON cannot represent them."""
    if isinstance(value, dict):
        return {key: _json_compatible(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_json_compatible, value))
    if isinstance(value, complex) or (isinstance(value, float) and not math.isfinite(value)):
        return str(value)
    return value


@contextlib.contextmanager
def progress_bar(description: str) -> Iterator[Callable[[int, int | None], None]]:
    """Show a progress bar on standard error, if that is a terminal, and yield a function `update(done, total)`.

    The bar is redrawn only by that function, and never by a background thread, so it cannot disturb a timing.
    """
    stderr = Console(stderr=True)
    last_drawn = 0.0
    with Progress(
        console=stderr,
        auto_refresh=False,
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
        disable=not stderr.is_terminal,
    ) as bar:
        task = bar.add_task(description, total=None)

        def update(done: int, total: int | None) -> None:
            nonlocal last_drawn
            if time.monotonic() > last_drawn + 0.1:
                bar.update(task, completed=done, total=total, refresh=True)
                last_drawn = time.monotonic()

        yield update


def with_progress(items: Sequence[Item], description: str) -> Iterator[Item]:
    """Yield the items while showing a progress bar."""
    with progress_bar(description) as update:
        for done, item in enumerate(items):
            update(done, len(items))
            yield item


def format_duration(seconds: float) -> str:
    """Format a time with three significant digits, in the most suitable unit.

    >>> format_duration(0.0000123), format_duration(0.0456), format_duration(7.89)
    ('12.3 us', '45.6 ms', '7.89 s')
    """
    if seconds >= 999:
        return f"{seconds:.0f} s"
    if seconds >= 0.9995:  # anything from here on would round to 1000 ms
        return f"{seconds:.3g} s"
    if seconds >= 0.9995e-3:
        return f"{seconds * 1e3:.3g} ms"
    return f"{seconds * 1e6:.3g} us"
