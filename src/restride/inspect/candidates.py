"""Enumerating the layouts that `guess` considers, in arrays, so that many can be tested at once.

A candidate is a blocking (up to three inner blocks), an order of the dimensions, and perhaps a pitch on one of them.
There are millions, but the dump's length rules out most. The length must equal the padded size, or else it determines
the pitch, which must be a whole number.

The remaining candidates are tested by probes: a probe is an index whose value is looked up in the dump. The first few
probes run on a `CandidateGrid`, the cross product of some orders and some blockings. The survivors become the rows of a
`CandidateTable`, on which further probes run.

A dimension's outer digit is what remains of its index after its inner blocks are divided out. In `nChw16c`, the outer
digit of c is `c // 16`.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

import numpy as np

from restride.arrays import Array
from restride.blocks import ceil_div
from restride.dtypes import DType
from restride.layout import Layout
from restride.notation.tags import Tag
from restride.support.forks import preload

# How a layout fits the dump's length: exactly, with trailing bytes after it, or with leading bytes before it.
LengthFit = Literal["exact", "trailing", "leading"]

SURPLUS_ALLOWANCE = 1 << 16  # This many slots, such as a page or a header, may adjoin even the smallest layout.
_MAX_PERMUTED_DIMS = 7  # Dimensions of size 1 do not count.
_MAX_RANK_FOR_ALL_BLOCKINGS = 5  # Higher ranks get at most two inner blocks, of the usual sizes.
_USUAL_BLOCK_SIZES = (16, 8, 4, 32, 2, 64, 128, 256)
_ALL_BLOCK_SIZES = (*_USUAL_BLOCK_SIZES, 3, 5, 6, 7, 9, 10, 11, 12, 13, 14, 15, 24, 48)
_MAX_TABLE_ROWS = 1 << 18
_MAX_GRID_CELLS = 1 << 16  # A grid of this size stays in the cache.
_CELLS_PER_ROW_COST = 64  # One row of a table costs about as much as probing this many cells of a grid.


class CandidateTable(NamedTuple):
    """Candidates as columns of arrays, with one row for each candidate.

    Every row has three inner blocks, slowest first. A candidate with fewer has blocks of size 1 in front.
    """

    block_dims: Array  # [row, 3]
    block_sizes: Array  # [row, 3]
    outer_strides: Array  # [row, dim]: the stride of each dimension's outer digit.
    orders: Array  # [row, position]: the dimensions, slowest first.
    pitched_dim: Array  # [row]: the dimension that has a pitch, or -1.
    start: Array  # [row]: the number of slots before the layout.

    @staticmethod
    def concatenate(tables: list[CandidateTable], rank: int) -> CandidateTable:
        row_shapes = ((3,), (3,), (rank,), (rank,), (), ())
        empty = CandidateTable(*[np.zeros((0, *row_shape), np.int8) for row_shape in row_shapes])
        return CandidateTable(*map(np.concatenate, zip(empty, *tables, strict=True)))

    @property
    def row_count(self) -> int:
        return len(self.start)

    def select(self, rows: Array) -> CandidateTable:
        """Return the rows that an array of positions or a mask selects."""
        return CandidateTable(*[column[rows] for column in self])

    def offsets(self, index: Array) -> Array:
        """Return the offset of the element at `index` under each candidate."""
        inner_offsets, outer_digits = _split_index(self.block_dims, self.block_sizes, index)
        return np.asarray(self.start + inner_offsets + np.einsum("rd,rd->r", outer_digits, self.outer_strides))

    def rows_equivalent_to_first(self, shape: tuple[int, ...]) -> Array:
        """Return the rows that give every element the same offset as the first row does.

        An offset is a sum with one term for each dimension, so it is enough to vary one dimension at a time.
        """
        rows = np.arange(self.row_count)
        if not self.row_count:
            return rows
        preload("numpy.ma")
        table = self
        for dim, size in enumerate(shape):
            sizes_along_dim = np.where(table.block_dims == dim, table.block_sizes, 1)
            block_boundaries = np.unique(sizes_along_dim[:, ::-1].cumprod(1))
            index = np.zeros(len(shape), np.int64)
            for position in sorted({0, 1 % size, size - 1, *block_boundaries[block_boundaries < size].tolist()}):
                index[dim] = position
                offsets = table.offsets(index)
                is_same = offsets == offsets[0]
                if not is_same.all():
                    rows = rows[is_same]
                    table = table.select(is_same)
        return rows

    def simplest(self, count: int) -> CandidateTable:
        """Return up to `count` rows, simplest first: few blocks, usual sizes, no pitch, and dimensions in order."""
        rank = self.orders.shape[1]
        block_count = (self.block_sizes > 1).sum(1)
        unusual_block_count = (~np.isin(self.block_sizes, (1, *_USUAL_BLOCK_SIZES))).sum(1)
        has_pitch = self.pitched_dim >= 0
        descents = (np.diff(self.orders) < 0).sum(1)
        displaced_dims = (self.orders != np.arange(rank)).sum(1)
        complexity = block_count + 2 * unusual_block_count + 1.5 * has_pitch + descents / 8 + displaced_dims / 64
        pitch_depth = (self.orders == self.pitched_dim[:, None]) @ np.arange(1, rank + 1)
        # `lexsort` takes its primary key last. Ties go by the order of the dimensions, and then by the pitch's depth.
        return self.select(np.lexsort((pitch_depth, *self.orders.T[::-1], complexity))[:count])

    def layout(self, row: int, shape: tuple[int, ...], dtype: DType) -> tuple[Layout, str]:
        """Return a row's layout, and a description of its pitch, which is empty if it has no pitch."""
        blocks = zip(self.block_dims[row].tolist(), self.block_sizes[row].tolist(), strict=True)
        tag = Tag(tuple(self.orders[row].tolist()), tuple((dim, size) for dim, size in blocks if size > 1))
        pitched_dim = int(self.pitched_dim[row])
        if pitched_dim < 0:
            return Layout(shape, str(tag), dtype=dtype), ""
        pitch_bytes = int(self.outer_strides[row, pitched_dim]) * dtype.bits // 8
        layout = Layout(shape, str(tag), dtype=dtype, pitch={pitched_dim: pitch_bytes})
        return layout, f"{tag} with a pitch of {pitch_bytes} bytes on dim {pitched_dim}"


