"""How a tile's vectors reach the destination: through the cache, streamed, or realigned and streamed.

Only a whole, aligned line can be streamed. To realign, each vector is held back until the next one, and the line that
they share is made of the end of one and the start of the other. With lines of 4, and three vectors that start 1 in:

    vectors     . a a a | a b b b | b c c c | c . . .
    written      masked   streamed  streamed   masked

The two ends share their lines with other runs, and go through the cache.
"""

from __future__ import annotations

import math

from restride.cpu.emit.function import Function, Pointer
from restride.cpu.emit.lookups import bytes_at
from restride.cpu.emit.shuffles import sliced
from restride.cpu.emit.values import I8, PTR, Value
from restride.cpu.plan.kernels import TileKernel
from restride.cpu.plan.machine import LINE
from restride.nests.loops import DST


class Stores:
    """It is made before the kernel's loops, and finished after them."""

    def __init__(self, f: Function, kernel: TileKernel) -> None:
        self._f, self._kernel = f, kernel
        self._alignment, self._realigners = 0, list[_Realigner]()
        self.ahead = f.constant(0)  # the bytes from this cache block of the destination to the next
        if kernel.non_temporal and not (kernel.staged or kernel.bulk):
            access = kernel.accesses[DST]
            piece = kernel.map.dst.nbytes(access.run_length(kernel.tile))
            self._alignment = math.gcd(piece, f.target.vector_bytes)
            if kernel.realigns:
                self._realigners = [_Realigner(f, piece) for _ in range(1 if access.cols else kernel.tile.cols)]

    def write(self, column: int, at: Pointer, vectors: Value) -> None:
        """Neighbouring elements, which start from this column of the tile."""
        if self._realigners:
            self._realigners[column].write(at, vectors, self.ahead)
        else:
            nbytes = vectors.lanes * vectors.bits // 8
            at.store(vectors, non_temporal_alignment=self._alignment and math.gcd(self._alignment, nbytes))

    def finish(self) -> None:
        for realigner in self._realigners:
            realigner.finish()


class _Realigner:
    """Writes runs, to which each tile adds `piece` bytes. One ends where a vector does not follow on from the last."""

    def __init__(self, f: Function, piece: int) -> None:
        self._f, self._piece = f, piece
        self._held, self._end = f.variable(f.constants([0] * LINE, I8)), f.variable(0)

    def write(self, at: Pointer, vectors: Value, ahead: Value) -> None:
        """A run's ends prefetch the line that is `ahead` bytes on, where the next cache block will have its own."""
        f, start, end = self._f, at.as_integer(), self._end.value
        first, *others = sliced(vectors.viewed(I8), LINE)
        line, indices = _line_of(start), self._indices(start)
        continues, shared = start.equals(end), bytes_at(indices, self._held.value, first)
        with f.when(continues):
            line.store(shared, non_temporal_alignment=LINE)
        # A last tile moves back, into lines that are streamed already. To touch those again would be very slow.
        written = ((start >= end - self._piece) & (start < end)).select(end & -LINE, 0)
        with f.when(~continues), f.when(start >= written):
            self.finish(ahead)
            line.store_some(shared, indices >= LINE)
            (at + ahead).prefetch()
        for count, (held, vector) in enumerate(zip([first, *others], others, strict=False), 1):
            with f.when(start + count * LINE >= written):
                (line + count * LINE).store(bytes_at(indices, held, vector), non_temporal_alignment=LINE)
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
