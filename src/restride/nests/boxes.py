"""Dividing a tensor into boxes, within each of which every operand moves by constant strides.

Take 20 channels that go from blocks of 8 to blocks of 16. Strides change at multiples of 8 and of 16, which gives two
*pieces* of that dimension:

    channels 0 to 15     2 x 8
    channels 16 to 19    4, and then 12 steps of padding

Blocks that do not nest, such as 24 and 16, repeat every 48 indices, and are cut wherever either operand has a boundary.
A box is the product of one piece of every dimension. If that would give very many small boxes, a dimension becomes a
single loop with a table of offsets instead.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

from restride.blocks import Dim, capacity, ceil_div, offset_in
from restride.layout import Layout
from restride.nests.loops import DST, Box, Loop
from restride.symbolic import is_tracing

_FEW_BOXES = 32  # Up to this many boxes, `boxes_of` uses no table.
_FEW_PIECES = 4  # Up to this many pieces of one dimension, `boxes_within` uses no table.
_LARGE_BOX = 1 << 18  # Moving this many elements takes about as long as planning a box.
_MAX_TABLE_LENGTH = 1 << 16

Digit = tuple[int, int]  # one loop over a dimension's indices: its count, and its step in indices
Piece = tuple[int, list[Digit]]  # a set of one dimension's indices: the first index, and loops from the innermost out


def boxes_of(operands: Sequence[Layout], *, pads: bool = True, tabulates: bool = True) -> Iterator[Box]:
    """Yield boxes that cover every element, and with `pads` also the destination's padding.

    Offsets count from each operand's element at index 0. Without `tabulates`, no loop has a table of offsets, however
    many boxes that takes.
    """
    dst = operands[DST]
    strides = [operand.strides for operand in operands]
    may_be_empty = is_tracing() and None not in strides  # The run-time scheduler skips an empty nest.
    if not may_be_empty and not dst.span:
        return
    if None not in strides:  # No operand has blocks, so each dimension is one loop.
        yield Box((0,) * len(operands), tuple(map(Loop, dst.shape, zip(*strides, strict=True))))
        return
    dims_by_axis = list(zip(*[operand.dim_blocks for operand in operands], strict=True))
    boxes_by_axis = []
    covered = []  # for each axis, the index up to which its boxes reach
    for dims, size in zip(dims_by_axis, dst.shape, strict=True):
        boxes, end = _dim_boxes_with_padding(dims, size) if pads else (_dim_boxes(dims, 0, size), size)
        boxes_by_axis.append(boxes)
        covered.append(end)
    if tabulates and math.prod(map(len, boxes_by_axis)) > _FEW_BOXES:
        max_boxes = max(_FEW_BOXES, dst.size // _LARGE_BOX)
        for axis in sorted(range(dst.ndim), key=lambda axis: -len(boxes_by_axis[axis])):
            has_too_many = math.prod(map(len, boxes_by_axis)) > max_boxes
            if has_too_many and len(boxes_by_axis[axis]) > 1 and dst.shape[axis] <= _MAX_TABLE_LENGTH:
                boxes_by_axis[axis] = [_tabulated(dims_by_axis[axis], dst.shape[axis])]
                covered[axis] = dst.shape[axis]
    yield from _product(boxes_by_axis, len(operands))
    if pads:
        yield from padding_boxes(dst, covered)


def boxes_within(shape: Sequence[int], operands: Sequence[Sequence[tuple[Dim, int]]]) -> Iterator[Box]:
    """Return boxes that cover a part of a tensor exactly once.

    For each dimension, an operand gives its blocks and the index at which the part starts. Offsets count from those
    indices. A dimension gets a table of offsets if the part starts inside a block and crosses the end of that block.
    """
    boxes_by_axis = []
    for size, dims_and_starts in zip(shape, zip(*operands, strict=True), strict=True):
        dims, starts = zip(*dims_and_starts, strict=True)
        straddles = any(
            start % period and start % period + size > period
            for dim, start in dims_and_starts
            for period in periods_of([dim])
        )
        boxes = [] if straddles else _dim_boxes(dims, 0, size)
        boxes_by_axis.append(boxes if 0 < len(boxes) <= _FEW_PIECES else [_tabulated(dims, size, starts)])
    return _product(boxes_by_axis, len(operands))


def padding_boxes(layout: Layout, starts: Sequence[int]) -> Iterator[Box]:
    """Yield boxes that cover each dimension from `starts` to its padded size. They overlap in the corners."""
    if not layout.is_padded:
        return
    whole = [_whole_dim(dim) for dim in layout.dim_blocks]
    for axis, dim in enumerate(layout.dim_blocks):
        padding = _dim_boxes([dim], starts[axis], capacity(dim))
        yield from _product([*whole[:axis], padding, *whole[axis + 1 :]], operand_count=1)


def disjoint_padding_boxes(layout: Layout) -> Iterator[Box]:
    """Yield boxes that cover the padding exactly once."""
    if not layout.is_padded:
        return
    earlier: list[list[Box]] = []  # the earlier dimensions, without their padding, which is already covered
    for axis, dim in enumerate(layout.dim_blocks):
        size = layout.shape[axis]
        padding = _dim_boxes([dim], size, capacity(dim))
        later = [_whole_dim(later_dim) for later_dim in layout.dim_blocks[axis + 1 :]]
        yield from _product([*earlier, padding, *later], operand_count=1)
        earlier.append(_dim_boxes([dim], 0, size))


def _whole_dim(dim: Dim) -> list[Box]:
    """Return the one box that covers a dimension and its padding."""
    return [Box((0,), tuple(Loop(size, (stride,)) for size, stride in dim))]


def _dim_boxes(dims: Sequence[Dim], start: int, stop: int) -> list[Box]:
    """Return boxes that cover a range of one dimension, given that dimension's blocks in each operand."""
    return [box_of(dims, piece) for piece in cut_at(start, stop, periods_of(dims))]


