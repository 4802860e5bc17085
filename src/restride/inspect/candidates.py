"""The layouts that `guess` considers, many at a time.

A candidate is a blocking (up to three inner blocks), an order of the dims, and perhaps a pitch on one of them. There
are millions, but the dump's length leaves few: it must equal the padded size, or else it fixes the pitch, which must
come out whole. A first few probes of the data sift those, as a grid of orders by blockings. What is left becomes the
rows of a table, so that each further probe tests them all.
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

Ending = Literal["exact", "trailing", "leading"]  # the layout fills the dump, or has other bytes after or before it

MOST_PERMUTED = 7  # dims of a size above 1
_USUAL = (16, 8, 4, 32, 2, 64, 128, 256)
_SIZES = (*_USUAL, 3, 5, 6, 7, 9, 10, 11, 12, 13, 14, 15, 24, 48)
SPARE = 1 << 16  # slots that may surround a layout, however small it is: a page or a header
_MOST_ROWS = 1 << 18  # in one table
_MOST_CELLS = 1 << 16  # in one grid, which then stays in the cache
_FEW = 64  # a row of a table costs about as much as probing this many cells


class Table(NamedTuple):
    """One row for each candidate. Its inner blocks are padded in front to three, with blocks of size 1."""

    dims: Array  # [row, 3]
    sizes: Array  # [row, 3]
    strides: Array  # [row, dim], of each dim's highest digit
    orders: Array  # [row, dim]
    pitched: Array  # the dim that has a pitch, or -1
    start: Array  # the slots before the layout

    def select(self, rows: Array) -> Table:
        return Table(*[column[rows] for column in self])

    def offsets(self, index: Array) -> Array:
        within, highest = _digits(self.dims, self.sizes, index)
        return np.asarray(self.start + within + np.einsum("rd,rd->r", highest, self.strides))

    def alike(self, shape: tuple[int, ...]) -> Array:
        """The rows that put every element where the first does. Offsets add up dim by dim, so the axes decide."""
        table, rows = self, np.arange(len(self.start))
        for dim, size in enumerate(shape if len(rows) else ()):
            preload("numpy.ma")
            edges = np.unique(np.where(table.dims == dim, table.sizes, 1)[:, ::-1].cumprod(1))
            for step in sorted({0, 1 % size, size - 1, *edges[edges < size].tolist()}):
                offsets = table.offsets(step * (np.arange(len(shape)) == dim))
                if not (same := offsets == offsets[0]).all():
                    rows, table = rows[same], table.select(same)
        return rows

    def likeliest(self, most: int) -> Table:
        """Fewer blocks, usual sizes and dims in order come first."""
        blocks = (self.sizes > 1).sum(1) + 2 * (~np.isin(self.sizes, (1, *_USUAL))).sum(1)
        disorder = (np.diff(self.orders) < 0).sum(1) + (self.orders != np.arange(self.orders.shape[1])).sum(1) / 8
        depth = (self.orders == self.pitched[:, None]) @ np.arange(1, self.orders.shape[1] + 1)
        score = blocks + 1.5 * (self.pitched >= 0) + disorder / 8
        return self.select(np.lexsort((depth, *self.orders.T[::-1], score))[:most])

    def layout(self, row: int, shape: tuple[int, ...], dtype: DType) -> tuple[Layout, str]:
        """With the pitch in words, if it has one."""
        inner = zip(self.dims[row].tolist(), self.sizes[row].tolist(), strict=True)
        tag, dim = Tag(tuple(self.orders[row].tolist()), tuple(b for b in inner if b[1] > 1)), int(self.pitched[row])
        pitch = {dim: int(self.strides[row, dim]) * dtype.bits // 8} if dim >= 0 else None
        words = f"{tag} with a pitch of {pitch[dim]} bytes on dim {dim}" if pitch else ""
        return Layout(shape, str(tag), dtype=dtype, pitch=pitch), words


def _digits(dims: Array, sizes: Array, index: Array) -> tuple[Array, Array]:
    """Under each blocking: an element's offset within the inner blocks, and each dim's highest digit."""
    rows, rest = np.arange(len(dims)), np.tile(index, (len(dims), 1))
    within, stride = rows * 0, 1
    for dim, size in zip(dims.T[::-1], sizes.T[::-1], strict=True):
        rest[rows, dim], digit = np.divmod(rest[rows, dim], size)
        within, stride = within + digit * stride, stride * size
    return within, rest


def joined(tables: list[Table], rank: int) -> Table:
    none = Table(*[np.zeros((0, *row), np.int8) for row in ((3,), (3,), (rank,), (rank,), (), ())])
    return Table(*map(np.concatenate, zip(none, *tables, strict=True)))


@functools.lru_cache(maxsize=4)
def _blockings(shape: tuple[int, ...]) -> tuple[Array, Array, Array]:
    """The dims and sizes of each blocking's blocks, and the count of each dim's highest digit."""
    dims, none = range(len(shape)), (0, 1)
    sizes = _SIZES if len(shape) <= 5 else _USUAL
    ones = [(dim, size) for dim in dims for size in sizes]
    lists = [(none, none, none), *[(none, none, one) for one in ones]]
    lists += [(none, a, b) for a in ones for b in ones if a[0] != b[0]]  # on one dim, two are one larger block
    lists += [
        ((x, a), (y, b), (x, c))
        for x, y in itertools.permutations(dims, 2)
        for a, b, c in itertools.product((2, 4, 8, 16), (8, 16, 32, 64), (2, 4))
        if len(shape) <= 5
    ]
    table = np.array(lists, np.int64)
    blocks = np.ones((len(table), len(shape)), np.int64)
    for dim, size in table.transpose(1, 2, 0):
        blocks[np.arange(len(table)), dim] *= size
    return table[..., 0], table[..., 1], -(-np.array(shape) // blocks)


class Sieve(NamedTuple):
    """How the data refute a candidate."""

    probes: Array  # [probe, dim]: indices
    agree: Callable[[Array, Array], Array]  # whether each of some offsets holds the value of an index


class Grid(NamedTuple):
    """Some orders by some blockings. The first `depth` dims of each order are outside the pitch."""

    orders: Array  # [order, position]
    depth: int
    volumes: Array  # the slots in the inner blocks; this and the next six have a row for each blocking
    dims: Array
    sizes: Array
    counts: Array
    pitch: Array
    start: Array
    rows: Array  # of each blocking among all those that `digits` covers
    digits: Callable[[tuple[int, ...]], tuple[Array, Array]]  # `_digits` of an index, which all grids share

    def offsets(self, index: Array, slots: int) -> Array:
        """Return an element's offset in a dump of `slots` under every candidate, as [order, blocking]."""
        word = np.int32 if slots < 2**31 else np.int64
        within, highest = (each.take(self.rows, 0) for each in self.digits(tuple(index.tolist())))
        counts, highest = (np.ascontiguousarray(each.T, word) for each in (self.counts, highest))
        total = (self.start + within).astype(word)
        for part, unit in zip(np.hsplit(self.orders, [self.depth]), (self.pitch, self.volumes), strict=True):
            if part.size:
                steps = highest[part[:, 0]]
                for dims in part.T[1:]:
                    steps *= counts[dims]
                    steps += highest[dims]
                total = total + steps * unit.astype(word)
        return np.asarray(total)

    def sifted(self, sieve: Sieve, slots: int) -> Table:
        is_kept = np.ones(len(self.orders) * len(self.start), bool)
        for index in sieve.probes:
            if _FEW * (np.count_nonzero(is_kept) - _FEW) < is_kept.size:
                break
            is_kept &= sieve.agree(self.offsets(index, slots).reshape(-1), index)
        return self.table(np.flatnonzero(is_kept))

    def table(self, cells: Array) -> Table:
        """Make rows of the candidates at these flat positions in the grid."""
        which, rows = np.divmod(cells, len(self.start))
        orders, each = self.orders[which], np.arange(len(rows))
        strides, stride = np.empty(orders.shape, np.int64), self.volumes[rows]
        for position, dims in reversed(list(enumerate(orders.T, 1))):
            strides[each, dims] = stride = self.pitch[rows] if position == self.depth else stride
            stride = stride * self.counts[rows, dims]
        pitched = orders[:, self.depth - 1] if self.depth else np.full(len(rows), -1, np.int8)
        return Table(self.dims[rows], self.sizes[rows], strides, orders, pitched, self.start[rows])