def _split_index(block_dims: Array, block_sizes: Array, index: Array) -> tuple[Array, Array]:
    """Return, for each blocking, an element's offset within the inner blocks and the outer digits of its index."""
    rows = np.arange(len(block_dims))
    outer_digits = np.tile(index, (len(rows), 1))
    inner_offsets = np.zeros_like(rows)
    stride = 1
    for dims, sizes in zip(block_dims.T[::-1], block_sizes.T[::-1], strict=True):  # Fastest block first.
        quotients, digits = np.divmod(outer_digits[rows, dims], sizes)
        outer_digits[rows, dims] = quotients
        inner_offsets = inner_offsets + digits * stride
        stride = stride * sizes
    return inner_offsets, outer_digits


class _Blockings(NamedTuple):
    """Ways to block one shape, with one row for each. The blocks are in the same form as in `CandidateTable`."""

    block_dims: Array  # [row, 3]
    block_sizes: Array  # [row, 3]
    outer_sizes: Array  # [row, dim]: the number of values of each dimension's outer digit.
    inner_slots: Array  # [row]: the product of the block sizes.
    padded_slots: Array  # [row]: the size of the padded tensor.

    def select(self, rows: Array) -> _Blockings:
        return _Blockings(*[column[rows] for column in self])


class ProbeFilter(NamedTuple):
    """The probes with which the data rule out candidates."""

    probes: Array  # [probe, dim]
    agrees: Callable[[Array, Array], Array]  # Takes offsets and an index. Says which offsets hold the index's value.


