"""Errors that point at a position in a text, and suggestions for misspelt names."""

from __future__ import annotations

import difflib
from collections.abc import Iterable

from restride.errors import LayoutError

_CONTEXT = 40  # The characters that are shown on either side of the position.


class TextError(LayoutError):
    """A syntax error. It prints as its message, followed by the text with a caret under `position`."""

    def __init__(self, message: object, text: str, position: int) -> None:
        start = max(0, position - _CONTEXT)
        excerpt = "".join(c if c.isprintable() else " " for c in text[start : position + _CONTEXT])
        super().__init__(message, f"\n    {excerpt}\n    {' ' * (position - start)}^")
        self.message = message
        self.text = text
        self.position = position
        self.args = (message, text, position)  # Unpickling passes these to the constructor.

    def within(self, whole: str, start: int) -> TextError:
        """Return this error as it applies to the longer text `whole`, in which its own text begins at `start`."""
        return TextError(self.message, whole, start + self.position)


def suggestion(word: str, names: Iterable[str]) -> str:
    """Return " Did you mean ...?" with up to three names that resemble `word`, or "" if none does.

    A name such as `vendor:NAME` is also compared without its vendor.
    """
    spellings: dict[str, list[str]] = {}
    for name in names:
        for spelling in {name.lower(), name.lower().rpartition(":")[2]}:
            spellings.setdefault(spelling, []).append(name)
    close = difflib.get_close_matches(word.lower()[:100], spellings, n=3, cutoff=0.7)
    nearest = list(dict.fromkeys(name for spelling in close for name in spellings[spelling]))[:3]
    return f" Did you mean {' or '.join(nearest)}?" if nearest else ""
