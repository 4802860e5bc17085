"""Loading and storing the operands of a row kernel, a vector at a time and in their own layouts.

An operand is positioned in two steps. `seek_batch` selects a batch of rows, and then `seek_column` or `seek_position`
fixes the coordinate of the kernel's outer loop. Each load or store supplies the other coordinate, so the inner loop has
only one stride to add.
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
    """The coordinates of one vector within a batch."""

    column: Value
    position: Value
    is_tail: bool
    is_unmasked: bool  # whether it is known at compile time that the whole vector may be loaded or stored


class RowOperand:
    """An operand in memory.

    A vector that is only partly used is still loaded or stored whole if `Addressing.margin` allows, which is nearly
    always. Otherwise the access is masked.
    """

    def __init__(
        self,
        f: Function,
        lanes: LaneMap,
        start: Pointer,
        dtype: DType,
        addressing: Addressing[Value],
        *,
        is_broadcast: bool,
    ) -> None:
        self._f = f
        self._lanes = lanes
        self._dtype = dtype
        self._is_broadcast = is_broadcast
        self._start = start.to(lane_type(dtype))
        self._addressing = addressing
        self._vector_stride = 0 if is_broadcast else lanes.count  # in the direction in which the lanes run
        is_across = lanes.direction == "across rows"
        self._column_stride = self._vector_stride if is_across else addressing.row * lanes.rows_per_vector
        if lanes.direction == "several rows":
            # Rows may be closer together in memory than in a vector, so loads and stores permute the lanes.
            pitch = addressing.row
            self._load_permutation = (lanes.rows * lanes.splat(pitch) + lanes.run_offsets) & (lanes.count - 1)
            # This divides each lane's index by the pitch, which a fixed-point reciprocal does for such small numbers.
            row_of_slot = (lanes.indices * lanes.splat((pitch + 255) // pitch.max(1))) >> 8
            self._store_permutation = (lanes.indices + row_of_slot * lanes.splat(lanes.run - pitch)) & (lanes.count - 1)

    def seek_batch(self, first_row: Value, row_count: Value) -> None:
        self._batch_start = self._start + first_row * self._addressing.row
        self._row_count = row_count
        self.unmasked_columns = self._lanes.columns_of(row_count - self._addressing.margin)

    def seek_column(self, column: Value) -> None:
        """Prepare for an inner loop over one column's positions."""
        lanes = self._lanes
        self._base = self._batch_start + column * self._column_stride
        distance = lanes.prefetch_wraps * self._column_stride + lanes.prefetch_positions * self._vector_stride
        self._prefetch_base = self._base + distance
        self._offset: Callable[[VectorIndex], Value] = lambda index: index.position * self._vector_stride

    def seek_position(self, position: Value) -> None:
        """Prepare for an inner loop over all columns at one position."""
        lanes = self._lanes
        tail = lanes.tail_position
        later_position = position + lanes.prefetch_positions
        # A batch's tail is visited first, so a prefetch that reaches the tail from before it is for the next batch.
        reaches_next_batch = (position < tail).resized(64) * (later_position >= tail).resized(64)
        batches_ahead = lanes.prefetch_wraps + reaches_next_batch
        self._base = self._batch_start + self._position_offset(position)
        later_position = (later_position > tail).select(later_position - tail - 1, later_position)
        distance = batches_ahead * lanes.batch_columns * self._column_stride + self._position_offset(later_position)
        self._prefetch_base = self._batch_start + distance
        self._offset = lambda index: index.column * self._column_stride

    def _position_offset(self, position: Value) -> Value:
        """Return the offset of a position from the start of its row."""
        addressing = self._addressing
        if not self._lanes.has_blocks:
            return position * addressing.position
        block = position // addressing.block
        return block * addressing.block_stride + (position - block * addressing.block) * addressing.position

    def load(self, index: VectorIndex, *, decodes: bool, prefetches: bool) -> Value:
        """Load a vector's bits, and if `decodes` is true convert them to the working type.

        A kernel that only compares 16-bit floats always gets their bits.
        """
        f = self._f
        lanes = self._lanes
        address = self._base + self._offset(index)
        if prefetches:
            (self._prefetch_base + self._offset(index)).prefetch(level=1)
        if self._is_broadcast:
            value = address[0].splat(lanes.count)
        else:
            value = self._whole_or_masked(
                index,
                lanes.tail_length,
                whole=lambda: address.load(lanes.count),
                masked=lambda count: _load_first(f, lanes, address, count),
            )
        if decodes and not lanes.compares:
            value = CpuArithmetic(f).decoded(value, self._dtype, lanes.indices.bits)
        return self._permuted(value, self._load_permutation) if lanes.direction == "several rows" else value

    def in_memory_order(self, index: VectorIndex, value: Value) -> Value:
        """Return a vector with its lanes in the order that `store` needs, and with zeros past the end of each row."""
        lanes = self._lanes
        if index.is_tail and lanes.tail_mask is not None:
            value = lanes.tail_mask.select(value, 0)
        return self._permuted(value, self._store_permutation) if lanes.direction == "several rows" else value

    def _permuted(self, value: Value, indices: Value) -> Value:
        """Permute a vector. Narrow lanes are first widened to the working type, where that takes one instruction."""
        if value.bits >= indices.bits:
            return value.permuted(indices)
        return value.as_bits().resized(indices.bits).permuted(indices).resized(value.bits).viewed(value.element)

    def store(self, index: VectorIndex, bits: Value, *, non_temporal: bool, prefetches: bool) -> None:
        lanes = self._lanes
        address = self._base + self._offset(index)
        if prefetches and not non_temporal:
            (self._prefetch_base + self._offset(index)).prefetch(level=1)
        alignment = lanes.count * self._dtype.itemsize if non_temporal else 0
        self._whole_or_masked(
            index,
            lanes.stored_tail_length,
            whole=lambda: address.store(bits, non_temporal_alignment=alignment),
            masked=lambda count: _store_first(self._f, lanes, address, count, bits),
        )

    def _whole_or_masked(
        self, index: VectorIndex, tail_length: Value, *, whole: Callable[[], Any], masked: Callable[[Value], Any]
    ) -> Any:
        """Emit an access to a whole vector where that is safe, and elsewhere to only a number of its first lanes."""
        lanes = self._lanes
        if index.is_unmasked:
            return whole()

        def up_to_last_element() -> Any:
            rows = (self._row_count - index.column * lanes.rows_per_vector).min(lanes.rows_per_vector)
            return masked((rows - 1) * self._addressing.row + (tail_length if index.is_tail else lanes.run))

        return self._f.either(index.column < self.unmasked_columns, whole, up_to_last_element)

    def load_group_values(self, first_row: Value, row_count: Value, lanes: int) -> Value:
        """From an operand with one value for each row, load the bits of at most `row_count` rows."""
        f = self._f
        pitch = self._addressing.row

        def gather() -> Value:
            buffer = f.local(self._start.element, lanes)
            with f.loop(0, row_count.min(lanes)) as lane:
                buffer[lane] = self._start[(first_row + lane) * pitch]
            return buffer.load(lanes)

        is_whole_vector = pitch.equals(1) & (row_count >= lanes)
        bits: Value = f.either(is_whole_vector, lambda: (self._start + first_row).load(lanes), gather)
        return bits

    def store_group_values(self, first_row: Value, row_count: Value, bits: Value) -> None:
        """To an operand with one value for each row, store the bits of at most `row_count` rows."""
        f = self._f
        pitch = self._addressing.row
        dense_address = self._start + first_row

        def scatter() -> None:
            buffer = f.local(self._start.element, bits.lanes)
            buffer.store(bits)
            with f.loop(0, row_count.min(bits.lanes)) as lane:
                self._start[(first_row + lane) * pitch] = buffer[lane]

        def mask_or_scatter() -> None:
            f.either(pitch.equals(1), lambda: _store_first(f, self._lanes, dense_address, row_count, bits), scatter)

        fallback = mask_or_scatter if f.target.masks_stores else scatter
        is_whole_vector = pitch.equals(1) & (row_count >= bits.lanes)
        f.either(is_whole_vector, lambda: dense_address.store(bits), fallback)

    def load_uniform(self) -> Value:
        """From an operand with one value for the whole call, load that value into every lane."""
        return self._start[0].splat(self._lanes.count)


