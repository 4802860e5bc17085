"""The arithmetic of softmax, log-softmax and their gradients, over one patch of rows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from restride.arithmetic.constants import scalar_offset
from restride.cpu.abi import SPARE_LINES, RowArguments
from restride.cpu.emit.cursors import Cursor
from restride.cpu.emit.elementary import exp, log
from restride.cpu.emit.function import Function, Pointer
from restride.cpu.emit.numbers import decoded, encoded, float_type
from restride.cpu.emit.reduce.sweeps import AlongSweeper, Spot, Sweeper
from restride.cpu.emit.values import F64, I8, PTR, Value
from restride.cpu.plan.kernels import RowKernel
from restride.cpu.plan.machine import LINE
from restride.floats import FORMATS


@dataclass
class _Row:
    """An operand's row, or its group of rows, as vectors of the working type."""

    f: Function
    kernel: RowKernel
    start: Cursor
    stride: Value  # to the next position if across, and to the next row if along

    def at(self, spot: Spot) -> Cursor:
        return self.start + (spot.position * self.stride if self.kernel.across else spot.position)

    def load(self, spot: Spot) -> Value:
        return decoded(self.f.target, self.at(spot).load(spot.lanes), self.start.dtype, float_type(self.kernel.working))

    def store(self, spot: Spot, value: Value) -> None:
        self.at(spot).store(encoded(self.f.target, value, self.start.dtype))


class _Prefetcher:
    """The arithmetic leaves memory idle, so that is when the next rows are fetched, a few at a time."""

    def __init__(self, f: Function, kernel: RowKernel, bases: list[Pointer], start: Pointer, words: Value) -> None:
        self._itemsize, self._bases, self._start = kernel.working.itemsize, bases, start
        self._across, self._leads = kernel.across, [start[k] for k in range(len(kernel.dtypes))]
        self._next, self._last = f.variable(0), words - len(bases) * SPARE_LINES

    def step(self, rows: Sequence[_Row], spot: Spot) -> None:
        if not self._across:  # a fixed distance ahead needs no table
            for row, lead in zip(rows, self._leads, strict=True):
                for line in range(0, spot.lanes * row.start.dtype.itemsize - LINE + 1, LINE):
                    ((row.at(spot) + lead).bytes + line).prefetch()
            return
        nbytes = spot.lanes * self._itemsize
        count = len(self._bases) * (nbytes // LINE + (nbytes >= LINE))  # some over, for padding and misalignment
        for k in range(count):
            (self._bases[k % len(self._bases)] + (self._start + self._next.value)[k]).prefetch()
        self._next.value = (self._next.value + count).min(self._last)


def emit_row_kernel(f: Function, kernel: RowKernel) -> None:
    words, _, _, slots, constants, _ = f.arguments
    arguments, strides = Pointer(words).record(RowArguments), Pointer(words) + len(RowArguments._fields)
    dtypes, working = (*kernel.dtypes, kernel.working), float_type(kernel.working)
    statistics, *arrays = (Pointer(Pointer(slots, PTR)[slot], I8) for slot in range(2 * len(dtypes)))
    ahead = _Prefetcher(f, kernel, arrays[len(dtypes) :], strides + len(dtypes), arguments.line_words)
    alpha = (Pointer(constants, I8) + scalar_offset("alpha")).to(F64)[0].cast("fptrunc", working)
    lanes = f.target.vector_bytes // kernel.working.itemsize
    steps = [strides[k] for k in range(len(dtypes))]
    with f.loop(0, arguments.rows, 2 * lanes if kernel.across else 1) as index:
        rows = [
            _Row(f, kernel, Cursor(array, dtype) + (index if kernel.across else index * stride), stride)
            for array, dtype, stride in zip(arrays, dtypes, steps, strict=False)
        ]
        if kernel.across:
            sweeper = Sweeper(f, arguments.length, 2 * lanes, alpha.like(0))
        else:
            sweeper = AlongSweeper(f, arguments.length, lanes, alpha.like(0))
        saved = _Statistics(statistics.to(F64) + index, arguments.plane, 2 * lanes * kernel.across)
        (_emit_backward if kernel.backward else _emit_forward)(f, kernel, sweeper, rows, alpha, saved, ahead)
    f.finish()


@dataclass
class _Statistics:
    """Where the maximum and the sum of a row that was cut into chunks are kept between the two passes."""

    at: Pointer
    plane: Value
    lanes: int  # 0 for one row

    def save(self, maximum: Value, total: Value) -> None:
        self.at.store(total.like(maximum.cast("fpext", F64)))
        (self.at + self.plane).store(total)

    def load(self) -> list[Value]:
        return [at.load(self.lanes) if self.lanes else at[0] for at in (self.at, self.at + self.plane)]


def _emit_forward(
    f: Function,
    kernel: RowKernel,
    sweep: Sweeper,
    rows: list[_Row],
    alpha: Value,
    saved: _Statistics,
    ahead: _Prefetcher,
) -> None:
    out, x, held = rows
    holds = kernel.phase == "whole" and not kernel.log

    def exponential(spot: Spot) -> Value:
        ahead.step(rows[:-1], spot)
        return exp(f.target, x.load(spot) - maximum)

    if kernel.phase == "final":
        maximum, total = saved.load()
        maximum = maximum.cast("fptrunc", alpha.type)
    else:
        # The least finite number stands in for the maximum of a row of -inf, whose sum is then 0 and not NaN.
        format = FORMATS[kernel.working.name]
        maximum = sweep.maximum(x.load, floor=-float(format.value(format.largest)))
        total = sweep.total(exponential, held.store if holds else None)
    if kernel.phase == "partial":
        saved.save(maximum, total)
        return
    total = total.cast("fptrunc", alpha.type)
    if kernel.zero_if_masked:
        total = total.equals(0).select(1, total)
    if kernel.log:
        logarithm = (total > 0).select(log(total), math.nan)
        sweep.each(lambda spot: (x.load(spot) - maximum - logarithm) * alpha, out.store)
    else:
        factor = total.like(alpha) / total
        sweep.each(lambda spot: (held.load if holds else exponential)(spot) * factor, out.store)


def _emit_backward(
    f: Function,
    kernel: RowKernel,
    sweep: Sweeper,
    rows: list[_Row],
    alpha: Value,
    saved: _Statistics,
    ahead: _Prefetcher,
) -> None:
    out, y, dy, _ = rows

    def gradient(spot: Spot) -> Value:
        ahead.step(rows[:-1], spot)
        if kernel.log:
            return (dy.load(spot) - exp(f.target, y.load(spot), may_be_positive=True) * total) * alpha
        return y.load(spot) * (dy.load(spot) - total) * alpha

    if kernel.phase == "final":
        total = saved.load()[1]
    else:
        total = sweep.total(dy.load if kernel.log else lambda spot: y.load(spot) * dy.load(spot))
    if kernel.phase == "partial":
        saved.save(alpha.like(0), total)
        return
    total = total.cast("fptrunc", alpha.type)
    sweep.each(gradient, out.store)
