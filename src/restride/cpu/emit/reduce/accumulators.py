"""The state of one reduction over each row of a batch, and the horizontal reduction that finishes it.

During a sweep, each column has a vector of partial results. Afterwards the lanes that belong to each row are combined.
That works on two vectors at a time, so that no lane is idle. Here are two columns with runs of 2:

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
    """One reduction. `partial` is the result so far for the current column, and lives in a register.

    `lists` yields areas of scratch memory, each with room for one vector for each column.
    """

    def __init__(self, f: Function, lanes: LaneMap, reduction: Expr, lists: Iterator[Pointer]) -> None:
        self._f = f
        self._lanes = lanes
        self.is_sum = reduction.op == "sum"
        partials, self._totals, _ = islice(lists, LISTS_PER_REDUCTION)  # The f64 totals take two lists.
        self._combine: Callable[[Value, Value], Value] = operator.add if self.is_sum else Value.max
        element = lanes.working
        if reduction.op == "max_bits":
            element = integer(lanes.compares.bits if lanes.compares else bits_of(lanes.working))
        format = FORMATS["f32" if lanes.working == F32 else "f64"]
        identity = -float(format.value(format.largest)) if reduction.op == "max" else 0
        self._partials = partials.to(element)
        self._identity = f.constants([identity] * lanes.count, element)
        self.partial = f.variable(self._identity)

    def clear(self) -> None:
        self.partial.value = self._identity

    def accumulate(self, values: Value, mask: Value | None) -> None:
        """Combine a vector with the partial result. If there is a mask, only its true lanes take part."""
        combined = self._combine(values.viewed(self._identity.element), self.partial.value)
        self.partial.value = combined if mask is None else mask.select(combined, self.partial.value)

    def save(self, column: Value) -> None:
        """Store the partial result in scratch memory, as that of this column."""
        (self._partials + column * self._lanes.count).store(self.partial.value)

    def restore(self, column: Value) -> None:
        self.partial.value = (self._partials + column * self._lanes.count).load(self._lanes.count)

    def add_to_totals(self, columns: Value, *, is_first: Value, is_last: Value) -> None:
        """Add each column's saved partial sum to its f64 total, and reset it. The last call saves the total instead."""
        count = self._lanes.count
        with self._f.loop(0, columns * count, count) as offset:
            partial_address = self._partials + offset
            total_address = self._totals.to(F64) + offset
            total = is_first.select(0, total_address.load(count)) + partial_address.load(count).cast("fpext", F64)
            total_address.store(total)
            partial_address.store(is_last.select(total.cast("fptrunc", self._lanes.working), 0))

    def reduce_horizontally(self, columns: Value) -> None:
        """Reduce the saved vectors of so many columns, in place, to a list with one result for each row."""
        f = self._f
        if self._lanes.direction == "across rows":  # Each lane is already a row.
            return
        if self._lanes.direction == "along rows":
            self._reduce_whole_vectors(columns)
            return
        rounds = self._lanes.run_log2  # Each round halves the number of lanes for each row.
        with f.loop(2, rounds + 1, 2) as rounds_done:  # Two rounds at a time need fewer stores.
            self._reduce_neighbours((columns - 1).signed_shift(rounds_done) + 1, factor=4)
        with f.when((rounds & 1).equals(1)):
            self._reduce_neighbours((columns - 1).signed_shift(rounds) + 1, factor=2)

    def _reduce_neighbours(self, result_vectors: Value, factor: int) -> None:
        """Combine every `factor` neighbouring lanes of the saved vectors into one, leaving `result_vectors` vectors."""
        count = self._lanes.count
        even = range(0, 2 * count, 2)
        odd = range(1, 2 * count, 2)
        with self._f.loop(0, result_vectors * count, count) as offset:
            vectors = [(self._partials + offset * factor + k * count).load(count) for k in range(factor)]
            while len(vectors) > 1:
                pairs = zip(vectors[::2], vectors[1::2], strict=True)
                vectors = [self._combine(a.shuffled(even, b), a.shuffled(odd, b)) for a, b in pairs]
            (self._partials + offset).store(vectors[0])

    def _reduce_whole_vectors(self, columns: Value) -> None:
        """Reduce vectors that each belong to one row, by a transpose that combines the two results of each zip.

        Zips are cheaper than taking even and odd lanes, but they work within subvectors. The subvectors are therefore
        combined with each other last.
        """
        count = self._lanes.count
        subvector_lanes = 8 * SUBVECTOR // self._identity.bits
        even_subvectors = [k for k in range(2 * count) if k // subvector_lanes % 2 == 0]
        odd_subvectors = [k for k in range(2 * count) if k // subvector_lanes % 2 == 1]

        def reduced(vectors: list[Value]) -> Value:
            if len(vectors) == 1:
                return vectors[0]
            if len(vectors) <= subvector_lanes:
                return self._combine(*zips(reduced(vectors[::2]), reduced(vectors[1::2])))
            half = len(vectors) // 2
            first = reduced(vectors[:half])
            second = reduced(vectors[half:])
            return self._combine(first.shuffled(even_subvectors, second), first.shuffled(odd_subvectors, second))

        with self._f.loop(0, columns, count) as row:
            vectors = [(self._partials + (row + k) * count).load(count) for k in range(count)]
            (self._partials + row).store(reduced(vectors))

    def results(self, row: Value, count: int) -> Value:
        """After `reduce_horizontally`, load the results of `count` rows in the working type."""
        lanes = self._lanes
        results = (self._partials + row).load(count)
        if lanes.compares:
            return CpuArithmetic(self._f).decoded(results, lanes.compares, bits_of(lanes.working))
        return results.viewed(lanes.working)