class Diagonal:
    """A causal mask: an operand of bools that are true on and below a diagonal.

    It has no memory. An element's "address" is its distance above the diagonal, so the element is true if that is at
    most 0. The methods match those of `RowOperand`.
    """

    def __init__(self, lanes: LaneMap, start: Pointer, addressing: Addressing[Value]) -> None:
        self._start = start.as_integer()
        self._addressing = addressing
        self._column_stride = addressing.row * lanes.rows_per_vector
        element_stride = addressing.position.signed_shift(lanes.run_log2)
        self._lane_offsets = lanes.rows.resized(64) * addressing.row + lanes.run_offsets.resized(64) * element_stride
        min_row_offset = addressing.row.min(0) * (lanes.rows_per_vector - 1)
        self._min_lane_offset = min_row_offset + element_stride.min(0) * (lanes.run - 1)

    def seek_batch(self, first_row: Value, row_count: Value) -> None:
        self._batch_depth = 0 - (self._start + first_row * self._addressing.row)

    def seek_column(self, column: Value) -> None:
        base = self._batch_depth - column * self._column_stride
        # A vector's depth is the distance of its first lane below the diagonal.
        self._depth: Callable[[VectorIndex], Value] = lambda index: base - index.position * self._addressing.position

    def seek_position(self, position: Value) -> None:
        base = self._batch_depth - position * self._addressing.position
        self._depth = lambda index: base - index.column * self._column_stride

    def load(self, index: VectorIndex, *, decodes: bool, prefetches: bool) -> Value:
        return self._lane_offsets <= self._depth(index)

    def has_true_lane(self, index: VectorIndex) -> Value:
        return self._min_lane_offset <= self._depth(index)


def _load_first(f: Function, lanes: LaneMap, address: Pointer, count: Value) -> Value:
    """Load a vector, reading only its first `count` lanes from memory."""
    if f.target.masks_stores:
        return address.load_masked(lanes.indices < lanes.splat(count))
    buffer = f.local(address.element, lanes.count)
    with f.loop(0, count) as lane:
        buffer[lane] = address[lane]
    return buffer.load(lanes.count)


def _store_first(f: Function, lanes: LaneMap, address: Pointer, count: Value, bits: Value) -> None:
    """Store only the first `count` lanes of a vector."""
    if f.target.masks_stores:
        address.store_masked(bits, lanes.indices < lanes.splat(count))
        return
    buffer = f.local(address.element, lanes.count)
    buffer.store(bits)
    with f.loop(0, count) as lane:
        address[lane] = buffer[lane]
