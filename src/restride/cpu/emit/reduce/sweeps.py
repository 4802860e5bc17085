"""Passes over a row, in the two forms of `plan.reduce.rows`. The arithmetic is written once, against `Sweeper`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from restride.cpu.emit.function import Function
from restride.cpu.emit.values import F64, I32, Value

_SUMMED_AT_ONCE = 16  # vectors, in the working type. Their total joins one in f64, so errors do not grow with the row.


class Spot(NamedTuple):
    """Some elements of a row, or one element of some rows."""

    position: Value
    lanes: int


Compute = Callable[[Spot], Value]
Store = Callable[[Spot, Value], None]
Combine = Callable[[Value, Value], Value]


class Sweeper:
    """Across rows: each lane is a row of its own, and a maximum or a sum is a vector."""

    def __init__(self, f: Function, length: Value, lanes: int, zero: Value) -> None:
        self._f, self._length, self._lanes, self._zero = f, length, lanes, zero

    def each(self, compute: Compute, store: Store) -> None:
        with self._f.loop(0, self._length) as position:
            store(Spot(position, self._lanes), compute(Spot(position, self._lanes)))

    def maximum(self, compute: Compute, floor: float) -> Value:
        """NaN is passed over."""
        best = self._f.variable(self._zero.like(floor).splat(self._lanes))

        def keep(spot: Spot, value: Value) -> None:
            best.value = value.max(best.value)

        self.each(compute, keep)
        return best.value

    def total(self, compute: Compute, store: Store | None = None) -> Value:
        """In f64."""
        return self._summed(compute, store, self._length, self._lanes, 1, lambda part: part)

    def _summed(
        self,
        compute: Compute,
        store: Store | None,
        stop: Value,
        lanes: int,
        step: int,
        narrow: Callable[[Value], Value],
    ) -> Value:
        f, zeros = self._f, self._zero.splat(lanes)
        total = f.variable(narrow(zeros).cast("fpext", F64))
        with f.loop(0, stop, _SUMMED_AT_ONCE * step) as start:
            part = f.variable(narrow(zeros))
            with f.loop(start, (start + _SUMMED_AT_ONCE * step).min(stop), step) as position:
                part.value += narrow(_computed(compute, store, Spot(position, lanes)))
            total.value += part.value.cast("fpext", F64)
        return total.value


class AlongSweeper(Sweeper):
    """Along one row of at least a vector: four vectors at a time, then one, then a last that overlaps them.

    The last is computed before anything is stored, so a sweep may overwrite what it reads.
    """

    def __init__(self, f: Function, length: Value, lanes: int, zero: Value) -> None:
        super().__init__(f, length, lanes, zero)
        self._wide, self._last = 4 * lanes, Spot(length - lanes, lanes)
        self._singles_end, self._wide_end = (length - 1) & -lanes, (length - 1) & -self._wide

    @contextmanager
    def _singles(self) -> Iterator[Spot]:
        with self._f.loop(self._wide_end, self._singles_end, self._lanes) as position:
            yield Spot(position, self._lanes)

    def each(self, compute: Compute, store: Store) -> None:
        last = compute(self._last)
        with self._f.loop(0, self._wide_end, self._wide) as position:
            _computed(compute, store, Spot(position, self._wide))
        with self._singles() as spot:
            _computed(compute, store, spot)
        store(self._last, last)

    def maximum(self, compute: Compute, floor: float) -> Value:
        wide = self._f.variable(self._zero.like(floor).splat(self._wide))
        with self._f.loop(0, self._wide_end, self._wide) as position:
            wide.value = compute(Spot(position, self._wide)).max(wide.value)
        best = self._f.variable(compute(self._last).max(_halved(wide.value, Value.max, self._lanes)))
        with self._singles() as spot:
            best.value = compute(spot).max(best.value)
        return _halved(best.value, Value.max, 1).lane(0)

    def total(self, compute: Compute, store: Store | None = None) -> Value:
        last = compute(self._last)
        wide = self._summed(
            compute,
            store,
            self._wide_end,
            self._wide,
            self._wide,
            lambda part: _halved(part, Value.__add__, self._lanes),
        )
        is_new = self._f.constants(range(self._lanes), I32) >= (self._singles_end - self._last.position).resized(32)
        rest = self._f.variable(is_new.select(last, 0))
        with self._singles() as spot:
            rest.value += _computed(compute, store, spot)
        if store:
            store(self._last, last)
        return _halved(wide + rest.value.cast("fpext", F64), Value.__add__, 1).lane(0)


def _computed(compute: Compute, store: Store | None, spot: Spot) -> Value:
    value = compute(spot)
    if store:
        store(spot, value)
    return value


def _halved(value: Value, combine: Combine, lanes: int) -> Value:
    while value.lanes > lanes:
        half = value.lanes // 2
        value = combine(value.shuffled(range(half)), value.shuffled(range(half, 2 * half)))
    return value
