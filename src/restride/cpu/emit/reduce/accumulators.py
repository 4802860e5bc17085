"""A reduction over each row of a batch.

While a batch is walked, each column has a vector of partial results. Afterwards the lanes of each row are folded
together, two vectors at a time, so that no lane idles. Here are two columns of runs of 2:

    a0 a1 b0 b1    c0 c1 d0 d1        even lanes   a0 b0 c0 d0        their sum   a b c d
                                      odd lanes    a1 b1 c1 d1
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from itertools import islice

from restride.cpu.emit.arithmetic import CpuArithmetic
from restride.cpu.emit.function import Function, Pointer
from restride.cpu.emit.reduce.lanes import LaneMap
from restride.cpu.emit.shuffles import zips
from restride.cpu.emit.values import F32, F64, Value, bits_of, integer
from restride.cpu.plan.machine import SUBVECTOR
from restride.cpu.plan.reduce.scratch import LISTS_PER_REDUCTION
from restride.floats import FORMATS
from restride.ir.expr import Expr


class Accumulator:
    """`partial` is the result so far of the column in hand. `lists` gives room for a vector for each column."""

    def __init__(self, f: Function, lanes: LaneMap, reduction: Expr, lists: Iterator[Pointer]) -> None:
        self._f, self._lanes, self.adds = f, lanes, reduction.op == "sum"
        partials, self._sums, _ = islice(lists, LISTS_PER_REDUCTION)  # the sums take two
        self._combine: Callable[[Value, Value], Value] = operator.add if self.adds else Value.max
        format, element = FORMATS["f32" if lanes.working == F32 else "f64"], lanes.working
        if reduction.op == "max_bits":
            element = integer(lanes.compares.bits if lanes.compares else bits_of(element))
        least = -float(format.value(format.largest)) if reduction.op == "max" else 0
        self._partials, self._nothing = partials.to(element), f.constants([least] * lanes.count, element)
        self.partial = f.variable(self._nothing)

    def clear(self) -> None:
        self.partial.value = self._nothing

    def take(self, values: Value, real: Value | None) -> None:
        combined = self._combine(values.viewed(self._nothing.element), self.partial.value)
        self.partial.value = combined if real is None else real.select(combined, self.partial.value)

    def put_down(self, column: Value) -> None:
        (self._partials + column * self._lanes.count).store(self.partial.value)

    def pick_up(self, column: Value) -> None:
        self.partial.value = (self._partials + column * self._lanes.count).load(self._lanes.count)

    def bank(self, columns: Value, is_first: Value, is_last: Value) -> None:
        """Move what was put down to each column's sum in f64. At the last, put that sum down in its place."""
        with self._f.loop(0, columns * self._lanes.count, self._lanes.count) as at:
            own, sums = self._partials + at, self._sums.to(F64) + at
            so_far = is_first.select(0, sums.load(self._lanes.count)) + own.load(self._lanes.count).cast("fpext", F64)
            sums.store(so_far)
            own.store(is_last.select(so_far.cast("fptrunc", self._lanes.working), 0))

    def settle(self, columns: Value) -> None:
        """Turn so many columns' partial results into one for each row."""
        f, bits = self._f, self._lanes.run_bits
        if self._lanes.direction == "across rows":
            return
        if self._lanes.direction == "along rows":
            self._fold_whole(columns)
            return
        with f.loop(2, bits + 1, 2) as done:  # two rounds at a time, to spare stores
            self._fold((columns - 1).signed_shift(done) + 1, 4)
        with f.when((bits & 1).equals(1)):
            self._fold((columns - 1).signed_shift(bits) + 1, 2)

    def _fold(self, results: Value, each: int) -> None:
        """Make so many vectors, each from `each` of those before."""
        count = self._lanes.count
        even, odd = (range(first, 2 * count, 2) for first in (0, 1))
        with self._f.loop(0, results * count, count) as at:
            vectors = [(self._partials + at * each + k * count).load(count) for k in range(each)]
            while len(vectors) > 1:
                pairs = zip(vectors[::2], vectors[1::2], strict=True)
                vectors = [self._combine(a.shuffled(even, b), a.shuffled(odd, b)) for a, b in pairs]
            (self._partials + at).store(*vectors)

    def _fold_whole(self, columns: Value) -> None:
        """Where each vector is one row's, folding is a transpose that combines both results of each zip.

        Zips are cheaper than taking even and odd lanes, but stay within 16 bytes. Those groups are folded last.
        """
        count, per_group = self._lanes.count, 8 * SUBVECTOR // self._nothing.bits
        halves = [[k for k in range(2 * count) if k // per_group % 2 == odd] for odd in (0, 1)]

        def folded(vectors: list[Value]) -> Value:
            if len(vectors) == 1:
                return vectors[0]
            if len(vectors) <= per_group:
                return self._combine(*zips(folded(vectors[::2]), folded(vectors[1::2])))
            first, second = folded(vectors[: len(vectors) // 2]), folded(vectors[len(vectors) // 2 :])
            return self._combine(*[first.shuffled(half, second) for half in halves])

        with self._f.loop(0, columns, count) as row:
            vectors = [(self._partials + (row + k) * count).load(count) for k in range(count)]
            (self._partials + row).store(folded(vectors))

    def results(self, row: Value, count: int) -> Value:
        lanes, found = self._lanes, (self._partials + row).load(count)
        if lanes.compares:
            return CpuArithmetic(self._f).decoded(found, lanes.compares, bits_of(lanes.working))
        return found.viewed(lanes.working)
