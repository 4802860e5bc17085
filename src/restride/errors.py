"""restride's exceptions and warnings. An error is raised before anything is written."""

from __future__ import annotations

import contextlib
import inspect
import warnings
from collections.abc import Iterator, Mapping
from typing import NamedTuple

Flags = Mapping[str, str | None]
"""The command-line flag for each option, or None for an option that the command does not offer."""


class Option(NamedTuple):
    """An option that a message names. It is kept as data, so that a command can show its own flag instead.

    A list among the parts of a message is an optional clause. It is left out if any option in it is not offered.

    >>> error = LayoutError("Add ", Option("axes=", "'hwc'"), [" or ", Option("--shape")], " for the tensor 'axes='.")
    >>> print(error)
    Add axes='hwc' for the tensor 'axes='.
    >>> error.flags = {"axes=": "--axes", "--shape": "--shape"}
    >>> print(error)
    Add --axes 'hwc' or --shape for the tensor 'axes='.
    """

    name: str  # The Python spelling, or the flag if only the command line offers the option.
    value: str = ""

    def render(self, flags: Flags) -> str | None:
        """Return the option as the user would write it, or None if the user cannot give it."""
        if self.name not in flags:
            return None if self.name.startswith("--") else self.name + self.value
        flag = flags[self.name]
        return None if flag is None else f"{flag} {self.value}".rstrip()


def _render(part: object, flags: Flags) -> str | None:
    if isinstance(part, list):
        clause = [_render(item, flags) for item in part]
        return "" if None in clause else "".join(filter(None, clause))
    return part.render(flags) if isinstance(part, Option) else str(part)


class _Worded(Exception):  # noqa: N818
    """An exception whose message is built from parts: strings, `Option`s, and lists of both."""

    def __init__(self, *parts: object) -> None:
        self.words = parts  # Pickles of errors store this attribute under this name.
        self.flags: Flags = {}
        args = parts if len(parts) < 2 else (str(self),)
        super().__init__(*args)

    def __str__(self) -> str:
        return "".join(_render(part, self.flags) or "" for part in self.words)


class Error(_Worded):
    """The base of every error that restride raises on purpose."""


class Caution(_Worded, UserWarning):
    """Advice about a result that is correct. Anything that could make a result wrong is an error instead."""


def warn(*parts: object) -> None:
    """Issue a `Caution` that points at the nearest caller outside restride."""
    frame = inspect.currentframe()
    level = 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] == "restride":
        frame = frame.f_back
        level += 1
    warnings.warn(Caution(*parts), stacklevel=level)


@contextlib.contextmanager
def using_flags(flags: Flags) -> Iterator[None]:
    """Make the errors raised in this block name their options by `flags`.

    Where uses are nested, the innermost takes precedence. This also works as a decorator.
    """
    try:
        yield
    except Error as error:
        error.flags = {**flags, **error.flags}
        raise


class LayoutError(Error, ValueError):
    """A layout, a buffer or an option does not fit the call."""


class DTypeError(Error, TypeError):
    """An element type or an array library is unknown, or does not fit the call."""


class UnreadableError(DTypeError):
    """An array's memory cannot be read now, because the array is lazy or its library is tracing operations on it."""


class OutOfRangeError(LayoutError, IndexError):
    """An index lies outside its dimension. It is an `IndexError` too, as in NumPy."""


class ExportError(LayoutError, BufferError):
    """A tensor cannot be handed to another library without a copy. DLPack requires a `BufferError`."""


class FileError(LayoutError):
    """A file is damaged, or does not match its description."""
