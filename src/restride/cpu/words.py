"""A buffer of words under construction, in which any word may be symbolic."""

from __future__ import annotations

from array import array
from collections.abc import Iterable
from typing import Any

from restride.symbolic import SymInt, is_symbolic, resolved


class Words:
    """`holes` has the symbolic words by their positions. Their places in `data` hold 0."""

    def __init__(self, words: Iterable[int] = ()) -> None:
        self.data = array("q")
        self.holes: dict[int, SymInt] = {}
        self.append(words)

    def __len__(self) -> int:
        return len(self.data)

    def append(self, words: Iterable[int]) -> int:
        """Add words at the end, and return the position of the first."""
        position = len(self.data)
        words = list(words)
        if is_symbolic(words):
            self.data.extend([0] * len(words))
            self.write(position, words)
        else:
            self.data.extend(words)
        return position

    def append_bytes(self, words: bytes) -> int:
        position = len(self.data)
        self.data.frombytes(words)
        return position

    def extend(self, other: Words) -> int:
        position = self.append_bytes(other.data.tobytes())
        self.holes |= {position + at: word for at, word in other.holes.items()}
        return position

    def write(self, position: int, words: Iterable[Any]) -> None:
        """Replace the words from a position on."""
        for at, word in enumerate(map(resolved, words), position):
            if type(word) is SymInt:
                self.holes[at] = word
            else:
                self.data[at] = word
                self.holes.pop(at, None)

    def tobytes(self) -> bytes:
        assert not self.holes
        return self.data.tobytes()
