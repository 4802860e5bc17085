"""Storing a tile's vectors: with ordinary stores, with non-temporal stores, or realigned and then non-temporal.

A non-temporal store needs a whole, aligned cache line. To realign a run that starts anywhere, each vector is kept until
the next one arrives, and the line that they share is assembled from the end of one and the start of the other. Here are
lines of 4 elements, and three vectors that start 1 element into a line:

    vectors     . a a a  |   a b b b    |   b c c c    |  c . . .
    store       masked     non-temporal   non-temporal    masked

The two ends of a run share their lines with other runs, so they go through the cache.
"""

from __future__ import annotations

import itertools
import math

from restride.cpu.emit.function import Function, Pointer
from restride.cpu.emit.lookups import permuted_bytes
from restride.cpu.emit.shuffles import sliced
from restride.cpu.emit.values import I8, PTR, Value
from restride.cpu.plan.kernels import TileKernel
from restride.cpu.plan.machine import LINE
from restride.nests.loops import DST


class TileWriter:
    """The emitter of a kernel's stores. Create it before the kernel's loops, and call `finish` after them."""

    def __init__(self, f: Function, kernel: TileKernel) -> None:
        self._non_temporal_alignment = 0  # 0 stands for ordinary stores.
        self._realigners: list[_Realigner] = []
        self.next_block_distance = f.constant(0)  # the bytes from the destination's current cache block to its next
        if kernel.non_temporal and not (kernel.staged or kernel.bulk):
            access = kernel.accesses[DST]
            piece_bytes = kernel.map.dst.nbytes(access.run_length(kernel.tile))
            self._non_temporal_alignment = math.gcd(piece_bytes, f.target.vector_bytes)
            if kernel.realigns:
                runs = 1 if access.cols else kernel.tile.cols
                self._realigners = [_Realigner(f, piece_bytes) for _ in range(runs)]

    def write(self, column: int, address: Pointer, values: Value) -> None:
        """Store contiguous elements, of which the first is in this column of the tile."""
        if self._realigners:
            self._realigners[column].write(address, values, self.next_block_distance)
        elif self._non_temporal_alignment:
            nbytes = values.lanes * values.bits // 8
            address.store(values, non_temporal_alignment=math.gcd(self._non_temporal_alignment, nbytes))
        else:
            address.store(values)

    def finish(self) -> None:
        for realigner in self._realigners:
            realigner.finish()


class _Realigner:
    """The writer of one run at a time, to which each tile appends `piece_bytes`.

    A write that does not start where the previous write ended begins a new run.
    """

    def __init__(self, f: Function, piece_bytes: int) -> None:
        self._f = f
        self._piece_bytes = piece_bytes
        self._pending = f.variable(f.constants([0] * LINE, I8))  # the last vector, whose end is not yet stored
        self._end = f.variable(0)  # the address just after that vector

    def write(self, address: Pointer, values: Value, next_block_distance: Value) -> None:
        """Store whole vectors. At each end of a run, prefetch the matching line of the next cache block."""
        f = self._f
        start = address.as_integer()
        end = self._end.value
        vectors = sliced(values.viewed(I8), LINE)
        line = _line_of(start)
        indices = self._line_indices(start)
        continues_run = start.equals(end)
        first_line = permuted_bytes(indices, self._pending.value, vectors[0])
        with f.when(continues_run):
            line.store(first_line, non_temporal_alignment=LINE)
        # The last tile of a run moves back to overlap its neighbour. Lines that already had their non-temporal store
        # are skipped, because touching them again is very slow.
        overlaps = (start >= end - self._piece_bytes) & (start < end)
        stored_up_to = overlaps.select(end & -LINE, 0)
        with f.when(~continues_run), f.when(start >= stored_up_to):
            self.finish(next_block_distance)
            line.store_masked(first_line, indices >= LINE)
            (address + next_block_distance).prefetch()
        for k, (previous, vector) in enumerate(itertools.pairwise(vectors), 1):
            with f.when(start + k * LINE >= stored_up_to):
                (line + k * LINE).store(permuted_bytes(indices, previous, vector), non_temporal_alignment=LINE)
        new_end = start + len(vectors) * LINE
        self._pending.value = vectors[-1]
        self._end.value = new_end

    def finish(self, next_block_distance: Value | int = 0) -> None:
        """End the current run by storing the rest of the pending vector."""
        pending = self._pending.value
        end = self._end.value
        with self._f.when((end & (LINE - 1)).differs(0)):
            indices = self._line_indices(end)
            _line_of(end).store_masked(permuted_bytes(indices, pending, pending), indices < LINE)
            _line_of(end + next_block_distance).prefetch()

    def _line_indices(self, address: Value) -> Value:
        """Return the indices that pick an address's line from the vector that ends there and the following one."""
        return self._f.constants(range(LINE, 2 * LINE), I8) - (address & (LINE - 1)).resized(8)


def _line_of(address: Value) -> Pointer:
    """Return the start of the cache line that holds an address."""
    return Pointer((address & -LINE).cast("inttoptr", PTR), I8)
