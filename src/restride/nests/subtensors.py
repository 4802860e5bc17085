"""Cutting a tensor into subtensors: a range of indices along each dimension, small enough to stay in a cache.

Subtensors that differ only in where they start are planned once, and repeated by loops. Take a row of 100 elements in
groups of 8, and subtensors of 32:

    indices 0 to 31      three times, 32 apart
    indices 96 to 99     once: the short last group, which is a subtensor of its own

So all groups within one subtensor have the same shape. Where a group is too large for that, subtensors divide it.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from restride.blocks import Dim, capacity, ceil_div
from restride.ir.passes import Shape
from restride.layout import Layout
from restride.nests.boxes import Piece, box_of, cut_at, periods_of
from restride.nests.loops import Box, Loop

_LARGEST_FACTOR = 1 << 10  # The search for a factor stops here.


class Subtensor(NamedTuple):
    starts: Shape
    shape: Shape
    box: Box  # each operand's offset at the starts, and the loops that repeat the subtensor


def subtensors_of(
    shape: Shape, extents: Shape, groups: Shape, operands: Sequence[Sequence[Dim]]
) -> Iterator[Subtensor]:
    """Cover a tensor, given each operand's blocks. An extent is a multiple or a divisor of its group, or is whole."""
    by_dim = list(zip(*operands, strict=True))
    for strips in itertools.product(*map(_strips, shape, extents, groups, by_dim)):
        parts = [box_of(dims, piece) for dims, (_, piece) in zip(by_dim, strips, strict=True)]
        origin = tuple(map(sum, zip((0,) * len(operands), *[part.origin for part in parts], strict=True)))
        box = Box(origin, tuple([loop for part in parts for loop in part.loops]))
        yield Subtensor(tuple([start for _, (start, _) in strips]), tuple([length for length, _ in strips]), box)


def _strips(size: int, extent: int, group: int, dims: Sequence[Dim]) -> list[tuple[int, Piece]]:
    """Return one dimension's share of each subtensor: a length, and the indices at which it starts."""
    in_whole_groups = size - size % group if extent >= group else size
    if extent == size:
        bounds = (0, in_whole_groups, size)
        return [(stop - start, (start, [])) for start, stop in itertools.pairwise(bounds) if start < stop]
    count = in_whole_groups // extent
    periods = [period for period in periods_of(dims) if extent % period]
    if any(period % extent for period in periods):  # Each subtensor meets the blocks differently until both repeat.
        cycle = math.lcm(extent, *periods) // extent
        pieces = [(first, [(ceil_div(count - first, cycle), cycle)]) for first in range(min(cycle, count))]
    else:
        pieces = list(cut_at(0, count, [period // extent for period in periods]))
    whole = [(extent, (first * extent, [(n, step * extent) for n, step in digits])) for first, digits in pieces]
    rest = itertools.pairwise((count * extent, in_whole_groups, size))
    return whole + [(stop - start, (start, [])) for start, stop in rest if start < stop]


def by_whole_bytes(box: Box, operand: int) -> list[Box]:
    """Split a box until each loop moves a 4-bit operand by an even number of elements."""
    loop = next((loop for loop in box.loops if loop.strides[operand] % 2), None)
    if loop is None:
        return [box]
    doubled = tuple([2 * stride for stride in loop.strides])
    halves = [Box(box.at(loop, odd), box.replacing(loop, Loop((loop.size + 1 - odd) // 2, doubled))) for odd in (0, 1)]
    return [part for half in halves for part in by_whole_bytes(half, operand)]


def grow_extents(
    extents: Shape,
    groups: Shape,
    layouts: Sequence[tuple[Layout, int]],
    max_elements: int,
    others: Sequence[Sequence[Dim]] = (),
) -> Shape:
    """Return larger extents, up to about `max_elements`. Each layout comes with the bytes of the run that it wants.

    Each step lengthens the run that is furthest from its goal. Extents fit the blocks of `others` too, where they can.
    """
    shape = layouts[0][0].shape
    operands = [*[layout.dim_blocks for layout, _ in layouts], *others]
    while extents != shape:
        runs = [(run_within(layout, extents), goal) for layout, goal in layouts]
        dim = min(runs, key=lambda run: run[0].nbytes / run[1])[0].dim
        if dim is None:
            dim = next(dim for dim, size in enumerate(shape) if extents[dim] < size)
        larger = _next_extent(extents[dim], groups[dim], shape[dim], periods_of([each[dim] for each in operands]))
        elements = math.prod(extents)
        if elements // extents[dim] * larger > 1.5 * max_elements and 16 * elements > max_elements:
            break
        extents = (*extents[:dim], larger, *extents[dim + 1 :])
    return extents


def chunk_of(layout: Layout, groups: Shape, max_elements: int) -> Shape:
    """Return a part of a group that lies close together in this layout, and divides every group that is not whole.

    It has at most `max_elements`, and is the whole group if no smaller part has more than one element.
    """
    chunk = [1] * layout.ndim
    for dim, level, size, _ in reversed(layout._storage_order):
        dim_blocks = layout.written_blocks[dim]
        is_outermost = level == len(dim_blocks) - 1
        wanted = groups[dim] if is_outermost else min(groups[dim], capacity(dim_blocks[:level]) * size)
        room = max_elements // (math.prod(chunk) // chunk[dim])
        if wanted <= chunk[dim]:
            continue
        if groups[dim] == layout.shape[dim]:
            chunk[dim] = wanted if wanted <= room else max(chunk[dim], 1 << room.bit_length() - 1)
        else:
            chunk[dim] = _largest_divisor(groups[dim], min(wanted, room))
    return tuple(chunk) if math.prod(chunk) > 1 else groups


def _largest_divisor(number: int, limit: int) -> int:
    return next(divisor for divisor in range(limit, 0, -1) if number % divisor == 0)


class ContiguousRun(NamedTuple):
    """The bytes of a subtensor that are neighbours in memory, apart from gaps."""

    nbytes: float  # infinite if the subtensor is the whole tensor
    dim: int | None  # the dimension that cuts the run short
    pitch: int  # the bytes from its start to where the next run may start


def run_within(layout: Layout, extents: Shape) -> ContiguousRun:
    steps = 1
    bits = layout.dtype.bits
    for dim, level, size, stride in reversed(layout._storage_order):
        below = capacity(layout.written_blocks[dim][:level])
        if stride and extents[dim] < min(layout.shape[dim], below * size):
            return ContiguousRun(steps * ceil_div(extents[dim], below) * bits / 8, dim, size * abs(stride) * bits // 8)
        steps *= size if stride else 1
    return ContiguousRun(math.inf, None, 0)


def _next_extent(extent: int, group: int, size: int, periods: Sequence[int]) -> int:
    """Return a small multiple of the extent, on the way to the end of the group or of the next block."""
    is_within_group = extent < group < size
    bounds = [group] if is_within_group else [period for period in periods[::-1] if extent % period]
    wanted = math.lcm(extent, bounds[0]) // extent if bounds else 2
    factor = next((factor for factor in range(2, _LARGEST_FACTOR) if wanted % factor == 0), wanted)
    larger = extent * (factor if is_within_group or factor <= 8 else 2)
    return size if 1.5 * larger > size and not is_within_group else larger
