"""Cutting a tensor into boxes, within each of which every operand moves by fixed strides.

Take 20 channels, going from blocks of 8 to blocks of 16. Strides change at multiples of 8 and of 16, so:

    channels 0 to 15     2 x 8
    channels 16 to 19    4, and then 12 steps of padding

Blocks that do not nest, such as 24 and 16, repeat every 48 indices, and are cut wherever either side has a boundary.
A box is one piece of every dim. Where that would make a great many small boxes, a dim's offsets are listed instead.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

from restride.blocks import Dim, capacity, ceil_div, offset_in
from restride.layout import Layout
from restride.nests.loops import DST, Box, Loop

_FEW_BOXES = 32
_FEW_PARTS = 4  # of one dim
_LARGE_BOX = 1 << 18  # elements: moving them takes about as long as planning a box
_LONGEST_TABLE = 1 << 16

Digit = tuple[int, int]  # a count, and the distance in indices between its steps
Piece = tuple[int, list[Digit]]  # a first index, and digits from the lowest up


def boxes_of(operands: Sequence[Layout], *, pads: bool = True) -> Iterator[Box]:
    """Cover every element, and if `pads` the destination's padding. Offsets count from each operand's own."""
    dst = operands[DST]
    if not dst.span:
        return
    if None not in (strides := [operand.strides for operand in operands]):  # each dim is one loop
        yield Box((0,) * len(operands), tuple(map(Loop, dst.shape, zip(*strides, strict=True))))
        return
    dims = list(zip(*[operand.dim_blocks for operand in operands], strict=True))
    each_dim = zip(dims, dst.shape, strict=True)
    parts = [_element_parts(dim, size) if pads else (_parts(dim, 0, size), size) for dim, size in each_dim]
    covered = [end for _, end in parts]
    choices = [boxes for boxes, _ in parts]
    if math.prod(map(len, choices)) > _FEW_BOXES:
        for axis in sorted(range(dst.ndim), key=lambda axis: -len(choices[axis])):
            too_many = math.prod(map(len, choices)) > max(_FEW_BOXES, dst.size // _LARGE_BOX)
            if too_many and len(choices[axis]) > 1 and dst.shape[axis] <= _LONGEST_TABLE:
                choices[axis], covered[axis] = [_tabulated(dims[axis], dst.shape[axis])], dst.shape[axis]
    yield from _product(choices, len(operands))
    if pads:
        yield from padding_boxes(dst, covered)


def boxes_within(shape: Sequence[int], operands: Sequence[Sequence[tuple[Dim, int]]]) -> Iterator[Box]:
    """Boxes that cover a part of a tensor exactly once. Each operand has, for each dim, its blocks and a first index.

    Offsets count from those indices. A dim's are listed if it starts inside a block and runs past the end of it.
    """
    choices = []
    for size, each in zip(shape, zip(*operands, strict=True), strict=True):
        dims, starts = zip(*each, strict=True)
        is_even = all(
            not at % period or at % period + size <= period for dim, at in each for period in periods_of([dim])
        )
        parts = _parts(dims, 0, size) if is_even else []
        choices.append(parts if 0 < len(parts) <= _FEW_PARTS else [_tabulated(dims, size, starts)])
    return _product(choices, len(operands))


def padding_boxes(layout: Layout, starts: Sequence[int]) -> Iterator[Box]:
    """Boxes that cover each dim from `starts` to its padded size. Those of different dims meet in the corners."""
    if not layout.is_padded:
        return
    whole = list(map(_whole, layout.dim_blocks))
    for axis, dim in enumerate(layout.dim_blocks):
        yield from _product([*whole[:axis], _parts([dim], starts[axis], capacity(dim)), *whole[axis + 1 :]], 1)


def disjoint_padding_boxes(layout: Layout) -> Iterator[Box]:
    """Boxes that cover the padding exactly once."""
    done: list[list[Box]] = []
    for axis, dim in enumerate(layout.dim_blocks if layout.is_padded else ()):
        size = layout.shape[axis]
        yield from _product([*done, _parts([dim], size, capacity(dim)), *map(_whole, layout.dim_blocks[axis + 1 :])], 1)
        done.append(_parts([dim], 0, size))


def _whole(dim: Dim) -> list[Box]:
    return [Box((0,), tuple(Loop(size, (stride,)) for size, stride in dim))]


def _parts(dims: Sequence[Dim], start: int, stop: int) -> list[Box]:
    return [box_of(dims, piece) for piece in pieces(dims, start, stop)]


def pieces(dims: Sequence[Dim], start: int, stop: int) -> list[Piece]:
    """Cut a range of one dim's indices, given that dim's blocks in each operand."""
    return list(cut_at(start, stop, periods_of(dims)))


def periods_of(dims: Sequence[Dim]) -> list[int]:
    """The periods, longest first, at whose multiples some operand's stride changes."""
    return sorted({capacity(dim[:level]) for dim in dims for level in range(1, len(dim))}, reverse=True)


