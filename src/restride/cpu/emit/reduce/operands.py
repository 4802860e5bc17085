"""A row kernel's arrays, read and written as vectors of the working type, where they lie.

An array is aimed at a batch, then at one of a column and a position, and is given the other as it moves each vector. So
whichever is the inner loop has only one stride to add.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from restride.cpu.emit.arithmetic import CpuArithmetic
from restride.cpu.emit.cursors import lane_type
from restride.cpu.emit.function import Function, Pointer
from restride.cpu.emit.reduce.lanes import LaneMap
from restride.cpu.emit.values import Value
from restride.cpu.plan.row_arguments import Addressing
from restride.dtypes import DType


class VectorIndex(NamedTuple):
    """One vector of a batch."""

    column: Value
    position: Value
    is_tail: bool
    is_roomy: bool  # whether it is known that all of it may be moved


class RowOperand:
    """Where only a part of a vector is wanted, all of it is moved if `Place.margin` allows, which is nearly always."""

    def __init__(
        self,
        f: Function,
        lanes: LaneMap,
        start: Pointer,
        dtype: DType,
        addressing: Addressing[Value],
        is_broadcast: bool,
    ) -> None:
        self._f, self._lanes, self._dtype, self._is_broadcast = f, lanes, dtype, is_broadcast
        self._start, self._addressing = start.to(lane_type(dtype)), addressing
        self._vector = 0 if is_broadcast else lanes.count  # from one to the next, along the way that its lanes run
        self._column = self._vector if lanes.direction == "across rows" else addressing.row * lanes.rows_per_vector
        if lanes.direction == "several rows":  # whose runs may lie closer together in memory than in a vector
            pitch = addressing.row
            self._apart = lanes.rows * lanes.each(pitch) + lanes.run_offsets & lanes.count - 1
            rows = lanes.indices * lanes.each((pitch + 255) // pitch.max(1)) >> 8  # a quotient, for such small numbers
            self._together = lanes.indices + rows * lanes.each(lanes.run - pitch) & lanes.count - 1

    def aim_at_batch(self, first: Value, rows: Value) -> None:
        self._batch, self._rows = self._start + first * self._addressing.row, rows
        self.roomy = self._lanes.columns_of(rows - self._addressing.margin)

    def aim_at_column(self, column: Value) -> None:
        lanes, self._here = self._lanes, self._batch + column * self._column
        self._ahead = self._here + (lanes.prefetch_wraps * self._column + lanes.prefetch_positions * self._vector)
        self._offset: Callable[[VectorIndex], Value] = lambda spot: spot.position * self._vector

    def aim_at_position(self, position: Value) -> None:
        """The tail is the first of a batch to be visited, so what lies ahead of the others may be in the next batch."""
        lanes, later = self._lanes, position + self._lanes.prefetch_positions
        turns = lanes.prefetch_wraps + (position < lanes.last).resized(64) * (later >= lanes.last).resized(64)
        self._here = self._batch + self._distance(position)
        later = (later > lanes.last).select(later - lanes.last - 1, later)
        self._ahead = self._batch + (turns * lanes.columns * self._column + self._distance(later))
        self._offset = lambda spot: spot.column * self._column

    def _distance(self, position: Value) -> Value:
        if not self._lanes.has_blocks:
            return position * self._addressing.position
        addressing, block = self._addressing, position // self._addressing.block
        return block * addressing.block_stride + (position - block * addressing.block) * addressing.position

    def load(self, spot: VectorIndex, *, decodes: bool, prefetches: bool) -> Value:
        """Return a vector's bits, or if it `decodes`, floats of the working type.

        A kernel that only compares floats of 16 bits gets their bits in any case.
        """
        f, lanes, at = self._f, self._lanes, self._here + self._offset(spot)
        if prefetches:
            (self._ahead + self._offset(spot)).prefetch(level=1)
        if self._is_broadcast:
            raw = at[0].splat(lanes.count)
        else:
            raw = self._moved(
                spot, lanes.tail, lambda: at.load(lanes.count), lambda count: _load_part(f, lanes, at, count)
            )
        if decodes and not lanes.compares:
            raw = CpuArithmetic(f).decoded(raw, self._dtype, lanes.indices.bits)
        return self._permuted(raw, self._apart) if lanes.direction == "several rows" else raw

    def in_memory_order(self, spot: VectorIndex, value: Value) -> Value:
        """Return a vector with its lanes as `store` wants them, and with zeros past the end of each row."""
        lanes = self._lanes
        if spot.is_tail and lanes.in_tail is not None:
            value = lanes.in_tail.select(value, 0)
        return self._permuted(value, self._together) if lanes.direction == "several rows" else value

    def _permuted(self, value: Value, indices: Value) -> Value:
        """Permute in lanes of the working width, which takes one instruction."""
        if value.bits >= indices.bits:
            return value.permuted(indices)
        return value.as_bits().resized(indices.bits).permuted(indices).resized(value.bits).viewed(value.element)

    def store(self, spot: VectorIndex, raw: Value, *, non_temporal: bool, prefetches: bool) -> None:
        f, lanes, at = self._f, self._lanes, self._here + self._offset(spot)
        if prefetches and not non_temporal:
            (self._ahead + self._offset(spot)).prefetch(level=1)
        alignment = non_temporal * lanes.count * self._dtype.itemsize
        self._moved(
            spot,
            lanes.stored_tail,
            lambda: at.store(raw, non_temporal_alignment=alignment),
            lambda count: _store_part(f, lanes, at, count, raw),
        )

    def _moved(self, spot: VectorIndex, tail: Value, whole: Callable[[], Any], part: Callable[[Value], Any]) -> Any:
        lanes = self._lanes
        if spot.is_roomy:
            return whole()

        def carefully() -> Any:
            rows = (self._rows - spot.column * lanes.rows_per_vector).min(lanes.rows_per_vector)
            return part((rows - 1) * self._addressing.row + (tail if spot.is_tail else lanes.run))

        return self._f.either(spot.column < self.roomy, whole, carefully)

    def load_rows(self, row: Value, count: Value, lanes: int) -> Value:
        """From an array with one value for each row, load the bits of up to `count` rows, starting at `row`."""
        f, pitch = self._f, self._addressing.row

        def one_by_one() -> Value:
            copy = f.local(self._start.element, lanes)
            with f.loop(0, count.min(lanes)) as lane:
                copy[lane] = self._start[(row + lane) * pitch]
            return copy.load(lanes)

        bits: Value = f.either(pitch.equals(1) & (count >= lanes), lambda: (self._start + row).load(lanes), one_by_one)
        return bits

    def store_rows(self, row: Value, count: Value, raw: Value) -> None:
        f, pitch, at = self._f, self._addressing.row, self._start + row

        def one_by_one() -> None:
            copy = f.local(at.element, raw.lanes)
            copy.store(raw)
            with f.loop(0, count.min(raw.lanes)) as lane:
                self._start[(row + lane) * pitch] = copy[lane]

        def in_part() -> None:
            if f.target.masks_stores:
                f.either(pitch.equals(1), lambda: _store_part(f, self._lanes, at, count, raw), one_by_one)
            else:
                one_by_one()

        f.either(pitch.equals(1) & (count >= raw.lanes), lambda: at.store(raw), in_part)

    def load_single(self) -> Value:
        return self._start[0].splat(self._lanes.count)


class Diagonal:
    """What stands for bools that are true on a diagonal and below it. Its address is a distance above that."""

    def __init__(self, lanes: LaneMap, start: Pointer, addressing: Addressing[Value]) -> None:
        self._start, self._addressing, self._column = (
            start.as_integer(),
            addressing,
            addressing.row * lanes.rows_per_vector,
        )
        step = addressing.position.signed_shift(lanes.run_bits)  # from one element of a row to the next
        self._offsets = lanes.rows.resized(64) * addressing.row + lanes.run_offsets.resized(64) * step
        self._lowest = addressing.row.min(0) * (lanes.rows_per_vector - 1) + step.min(0) * (lanes.run - 1)

    def aim_at_batch(self, first: Value, rows: Value) -> None:
        self._batch = 0 - (self._start + first * self._addressing.row)

    def aim_at_column(self, column: Value) -> None:
        start = self._batch - column * self._column
        self._below: Callable[[VectorIndex], Value] = lambda spot: start - spot.position * self._addressing.position

    def aim_at_position(self, position: Value) -> None:
        start = self._batch - position * self._addressing.position
        self._below = lambda spot: start - spot.column * self._column

    def load(self, spot: VectorIndex, *, decodes: bool, prefetches: bool) -> Value:
        return self._offsets <= self._below(spot)

    def shows_any(self, spot: VectorIndex) -> Value:
        return self._lowest <= self._below(spot)


def _load_part(f: Function, lanes: LaneMap, at: Pointer, count: Value) -> Value:
    """A vector of which only so many first lanes are read."""
    if f.target.masks_stores:
        return at.load_masked(lanes.indices < lanes.each(count))
    copy = f.local(at.element, lanes.count)
    with f.loop(0, count) as lane:
        copy[lane] = at[lane]
    return copy.load(lanes.count)


def _store_part(f: Function, lanes: LaneMap, at: Pointer, count: Value, raw: Value) -> None:
    if f.target.masks_stores:
        at.store_masked(raw, lanes.indices < lanes.each(count))
        return
    copy = f.local(at.element, lanes.count)
    copy.store(raw)
    with f.loop(0, count) as lane:
        at[lane] = copy[lane]