class CandidateGrid(NamedTuple):
    """Every combination of some orders with some blockings. Each combination is a cell."""

    orders: Array  # [order, position]: the dimensions, slowest first.
    pitch_depth: int  # The pitch is on the last of the first `pitch_depth` dimensions of each order. 0 means no pitch.
    blockings: _Blockings
    pitch: Array  # [blocking], in slots.
    start: Array  # [blocking]: the number of slots before the layout.
    split_index: Callable[[tuple[int, ...]], tuple[Array, Array]]  # A cached `_split_index`, shared between grids.
    split_rows: Array  # [blocking]: the row of each blocking in the results of `split_index`.

    @property
    def cell_count(self) -> int:
        return len(self.orders) * len(self.start)

    def offsets(self, index: Array, slots: int) -> Array:
        """Return an element's offset in a dump of `slots` under every candidate, as [order, blocking]."""
        offset_type = np.int32 if slots < 2**31 else np.int64
        all_inner_offsets, all_outer_digits = self.split_index(tuple(index.tolist()))
        outer_digits = np.ascontiguousarray(all_outer_digits.take(self.split_rows, 0).T, offset_type)  # [dim, blocking]
        outer_sizes = np.ascontiguousarray(self.blockings.outer_sizes.T, offset_type)  # [dim, blocking]
        offsets = (self.start + all_inner_offsets.take(self.split_rows, 0)).astype(offset_type)

        # The dimensions outside the pitch count steps of the pitch, and those inside it count steps of a whole block.
        outside, inside = np.hsplit(self.orders, [self.pitch_depth])
        for orders, step_slots in ((outside, self.pitch), (inside, self.blockings.inner_slots)):
            if orders.size:
                steps = outer_digits[orders[:, 0]]
                for dims in orders.T[1:]:
                    steps *= outer_sizes[dims]
                    steps += outer_digits[dims]
                offsets = offsets + steps * step_slots.astype(offset_type)
        return np.asarray(offsets)

    def filtered(self, probe_filter: ProbeFilter, slots: int) -> CandidateTable:
        """Apply probes for as long as a probe costs less than the rows that it may save, and return the survivors."""
        survives = np.ones(self.cell_count, bool)
        for index in probe_filter.probes:
            removable_rows = np.count_nonzero(survives) - _CELLS_PER_ROW_COST  # A few rows are not worth a probe.
            if removable_rows * _CELLS_PER_ROW_COST < self.cell_count:
                break
            survives &= probe_filter.agrees(self.offsets(index, slots).reshape(-1), index)
        return self.to_table(np.flatnonzero(survives))

    def to_table(self, cells: Array) -> CandidateTable:
        """Return a table of the candidates at these flat positions in the grid."""
        order_rows, blocking_rows = np.divmod(cells, len(self.start))
        orders = self.orders[order_rows]
        blockings = self.blockings.select(blocking_rows)
        rows = np.arange(len(cells))
        outer_strides = np.empty(orders.shape, np.int64)
        stride = blockings.inner_slots
        for position in reversed(range(orders.shape[1])):
            if position == self.pitch_depth - 1:
                stride = self.pitch[blocking_rows]
            dims = orders[:, position]
            outer_strides[rows, dims] = stride
            stride = stride * blockings.outer_sizes[rows, dims]
        pitched_dim = orders[:, self.pitch_depth - 1] if self.pitch_depth else np.full(len(cells), -1, np.int8)
        return CandidateTable(
            blockings.block_dims, blockings.block_sizes, outer_strides, orders, pitched_dim, self.start[blocking_rows]
        )


def filtered_tables(
    shape: tuple[int, ...], slots: int, slots_per_byte: int, fit: LengthFit, probe_filter: ProbeFilter
) -> Iterator[CandidateTable]:
    """Yield the candidates for a dump of `slots` in batches, without most of those that the probes rule out."""
    batch: list[CandidateTable] = []
    batch_rows = 0
    for grid in grids(shape, slots, slots_per_byte, fit):
        table = grid.filtered(probe_filter, slots)
        batch.append(table)
        batch_rows += table.row_count
        if batch_rows > _MAX_TABLE_ROWS:
            yield CandidateTable.concatenate(batch, len(shape))
            batch = []
            batch_rows = 0
    if batch:
        yield CandidateTable.concatenate(batch, len(shape))


def grids(
    shape: tuple[int, ...], slots: int, slots_per_byte: int, fit: LengthFit, *, usual_only: bool = False
) -> Iterator[CandidateGrid]:
    """Yield every candidate for a dump of `slots`. With two slots to a byte, an exact fit may leave the last unused.

    `usual_only` leaves out blocks whose size is not a power of two, which make up most of the candidates.
    """
    blockings = _all_blockings(shape)
    max_padded_slots = slots if fit == "exact" else slots - slots_per_byte
    is_possible = blockings.padded_slots <= max_padded_slots
    if usual_only:
        is_possible &= np.isin(blockings.block_sizes, (1, *_USUAL_BLOCK_SIZES)).all(1)
    blockings = blockings.select(is_possible)

    @functools.cache
    def split_index(index: tuple[int, ...]) -> tuple[Array, Array]:
        return _split_index(blockings.block_dims, blockings.block_sizes, np.array(index))

    @functools.cache
    def solve_pitch(outside_dims: frozenset[int]) -> tuple[Array, Array]:
        return _solve_pitch(blockings, outside_dims, slots, slots_per_byte)

    for (outside_dims, pitched_dim), orders in _orders_by_pitch(shape).items():
        if not outside_dims:
            surplus_limit = slots_per_byte if fit == "exact" else np.maximum(blockings.padded_slots, SURPLUS_ALLOWANCE)
            rows = np.flatnonzero(slots - blockings.padded_slots < surplus_limit)
            pitch = np.zeros_like(rows)
        elif fit == "exact":
            rows, pitch = solve_pitch(outside_dims)
            # A pitch on an outer digit of size 1 would only repeat a candidate with the pitch on a slower dimension.
            is_distinct = blockings.outer_sizes[rows, pitched_dim] > 1
            rows = rows[is_distinct]
            pitch = pitch[is_distinct]
        else:
            continue
        if not len(rows):
            continue
        selected = blockings.select(rows)
        start = np.zeros_like(rows)
        if fit == "leading":
            start = (slots - selected.padded_slots) // slots_per_byte * slots_per_byte
        grid_count = ceil_div(len(orders) * len(rows), _MAX_GRID_CELLS)
        for grid_orders in np.array_split(orders, grid_count):
            yield CandidateGrid(grid_orders, len(outside_dims), selected, pitch, start, split_index, split_rows=rows)


