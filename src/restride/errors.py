"""The errors that restride raises, each before anything is written, and the warnings that it gives."""

from __future__ import annotations

import contextlib
import inspect
import warnings
from collections.abc import Iterator, Mapping
from typing import NamedTuple

Flags = Mapping[str, str | None]
"""A command's flag for each option, or None for one that it does not offer."""


class Option(NamedTuple):
    """An option that a message names. It stays data, so that a command can show its own flag in that place.

    A list of words is a clause, which is left out where one of its options is not offered.

    >>> error = LayoutError("Add ", Option("axes=", "'hwc'"), [" or ", Option("--shape")], " for the tensor 'axes='.")
    >>> print(error)
    Add axes='hwc' for the tensor 'axes='.
    >>> error.flags = {"axes=": "--axes", "--shape": "--shape"}
    >>> print(error)
    Add --axes 'hwc' or --shape for the tensor 'axes='.
    """

    name: str  # as Python spells it, or as a flag if Python does not offer it
    value: str = ""

    def spelt(self, flags: Flags) -> str | None:
        if self.name not in flags:
            return None if self.name.startswith("--") else self.name + self.value
        return (flag := flags[self.name]) and f"{flag} {self.value}".rstrip()


def _spelt(word: object, flags: Flags) -> str | None:
    if isinstance(word, list):
        words = [_spelt(each, flags) for each in word]
        return "" if None in words else "".join(filter(None, words))
    return word.spelt(flags) if isinstance(word, Option) else str(word)


class _Worded(Exception):  # noqa: N818
    """Its message is some words: texts, options, and lists of those."""

    def __init__(self, *words: object) -> None:
        self.words = words
        self.flags: Flags = {}
        super().__init__(*(words if len(words) < 2 else [str(self)]))

    def __str__(self) -> str:
        return "".join(_spelt(word, self.flags) or "" for word in self.words)


class Error(_Worded):
    """The base of every error that restride raises on purpose."""


class Caution(_Worded, UserWarning):
    """Advice about a result that is correct. Anything that could make a result wrong is an error instead."""


def warn(*words: object) -> None:
    """Give advice. The warning points at the first line outside restride."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] == "restride":
        frame, level = frame.f_back, level + 1
    warnings.warn(Caution(*words), stacklevel=level)


@contextlib.contextmanager
def using_flags(flags: Flags) -> Iterator[None]:
    """Errors from within name their options by these flags, unless an inner use says otherwise. Also a decorator."""
    try:
        yield
    except Error as error:
        error.flags = {**flags, **error.flags}
        raise


class LayoutError(Error, ValueError):
    """A layout, a buffer or an option does not fit the call."""


class DTypeError(Error, TypeError):
    """An element type, or a kind of array, is unknown or does not fit the call."""


class UnreadableError(DTypeError):
    """An array cannot be worked on here and now, since it is lazy or its library is recording what is done to it."""


class OutOfRangeError(LayoutError, IndexError):
    """An index lies outside its dim. It is an `IndexError` too, as in NumPy."""


class ExportError(LayoutError, BufferError):
    """A tensor cannot be handed to another library as it lies. DLPack asks for a `BufferError`."""


class FileError(LayoutError):
    """A file is damaged, or does not hold what it is said to."""
