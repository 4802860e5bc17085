"""One program of a launch: its parameters, which tile it has, and the value of each track within that.

The tile's extents are written into the kernel. A stride or a bound is a parameter, of which the kernel knows only the
power of two that divides it, up to what a wide access needs. So a new batch size or length seldom makes a new kernel.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterable
from typing import NamedTuple

from restride.blocks import Block, ceil_div
from restride.gpu.emit.values import Source, Value
from restride.gpu.emit.views import View, digits
from restride.gpu.plan.covers import Limit
from restride.gpu.plan.grids import WIDEST, Grid
from restride.nests.loops import volume


class Parameters(NamedTuple):
    """Of a kernel, in this order. The first two kinds have 64 bits."""

    addresses: list[int]  # of these of the launch's arrays
    words: list[int]  # these of the call's constants
    numbers: list[int]


class Program:
    def __init__(self, source: Source, grid: Grid, *, backward: bool) -> None:
        self.source, self.grid, self.parameters = source, grid, Parameters([], [], [])
        loops = (*grid.inner, *grid.outer)
        reach = [abs(at) + sum(abs(o.strides[k]) * o.size for o in loops) for k, at in enumerate(grid.origin)]
        reach += [size * abs(stride) for each in grid.accesses.values() for _, dim in each.rest for size, stride in dim]
        reach += [
            size * abs(stride) for each in grid.accesses.values() if each.lookup for size, stride in each.lookup.blocks
        ]
        reach += [each.lookup.size for each in grid.accesses.values() if each.lookup]
        self.bits = 32 if max(volume(loops), *reach) < 1 << 29 else 64  # of offsets, which overshoot
        self._numbers = dict[object, str]()
        number = "tl.num_programs(0) - 1 - tl.program_id(0)" if backward else "tl.program_id(0)"
        rest, self._steps = source.named(f"tl.cast({number}, tl.uint32)", "p"), list[str]()
        for loop in grid.outer[:-1]:
            higher = self._quotient(rest, loop.size)
            self._steps.append(f"{rest} - {higher} * {self._parameter(loop.size, 'uint32')}")
            rest = higher
        self._steps = [source.named(f"tl.cast({each}, tl.int{self.bits})", "p") for each in (*self._steps, rest)]

    def _quotient(self, number: str, divisor: int) -> str:
        """By a multiplication, which is exact below 2 ** 31. A division would take every thread 25 instructions."""
        shift = (divisor - 1).bit_length() - 1
        magic = self._parameter(ceil_div(1 << 32 + shift, divisor) - (1 << 32), "uint32")
        return self.source.named(f"tl.umulhi({number}, {magic}) >> {self._parameter(shift, 'uint32')}", "p")

    def _parameter(self, number: int, type: str) -> str:
        self.parameters.numbers.append(number)
        return self.source.named(f"tl.cast(number{len(self.parameters.numbers) - 1}, tl.{type})", "n")

    def _spelt(self, number: int, key: object, most: int = WIDEST) -> str:
        """`key` says what it is, so that it is passed once. The kernel knows whether powers up to `most` divide it."""
        if abs(number) <= 1:
            return str(number)
        if key not in self._numbers:
            factor = math.gcd(number, most)
            name = self._parameter(number // factor, f"int{self.bits}")
            self._numbers[key] = name if factor == 1 else self.source.named(f"{name} * {factor}", "n")
        return self._numbers[key]

    def number(self, number: int, key: object, most: int = 1) -> Value:
        return Value(
            self.source,
            self.source.named(f"tl.cast({self._spelt(number, key, most)}, tl.int{self.bits})", "n"),
            "int",
            self.bits,
        )

    def word(self, offset: int) -> Value:
        """The 8 bytes that lie there among the call's constants."""
        if (word := offset // 8) not in self.parameters.words:
            self.parameters.words.append(word)
        return Value(self.source, self.source.named(f"tl.cast(word{word}, tl.int64)", "n"), "int", 64)

    def pointer(self, array: int, bits: int, alignment: int) -> str:
        """To integers of so many bits. The address is known to be a multiple of `alignment`."""
        if array not in self.parameters.addresses:
            self.parameters.addresses.append(array)
        pointer = (
            f"tl.cast(address{self.parameters.addresses.index(array)}, tl.int64).to(tl.pointer_type(tl.int{bits}))"
        )
        return self.source.named(f"tl.multiple_of({pointer}, {alignment})", "a")

    def start(self, track: int, unit: int = 1, most: int = WIDEST) -> Value:
        """A track at the tile's first element, in units of so many."""
        each = [(step, loop.strides[track] // unit) for step, loop in zip(self._steps, self.grid.outer, strict=False)]
        terms = [f"{step} * {self._spelt(stride, (track, unit, step), most)}" for step, stride in each if stride]
        if origin := self.grid.origin[track] // unit:
            terms.append(self._spelt(origin, (track, unit), most))
        text = (
            f"tl.cast({' + '.join(terms) or 0}, tl.int{self.bits})"
            if not any(s for _, s in each)
            else " + ".join(terms)
        )
        return Value(self.source, self.source.named(text, "s"), "int", self.bits)

    def within(self, track: int, view: View, unit: int = 1, most: int = WIDEST) -> Value:
        """The same, from there to each element of a view."""
        terms, indices = list[str](), list[Value]()
        for axis, index in view.indices(self.source, self.bits):
            blocks = [Block(loop.size, loop.strides[track] // unit) for loop in axis]
            if own := digits(str(index), blocks, lambda stride: self._spelt(stride, (track, "stride", stride), most)):
                terms, indices = terms + own, [*indices, index]
        if not indices:
            ones = (1,) * len(view.axes)
            return Value(
                self.source, self.source.named(f"tl.zeros({ones}, tl.int{self.bits})", "i"), "int", self.bits, ones
            )
        return indices[0].computed(" + ".join(terms), *indices)

    def at(self, track: int, view: View) -> Value:
        return self.within(track, view) + self.start(track)

    def mask(self, limits: Iterable[Limit], view: View, *more: Value) -> Value | None:
        """Where the limits hold, and an axis has not overshot its loops. None if that is everywhere."""
        each = view.indices(self.source, self.bits)
        conditions = [index < volume(axis) for axis, index in each if volume(axis) < math.prod(index.shape)]
        conditions += [self._below(limit, view) for limit in dict.fromkeys(limits)]
        return functools.reduce(operator.and_, [*conditions, *more]) if conditions or more else None

    def _below(self, limit: Limit, view: View) -> Value:
        """If it cuts only the run's slowest loop, it bounds the flat index, whose alignment then shows."""
        track, run = limit.track, view.axes[-1]
        cut = [loop for loop in view.loops if loop.strides[track]]
        step = run[-1].strides[track] if run and cut == [run[-1]] else 0
        most = WIDEST * (1 + (step == 2)) if any(loop in run for loop in cut) else 1
        start = self.start(track)
        left = start.computed(f"{self._spelt(limit.bound, (limit, most), most)} - {start}")
        if (step == 1 and len(run) > 1) or (step == 2 and limit.bound % 2 == 0):  # 2 is that of pairs of nibbles
            *_, (_, index) = view.indices(self.source, self.bits)
            return index < left.computed(f"{left} // {step} * {volume(run[:-1])}")
        return self.within(track, view) < left