def _solve_pitch(
    blockings: _Blockings, outside_dims: frozenset[int], slots: int, slots_per_byte: int
) -> tuple[Array, Array]:
    """Find the blockings that fill `slots` exactly with a pitch on the fastest of `outside_dims`.

    Return their rows and their pitches. A blocking may appear twice, since the last gap may be present or not.
    """
    step_counts = blockings.outer_sizes[:, list(outside_dims)].prod(1)
    slots_per_step = blockings.padded_slots // step_counts
    with_last_gap = np.divmod(slots, step_counts)
    without_last_gap = np.divmod(slots - slots_per_step, np.maximum(step_counts - 1, 1))
    pitch, remainder = np.concatenate([with_last_gap, without_last_gap], axis=1)
    rows = np.tile(np.arange(len(step_counts)), 2)
    leaves_gaps = (pitch > slots_per_step[rows]) & (step_counts[rows] > 1)
    is_valid = (remainder == 0) & leaves_gaps & (pitch % slots_per_byte == 0)
    return rows[is_valid], pitch[is_valid]


@functools.lru_cache(maxsize=4)
def _all_blockings(shape: tuple[int, ...]) -> _Blockings:
    """List the blockings with no block, with one, with two on different dimensions, and with three as in `4i16o4i`."""
    dims = range(len(shape))
    is_low_rank = len(shape) <= _MAX_RANK_FOR_ALL_BLOCKINGS
    sizes = _ALL_BLOCK_SIZES if is_low_rank else _USUAL_BLOCK_SIZES
    blocks = [(dim, size) for dim in dims for size in sizes]
    no_block = (0, 1)
    triples = [(no_block, no_block, no_block)]
    triples += [(no_block, no_block, block) for block in blocks]
    # Two adjacent blocks of the same dimension would be one larger block.
    triples += [(no_block, slow, fast) for slow in blocks for fast in blocks if slow[0] != fast[0]]
    if is_low_rank:
        triples += [
            ((split_dim, slow_size), (middle_dim, middle_size), (split_dim, fast_size))
            for split_dim, middle_dim in itertools.permutations(dims, 2)
            for slow_size, middle_size, fast_size in itertools.product((2, 4, 8, 16), (8, 16, 32, 64), (2, 4))
        ]
    block_dims, block_sizes = np.array(triples, np.int64).transpose(2, 0, 1)

    rows = np.arange(len(triples))
    block_shapes = np.ones((len(triples), len(shape)), np.int64)
    for level in range(3):
        block_shapes[rows, block_dims[:, level]] *= block_sizes[:, level]
    outer_sizes = -(-np.array(shape) // block_shapes)  # This division rounds up.
    inner_slots = block_sizes.prod(1)
    return _Blockings(block_dims, block_sizes, outer_sizes, inner_slots, outer_sizes.prod(1) * inner_slots)


@functools.lru_cache(maxsize=4)
def _orders_by_pitch(shape: tuple[int, ...]) -> dict[tuple[frozenset[int], int], Array]:
    """Group the orders by where a pitch could go, since the same blockings fit all the orders of a group.

    A key is the set of dimensions outside the pitch, and the fastest of them, which has the pitch. The key for no pitch
    is the empty set and -1.
    """
    groups: dict[tuple[frozenset[int], int], list[tuple[int, ...]]] = {}
    for order in _orders(shape):
        for pitch_depth, pitched_dim in enumerate((-1, *order)):
            groups.setdefault((frozenset(order[:pitch_depth]), pitched_dim), []).append(order)
    return {key: np.array(orders, np.int8) for key, orders in groups.items()}


def _orders(shape: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    """Yield the orders of the dimensions. A dimension of size 1 keeps its position, since moving it changes nothing."""
    movable_dims = [dim for dim, size in enumerate(shape) if size > 1]
    for permutation in itertools.islice(itertools.permutations(movable_dims), math.factorial(_MAX_PERMUTED_DIMS)):
        permuted = iter(permutation)
        yield tuple(next(permuted) if size > 1 else dim for dim, size in enumerate(shape))
