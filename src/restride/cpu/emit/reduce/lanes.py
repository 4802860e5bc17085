"""Which row, and which place in it, each lane of a row kernel's vectors stands for. See `plan.reduce.forms`."""

from __future__ import annotations

from restride.cpu.emit.function import Function, Pointer
from restride.cpu.emit.values import I1, I64, Value, call, floating, integer
from restride.cpu.plan.kernels import RowKernel
from restride.cpu.plan.row_arguments import RowSizes


class LaneMap:
    """With runs of 2, the lanes' `rows` are 0 0 1 1 2 2, and so on, and their `run_offsets` are 0 1 0 1 0 1.

    A row's last vector is its **tail**, whose run it may not fill.
    """

    def __init__(self, f: Function, kernel: RowKernel, size: RowSizes[Value]) -> None:
        self.direction, self.working = kernel.direction, floating(kernel.working.bits)
        self.count = kernel.lanes
        self.compares, self.has_blocks = kernel.compares, kernel.has_blocks
        self.run = {"along rows": f.constant(self.count), "across rows": f.constant(1)}.get(self.direction, size.run)
        self.run_bits = call(f.builder, "llvm.cttz.i64", I64, self.run, f.constant(0, I1))
        self.rows_per_vector = f.constant(self.count) >> self.run_bits
        self.indices = f.constants(range(self.count), integer(kernel.working.bits))
        self.rows, self.run_offsets = self.indices >> self.each(self.run_bits), self.indices & self.each(self.run - 1)
        self.last = size.length - 1 >> self.run_bits  # the tail's position
        self.tail, self.stored_tail = (each - (self.last << self.run_bits) for each in (size.length, size.stored))
        self.columns = size.columns
        self.prefetch_wraps, self.prefetch_positions = (
            size.prefetch_distance // (self.last + 1),
            size.prefetch_distance % (self.last + 1),
        )
        self.in_tail = None if self.direction == "across rows" else self.run_offsets < self.each(self.tail)

    def each(self, number: Value) -> Value:
        """A small integer in every lane."""
        return number.resized(self.indices.bits).splat(self.count)

    def columns_of(self, rows: Value) -> Value:
        return ((rows << self.run_bits) + (self.count - 1)).signed_shift(self.count.bit_length() - 1)

    def spread(self, values: Pointer, column: Value) -> Value:
        """From a list with a value for each row of a batch, that of each lane's row."""
        if self.direction == "along rows":
            return values[column].splat(self.count)
        if self.direction == "across rows":
            return (values + column * self.count).load(self.count)
        return (values + column * self.rows_per_vector).load(self.count).permuted(self.rows)