def cut_at(start: int, stop: int, periods: Sequence[int]) -> Iterator[Piece]:
    """Pieces within each of which no stride changes but from one digit to the next. See `periods_of`."""
    if start >= stop:
        return
    if not periods:
        yield start, [(stop - start, 1)]
        return
    common_period = math.lcm(*periods)
    first, last = ceil_div(start, common_period) * common_period, stop // common_period * common_period
    if first >= last:
        yield from _cut_at_each(start, stop, periods)
        return
    yield from _cut_at_each(start, first, periods)
    for index, digits in _cut_at_each(first, first + common_period, periods):
        yield index, [*digits, ((last - first) // common_period, common_period)]
    yield from _cut_at_each(last, stop, periods)


def _cut_at_each(start: int, stop: int, periods: Sequence[int]) -> Iterator[Piece]:
    period = periods[0]
    for low in range(start - start % period, stop, period):
        yield from cut_at(max(low, start), min(low + period, stop), periods[1:])


def box_of(dims: Sequence[Dim], piece: Piece) -> Box:
    start, digits = piece
    origin = tuple([offset_in(dim, start) for dim in dims])
    loops = [
        Loop(count, tuple([offset_in(dim, start + step) - at for dim, at in zip(dims, origin, strict=True)]))
        for count, step in digits
        if count > 1
    ]
    return Box(origin, tuple(loops))


def _element_parts(dims: Sequence[Dim], size: int) -> tuple[list[Box], int]:
    """One dim's share of each box, and the index up to which those cover it.

    The last piece runs on to the end of the destination's block, so that a line is written once, padding and all.
    """
    cut = pieces(dims, 0, size)
    parts, dst = [box_of(dims, piece) for piece in cut], dims[DST]
    if capacity(dst) == size:
        return parts, size
    start, digits = cut[-1]
    count, step = digits[-1]
    level = next(level for level in range(1, len(dst) + 1) if capacity(dst[:level]) > step)
    below, block = capacity(dst[: level - 1]), capacity(dst[:level])
    end = start - start % block + block
    stride = dst[level - 1].stride * (step // below)
    whole_steps = step % below == 0 and start + count * step == size and (end - size) % step == 0
    if end <= size or stride < 0 or not whole_steps or math.prod(n for n, _ in digits) != size - start:
        return parts, size
    origin, loops = parts[-1]
    inner, strides = (loops[:-1], loops[-1].strides) if count > 1 else (loops, (stride, *[0] * (len(dims) - 1)))
    parts[-1] = Box(origin, (*inner, Loop(count, strides, (end - size) // step)))
    return parts, end


def _tabulated(dims: Sequence[Dim], size: int, starts: Sequence[int] = ()) -> Box:
    each = zip(dims, starts or [0] * len(dims), strict=True)
    table = tuple(tuple(offset_in(dim, at + step) - offset_in(dim, at) for step in range(size)) for dim, at in each)
    return Box((0,) * len(dims), (Loop(size, tuple(offsets[1] for offsets in table), 0, table),))


def _product(choices: Sequence[Sequence[Box]], operands: int) -> Iterator[Box]:
    for parts in itertools.product(*choices):
        origin = tuple(map(sum, zip((0,) * operands, *[part.origin for part in parts], strict=True)))
        yield Box(origin, tuple([loop for part in parts for loop in part.loops]))