def tables(shape: tuple[int, ...], slots: int, per_byte: int, ending: Ending, sieve: Sieve) -> Iterator[Table]:
    """The candidates for a dump of `slots`, less most of those that the sieve refutes."""
    batch, size = list[Table](), 0
    for grid in grids(shape, slots, per_byte, ending):
        batch.append(grid.sifted(sieve, slots))
        if (size := size + len(batch[-1].start)) > _MOST_ROWS:
            yield joined(batch, len(shape))
            batch, size = [], 0
    if batch:
        yield joined(batch, len(shape))


def grids(
    shape: tuple[int, ...], slots: int, per_byte: int, ending: Ending, *, usual_only: bool = False
) -> Iterator[Grid]:
    """Yield every candidate for a dump of `slots`. With `per_byte` 2, the last slot may be spare.

    `usual_only` leaves out blocks whose size is not a power of two, which make up most of the candidates.
    """
    dims, sizes, counts = _blockings(shape)
    padded = counts.prod(1) * sizes.prod(1)
    within = padded <= (slots if ending == "exact" else slots - per_byte)
    if usual_only:
        within &= np.isin(sizes, (1, *_USUAL)).all(1)
    dims, sizes, counts, padded = dims[within], sizes[within], counts[within], padded[within]

    @functools.cache
    def digits(index: tuple[int, ...]) -> tuple[Array, Array]:
        return _digits(dims, sizes, np.array(index))

    @functools.cache
    def fitting(outer: frozenset[int]) -> tuple[Array, Array]:
        """The blockings that fit with a pitch on the fastest of the dims `outer`, and that pitch."""
        if not outer:
            rows = np.flatnonzero(slots - padded < (per_byte if ending == "exact" else np.maximum(padded, SPARE)))
            return rows, rows * 0
        steps = counts[:, list(outer)].prod(1)
        inside = padded // steps
        whole, whole_rest = np.divmod(slots, steps)  # with the gap after the last step
        cut, cut_rest = np.divmod(slots - inside, np.maximum(steps - 1, 1))
        rows = np.tile(np.arange(len(steps)), 2)
        pitch, rest = np.concatenate([whole, cut]), np.concatenate([whole_rest, cut_rest])
        good = (rest == 0) & (pitch > inside[rows]) & (steps[rows] > 1) & (pitch % per_byte == 0)
        return rows[good], pitch[good]

    for (outer, pitched), orders in _orders_by_pitch(shape).items():
        if outer and ending != "exact":
            continue
        rows, pitch = fitting(outer)
        if outer:
            moving = counts[rows, pitched] > 1  # otherwise it is a pitch on the dim before
            rows, pitch = rows[moving], pitch[moving]
        if len(rows):
            start = (slots - padded[rows]) // per_byte * per_byte * (ending == "leading")
            for some in np.array_split(orders, ceil_div(len(orders) * len(rows), _MOST_CELLS)):
                yield Grid(
                    some,
                    len(outer),
                    sizes[rows].prod(1),
                    dims[rows],
                    sizes[rows],
                    counts[rows],
                    pitch,
                    start,
                    rows,
                    digits,
                )


@functools.lru_cache(maxsize=4)
def _orders_by_pitch(shape: tuple[int, ...]) -> dict[tuple[frozenset[int], int], Array]:
    """For each set of outer dims and the fastest of them, the orders that start so. The same blockings fit them all."""
    found = dict[tuple[frozenset[int], int], list[tuple[int, ...]]]()
    for order in _orders(shape):
        for depth, pitched in enumerate((-1, *order)):
            found.setdefault((frozenset(order[:depth]), pitched), []).append(order)
    return {key: np.array(orders, np.int8) for key, orders in found.items()}


def _orders(shape: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    """A dim of size 1 has a highest digit of size 1, which may as well stay in its place."""
    free = [dim for dim, size in enumerate(shape) if size > 1]
    for permutation in itertools.islice(itertools.permutations(free), math.factorial(MOST_PERMUTED)):
        placed = iter(permutation)
        yield tuple(next(placed) if size > 1 else dim for dim, size in enumerate(shape))
