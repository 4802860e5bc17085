"""Errors that point at the fault in a piece of text."""

from __future__ import annotations

import difflib
from collections.abc import Iterable

from restride.errors import LayoutError

_CONTEXT = 40  # characters shown either side of a fault


class TextError(LayoutError):
    """Prints as its message, and then the text with a caret under the fault."""

    def __init__(self, message: object, text: str, position: int) -> None:
        start = max(0, position - _CONTEXT)
        shown = "".join(c if c.isprintable() else " " for c in text[start : position + _CONTEXT])
        super().__init__(message, f"\n    {shown}\n    {' ' * (position - start)}^")
        self.message, self.text, self.position = self.args = message, text, position

    def within(self, whole: str, start: int) -> TextError:
        """The same fault, in a longer text of which ours is the part from `start`."""
        return TextError(self.message, whole, start + self.position)


def suggestion(word: str, names: Iterable[str]) -> str:
    """A sentence that offers the nearest names, or nothing. A name after its vendor's also counts alone."""
    spellings: dict[str, list[str]] = {}
    for name in names:
        for spelling in {name.lower(), name.lower().rpartition(":")[2]}:
            spellings.setdefault(spelling, []).append(name)
    close = difflib.get_close_matches(word.lower()[:100], spellings, 3, 0.7)
    nearest = list(dict.fromkeys(name for spelling in close for name in spellings[spelling]))[:3]
    return f" Did you mean {' or '.join(nearest)}?" if nearest else ""
