"""Cutting a tensor into windows: a range of indices along each dim, small enough for the work on it to stay in a cache.

Windows that are alike in every operand, but for where they start, are planned once and repeated by loops. Take a row of
100 elements in groups of 8, and windows of 32:

    indices 0 to 31      three times, 32 apart
    indices 96 to 99     once: the short last group, which has a window to itself

So all groups within one window have the same shape. Where a group is too large for a window, windows divide it.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from restride.blocks import Dim, capacity, ceil_div
from restride.layout import Layout
from restride.nests.boxes import Piece, box_of, cut_at, places_of
from restride.nests.loops import Box, Loop

Shape = tuple[int, ...]

_LARGEST_FACTOR = 1 << 10  # that is looked for


class Window(NamedTuple):
    starts: Shape
    shape: Shape
    box: Box  # each operand's offset at the starts, and the loops that repeat the window


def windows_of(shape: Shape, extents: Shape, groups: Shape, operands: Sequence[Sequence[Dim]]) -> Iterator[Window]:
    """Each extent is a multiple of its dim's group, a divisor of it, or the whole dim. Operands are their blocks."""
    by_dim = list(zip(*operands, strict=True))
    for strips in itertools.product(*map(_strips, shape, extents, groups, by_dim)):
        parts = [box_of(dims, piece) for dims, (_, piece) in zip(by_dim, strips, strict=True)]
        origin = tuple(map(sum, zip((0,) * len(operands), *[part.origin for part in parts], strict=True)))
        box = Box(origin, tuple([loop for part in parts for loop in part.loops]))
        yield Window(tuple([start for _, (start, _) in strips]), tuple([length for length, _ in strips]), box)


def _strips(size: int, extent: int, group: int, dims: Sequence[Dim]) -> list[tuple[int, Piece]]:
    """One dim's share of each window: a length, and the indices at which it starts."""
    in_groups = size - size % group if extent >= group else size
    count, places = in_groups // extent, [place for place in places_of(dims) if extent % place]
    if any(place % extent for place in places):  # windows meet the blocks anew, until both have gone round
        period = math.lcm(extent, *places) // extent
        found = [(first, [(ceil_div(count - first, period), period)]) for first in range(min(period, count))]
    else:
        found = list(cut_at(0, count, [place // extent for place in places]))
    whole = [(extent, (first * extent, [(n, step * extent) for n, step in digits])) for first, digits in found]
    rest = itertools.pairwise((count * extent, in_groups, size))
    return whole + [(stop - start, (start, [])) for start, stop in rest if start < stop]


def by_whole_bytes(box: Box, operand: int) -> list[Box]:
    """For an operand of 4 bits: the same steps, in boxes whose loops all move it by an even number of elements."""
    loop = next((loop for loop in box.loops if loop.strides[operand] % 2), None)
    if loop is None:
        return [box]
    doubled = tuple([2 * stride for stride in loop.strides])
    halves = [Box(box.at(loop, odd), box.replacing(loop, Loop((loop.size + 1 - odd) // 2, doubled))) for odd in (0, 1)]
    return [part for half in halves for part in by_whole_bytes(half, operand)]


def grown(
    extents: Shape,
    groups: Shape,
    layouts: Sequence[tuple[Layout, int]],
    most: int,
    others: Sequence[Sequence[Dim]] = (),
) -> Shape:
    """Larger extents, up to about `most` elements. Each layout comes with the run of bytes that it would like.

    Each step lengthens the run that is furthest from that. Extents fit the blocks of `others` too, where they can.
    """
    shape, operands = layouts[0][0].shape, [*[layout.dim_blocks for layout, _ in layouts], *others]
    while extents != shape:
        runs = [(nbytes / goal, dim) for layout, goal in layouts for nbytes, dim, _ in [run_within(layout, extents)]]
        dim = min(runs, key=lambda run: run[0])[1]
        if dim is None:
            dim = next(dim for dim, size in enumerate(shape) if extents[dim] < size)
        larger = _next_extent(extents[dim], groups[dim], shape[dim], places_of([each[dim] for each in operands]))
        have = math.prod(extents)
        if have // extents[dim] * larger > 1.5 * most and 16 * have > most:
            break
        extents = (*extents[:dim], larger, *extents[dim + 1 :])
    return extents


class Run(NamedTuple):
    """Of a window's neighbouring bytes, holes aside."""

    nbytes: float  # infinite if the window is all of the tensor
    dim: int | None  # that cuts it short
    pitch: int  # bytes to where the next one may start


def run_within(layout: Layout, extents: Shape) -> Run:
    steps, bits = 1, layout.dtype.bits
    for dim, level, size, stride in reversed(layout._storage_order):
        below = capacity(layout.written_blocks[dim][:level])
        if stride and extents[dim] < min(layout.shape[dim], below * size):
            return Run(steps * ceil_div(extents[dim], below) * bits / 8, dim, size * abs(stride) * bits // 8)
        steps *= size if stride else 1
    return Run(math.inf, None, 0)


def _next_extent(extent: int, group: int, size: int, places: Sequence[int]) -> int:
    """A small multiple, on the way to the end of the group or of the next block."""
    bounds = [group] if extent < group < size else [place for place in places[::-1] if extent % place]
    wanted = math.lcm(extent, bounds[0]) // extent if bounds else 2
    factor = next((factor for factor in range(2, _LARGEST_FACTOR) if wanted % factor == 0), wanted)
    larger = extent * (factor if extent < group < size or factor <= 8 else 2)
    return size if 1.5 * larger > size and not extent < group < size else larger
