"""The errors that restride raises. Each is raised before anything is written."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple


class Option(NamedTuple):
    """An option that a message names. It stays data, so that a command can show its own flag in that place.

    >>> error = LayoutError("The dims have no letters. Add ", Option("axes=", "'hwc'"), ".")
    >>> str(error), error.spelt({"axes=": "--axes"})
    ("The dims have no letters. Add axes='hwc'.", "The dims have no letters. Add --axes 'hwc'.")
    """

    name: str  # as Python spells it: "axes=" for a keyword, or "dst_scale" where the sentence is about its value
    value: str = ""

    def spelt(self, flags: Mapping[str, str]) -> str:
        return f"{flags[self.name]} {self.value}".rstrip() if self.name in flags else self.name + self.value


Words = str | Option


class Error(Exception):
    """The base of every error that restride raises on purpose."""

    def __init__(self, *words: object) -> None:
        self.words = words
        super().__init__(self.spelt({}))

    def spelt(self, flags: Mapping[str, str]) -> str:
        """The message, with these flags in place of the options that it names. All other text stays as it is."""
        return "".join(each.spelt(flags) if isinstance(each, Option) else str(each) for each in self.words)


class LayoutError(Error, ValueError):
    """A layout, a buffer or an option does not fit the call."""


class DTypeError(Error, TypeError):
    """An element type, or a kind of array, is unknown or does not fit the call."""


class UnreadableError(DTypeError):
    """An array cannot be worked on here and now, since it is lazy or its library is recording what is done to it."""


class OutOfRangeError(LayoutError, IndexError):
    """An index lies outside its dim. It is an `IndexError` too, as in NumPy."""


class FileError(LayoutError):
    """A file is damaged, or does not hold what it is said to."""
