"""The row, and the position within that row, that each lane of a row kernel's vectors holds.

`plan.reduce.forms` defines the terms run, column, position and batch.
"""

from __future__ import annotations

from restride.cpu.emit.function import Function, Pointer
from restride.cpu.emit.values import I1, I64, Value, call, floating, integer
from restride.cpu.plan.kernels import RowKernel
from restride.cpu.plan.row_arguments import RowSizes


class LaneMap:
    """The geometry of a row kernel's vectors, partly constant and partly computed from the kernel's arguments.

    With runs of 2, the lanes' `rows` are 0 0 1 1 2 2 and so on, and their `run_offsets` are 0 1 0 1 0 1. The last
    vector of a row is its *tail*, in which the row may have fewer elements than a whole run.
    """

    def __init__(self, f: Function, kernel: RowKernel, sizes: RowSizes[Value]) -> None:
        self.direction = kernel.direction
        self.working = floating(kernel.working.bits)
        self.count = kernel.lanes
        self.compares = kernel.compares
        self.has_blocks = kernel.has_blocks
        self.batch_columns = sizes.columns

        constant_runs = {"along rows": f.constant(self.count), "across rows": f.constant(1)}
        self.run = constant_runs.get(self.direction, sizes.run)
        self.run_log2 = call(f.builder, "llvm.cttz.i64", I64, self.run, f.constant(0, I1))
        self.rows_per_vector = f.constant(self.count) >> self.run_log2
        self.indices = f.constants(range(self.count), integer(kernel.working.bits))
        self.rows = self.indices >> self.splat(self.run_log2)
        self.run_offsets = self.indices & self.splat(self.run - 1)

        self.tail_position = (sizes.length - 1) >> self.run_log2
        self.tail_length = sizes.length - (self.tail_position << self.run_log2)
        self.stored_tail_length = sizes.stored - (self.tail_position << self.run_log2)
        # The prefetch distance is so many whole rows' worth of positions, and then some more positions.
        self.prefetch_wraps = sizes.prefetch_distance // (self.tail_position + 1)
        self.prefetch_positions = sizes.prefetch_distance % (self.tail_position + 1)
        # This marks the lanes of a tail that hold an element. A run of 1 is never partial, and needs no mask.
        self.tail_mask = None if self.direction == "across rows" else self.run_offsets < self.splat(self.tail_length)

    def splat(self, number: Value) -> Value:
        """Broadcast a small integer to a vector like `indices`."""
        return number.resized(self.indices.bits).splat(self.count)

    def columns_of(self, rows: Value) -> Value:
        """Return the number of columns that hold this many rows, rounding up."""
        return ((rows << self.run_log2) + (self.count - 1)).signed_shift(self.count.bit_length() - 1)

    def load_per_row(self, values: Pointer, column: Value) -> Value:
        """Give each lane of a column the value of its row, from a list that has one value for each row of a batch."""
        if self.direction == "along rows":
            return values[column].splat(self.count)
        if self.direction == "across rows":
            return (values + column * self.count).load(self.count)
        return (values + column * self.rows_per_vector).load(self.count).permuted(self.rows)