def periods_of(dims: Sequence[Dim]) -> list[int]:
    """Return the periods, longest first, at whose multiples some operand starts a new block of a dimension."""
    return sorted({capacity(dim[:level]) for dim in dims for level in range(1, len(dim))}, reverse=True)


def cut_at(start: int, stop: int, periods: Sequence[int]) -> Iterator[Piece]:
    """Cut a range of indices into pieces whose digits have constant strides in blocks of these periods.

    >>> list(cut_at(0, 20, [16, 8]))
    [(0, [(8, 1), (2, 8), (1, 16)]), (16, [(4, 1)])]
    """
    if start >= stop:
        return
    if not periods:
        yield start, [(stop - start, 1)]
        return
    # The pattern of blocks repeats every cycle, so all whole cycles share their pieces.
    cycle = math.lcm(*periods)
    cycles_start = ceil_div(start, cycle) * cycle
    cycles_stop = stop // cycle * cycle
    if cycles_start >= cycles_stop:
        yield from _cut_at_longest(start, stop, periods)
        return
    yield from _cut_at_longest(start, cycles_start, periods)
    for index, digits in _cut_at_longest(cycles_start, cycles_start + cycle, periods):
        yield index, [*digits, ((cycles_stop - cycles_start) // cycle, cycle)]
    yield from _cut_at_longest(cycles_stop, stop, periods)


def _cut_at_longest(start: int, stop: int, periods: Sequence[int]) -> Iterator[Piece]:
    """Cut a range at every multiple of the longest period, and cut each part by the remaining periods."""
    period = periods[0]
    while start < stop:
        end = min(start - start % period + period, stop)
        yield from cut_at(start, end, periods[1:])
        start = end


def box_of(dims: Sequence[Dim], piece: Piece) -> Box:
    """Convert a piece of one dimension to offsets and strides, given that dimension's blocks in each operand."""
    start, digits = piece
    origin = tuple([offset_in(dim, start) for dim in dims])
    loops = [
        Loop(count, tuple([offset_in(dim, start + step) - first for dim, first in zip(dims, origin, strict=True)]))
        for count, step in digits
        if count > 1
    ]
    return Box(origin, tuple(loops))


def _dim_boxes_with_padding(dims: Sequence[Dim], size: int) -> tuple[list[Box], int]:
    """Return boxes that cover one dimension's elements, and the index up to which they also cover its padding.

    Where possible, the outermost loop of the last piece runs on to the end of the destination's block. A cache line
    that holds both elements and padding is then written only once.
    """
    pieces = list(cut_at(0, size, periods_of(dims)))
    boxes = [box_of(dims, piece) for piece in pieces]
    dst = dims[DST]
    if capacity(dst) == size:
        return boxes, size

    # Find the level of the destination's blocks along which that loop moves.
    start, digits = pieces[-1]
    count, step = digits[-1]
    level = next(level for level in range(1, len(dst) + 1) if capacity(dst[:level]) > step)
    inner_capacity = capacity(dst[: level - 1])
    block_capacity = capacity(dst[:level])
    end = start - start % block_capacity + block_capacity
    stride = dst[level - 1].stride * (step // inner_capacity)

    has_whole_steps = step % inner_capacity == 0 and start + count * step == size and (end - size) % step == 0
    if end <= size or stride < 0 or not has_whole_steps:
        return boxes, size
    covers_every_index = math.prod(digit_count for digit_count, _ in digits) == size - start
    if not covers_every_index:
        return boxes, size

    origin, loops = boxes[-1]
    if count > 1:
        inner_loops = loops[:-1]
        strides = loops[-1].strides
    else:  # `box_of` has dropped this loop.
        inner_loops = loops
        strides = (stride, *[0] * (len(dims) - 1))
    boxes[-1] = Box(origin, (*inner_loops, Loop(count, strides, pad=(end - size) // step)))
    return boxes, end


def _tabulated(dims: Sequence[Dim], size: int, starts: Sequence[int] = ()) -> Box:
    """Return one dimension as a single loop with a table. Its nominal strides are those of its first step."""
    table = tuple(
        tuple(offset_in(dim, start + step) - offset_in(dim, start) for step in range(size))
        for dim, start in zip(dims, starts or [0] * len(dims), strict=True)
    )
    return Box((0,) * len(dims), (Loop(size, tuple(offsets[1] for offsets in table), table=table),))


def combined(parts: Sequence[Box], operand_count: int) -> Box:
    """Combine boxes of different dimensions into one, by adding their origins and nesting their loops."""
    origin = tuple(map(sum, zip((0,) * operand_count, *[part.origin for part in parts], strict=True)))
    return Box(origin, tuple([loop for part in parts for loop in part.loops]))


def _product(boxes_by_axis: Sequence[Sequence[Box]], operand_count: int) -> Iterator[Box]:
    """Yield every combination of one box from each dimension."""
    for parts in itertools.product(*boxes_by_axis):
        yield combined(parts, operand_count)
