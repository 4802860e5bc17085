"""Streaming vectors that do not start where the cache's lines do.

Only a whole, aligned line can be streamed. So each vector is held back until the next one, and the line that they share
is made of the end of one and the start of the other. With lines of 4, and three vectors that start 1 into a line:

    vectors     . a a a | a b b b | b c c c | c . . .
    written      masked   streamed  streamed   masked

The two ends share their lines with other runs, and go through the cache.
"""

from __future__ import annotations

from restride.cpu.emit.function import Function, Pointer
from restride.cpu.emit.lookups import bytes_at
from restride.cpu.emit.shuffles import sliced
from restride.cpu.emit.values import I8, PTR, Value
from restride.cpu.plan.machine import LINE


class LineWriter:
    """Writes one run after another. A run ends where a vector does not follow on from the last."""

    def __init__(self, f: Function) -> None:
        self._f, self._held, self._end = f, f.variable(f.constants([0] * LINE, I8)), f.variable(0)

    def write(self, at: Pointer, vectors: Value, ahead: Value) -> None:
        """Each end of a run prefetches the line that is `ahead` bytes on, where the next patch will have its own."""
        f, start, end = self._f, at.as_integer(), self._end.value
        first, *others = sliced(vectors.viewed(I8), LINE)
        line, indices = _line_of(start), self._indices(start)
        continues, shared = start.equals(end), bytes_at(indices, self._held.value, first)
        with f.when(continues):
            line.store(shared, stream_alignment=LINE)
        # A last tile moves back, into lines that are streamed already. To touch those again would be very slow.
        moved_back = (start >= end - vectors.lanes * vectors.bits // 8) & (start < (end & -LINE))
        with f.when(~continues), f.when(~moved_back):
            self.finish(ahead)
            line.store_some(shared, indices >= LINE)
            (at + ahead).prefetch()
        for count, (held, vector) in enumerate(zip([first, *others], others, strict=False), 1):
            (line + count * LINE).store(bytes_at(indices, held, vector), stream_alignment=LINE)
        self._held.value, self._end.value = [first, *others][-1], start + (1 + len(others)) * LINE

    def finish(self, ahead: Value | int = 0) -> None:
        """Write what is held back."""
        held, end = self._held.value, self._end.value
        with self._f.when((end & LINE - 1).differs(0)):
            indices = self._indices(end)
            _line_of(end).store_some(bytes_at(indices, held, held), indices < LINE)
            _line_of(end + ahead).prefetch()

    def _indices(self, address: Value) -> Value:
        """Of the bytes of this address's line, in the vector that ends there followed by the one that starts there."""
        return self._f.constants(range(LINE, 2 * LINE), I8) - (address & LINE - 1).resized(8)


def _line_of(address: Value) -> Pointer:
    return Pointer((address & -LINE).cast("inttoptr", PTR), I8)
