"""Dividing a tensor into subtensors, each a range of indices along every dimension and small enough for a cache.

Subtensors that differ only in where they start are planned once, and repeated by loops. Take a row of 100 elements in
groups of 8, and subtensors of 32:

    indices 0 to 31      three times, 32 apart
    indices 96 to 99     once: the short last group, which is a subtensor of its own

All groups within one subtensor therefore have the same shape. A group that is too large is divided among subtensors.
The shape of a full-sized subtensor is called its *extents*.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from restride.blocks import Dim, capacity, ceil_div
from restride.ir.passes import Shape
from restride.layout import Layout
from restride.nests.boxes import Piece, box_of, combined, cut_at, periods_of
from restride.nests.loops import Box, Loop

_MAX_FACTOR = 1 << 10  # The search for a factor stops here.


class Subtensor(NamedTuple):
    starts: Shape
    shape: Shape
    box: Box  # each operand's offset at the starts, and the loops that repeat the subtensor


def subtensors_of(
    shape: Shape, extents: Shape, groups: Shape, operands: Sequence[Sequence[Dim]]
) -> Iterator[Subtensor]:
    """Yield subtensors that cover a tensor, given each operand's blocks.

    Each extent must be a multiple of its group, a divisor of its group, or the whole dimension.
    """
    dims_by_axis = list(zip(*operands, strict=True))
    for ranges in itertools.product(*map(_ranges, shape, extents, groups, dims_by_axis)):
        parts = [box_of(dims, piece) for dims, (_, piece) in zip(dims_by_axis, ranges, strict=True)]
        starts = tuple([start for _, (start, _) in ranges])
        lengths = tuple([length for length, _ in ranges])
        yield Subtensor(starts, lengths, combined(parts, len(operands)))


def _ranges(size: int, extent: int, group: int, dims: Sequence[Dim]) -> list[tuple[int, Piece]]:
    """Divide one dimension into ranges. Return each kind of range as its length, and the indices at which it starts."""
    end_of_whole_groups = size - size % group if extent >= group else size
    if extent == size:
        return _single_ranges((0, end_of_whole_groups, size))
    count = end_of_whole_groups // extent
    periods = [period for period in periods_of(dims) if extent % period]
    # These pieces count whole extents.
    if any(period % extent for period in periods):
        # Successive ranges meet the blocks differently, until the extent and the blocks repeat together.
        cycle = math.lcm(extent, *periods) // extent
        pieces = [(first, [(ceil_div(count - first, cycle), cycle)]) for first in range(min(cycle, count))]
    else:
        pieces = list(cut_at(0, count, [period // extent for period in periods]))
    full_sized = [(extent, (first * extent, [(n, step * extent) for n, step in digits])) for first, digits in pieces]
    return full_sized + _single_ranges((count * extent, end_of_whole_groups, size))


def _single_ranges(bounds: Sequence[int]) -> list[tuple[int, Piece]]:
    """Return the non-empty ranges between consecutive bounds. None of them repeats."""
    return [(stop - start, (start, [])) for start, stop in itertools.pairwise(bounds) if start < stop]


def by_whole_bytes(box: Box, operand: int) -> list[Box]:
    """Split a box until each loop moves a 4-bit operand by an even number of elements."""
    loop = next((loop for loop in box.loops if loop.strides[operand] % 2), None)
    if loop is None:
        return [box]
    doubled_strides = tuple([2 * stride for stride in loop.strides])
    even_steps = Box(box.origin, box.replacing(loop, Loop((loop.size + 1) // 2, doubled_strides)))
    odd_steps = Box(box.at(loop, 1), box.replacing(loop, Loop(loop.size // 2, doubled_strides)))
    return by_whole_bytes(even_steps, operand) + by_whole_bytes(odd_steps, operand)


def grow_extents(
    extents: Shape,
    groups: Shape,
    layouts: Sequence[tuple[Layout, int]],
    max_elements: int,
    others: Sequence[Sequence[Dim]] = (),
) -> Shape:
    """Enlarge a subtensor's extents until it has about `max_elements`.

    Each layout comes with a goal for the bytes of its contiguous run, and each step lengthens the run that is furthest
    from its goal. Where possible, the extents also fit the blocks of the `others`.
    """
    shape = layouts[0][0].shape
    if 2 * math.prod(shape) <= 3 * max_elements:  # The steps below would get here too, but leave many guards.
        return shape
    operands = [*[layout.dim_blocks for layout, _ in layouts], *others]
    common_goal = math.lcm(*[goal for _, goal in layouts])
    while extents != shape:
        runs_and_goals = [(run_within(layout, extents), goal) for layout, goal in layouts]
        shortest_run, _ = min(runs_and_goals, key=lambda pair: pair[0].bits * (common_goal // pair[1]))
        dim = shortest_run.dim
        if dim is None:
            dim = next(dim for dim, size in enumerate(shape) if extents[dim] < size)
        larger = _next_extent(extents[dim], groups[dim], shape[dim], periods_of([dims[dim] for dims in operands]))
        elements = math.prod(extents)
        would_overshoot = elements // extents[dim] * larger > 1.5 * max_elements
        is_tiny = 16 * elements <= max_elements
        if would_overshoot and not is_tiny:
            break
        extents = (*extents[:dim], larger, *extents[dim + 1 :])
    return extents


def _next_extent(extent: int, group: int, size: int, periods: Sequence[int]) -> int:
    """Return a small multiple of the extent, as a step towards a whole group or else a whole block.

    The result is the whole dimension if that is not much larger.
    """
    is_within_group = extent < group < size
    boundaries = [group] if is_within_group else [period for period in periods[::-1] if extent % period]
    needed = math.lcm(extent, boundaries[0]) // extent if boundaries else 2
    factor = next((factor for factor in range(2, _MAX_FACTOR) if needed % factor == 0), needed)
    if is_within_group:  # The extent must go on dividing the group.
        return extent * factor
    larger = extent * (factor if factor <= 8 else 2)
    return size if 3 * larger > 2 * size else larger


def chunk_of(layout: Layout, groups: Shape, max_elements: int) -> Shape:
    """Return the shape of a chunk of a group whose elements are close together in this layout.

    Along a dimension with several groups, the chunk divides the group. It has at most `max_elements`, except that the
    whole group is returned if no smaller chunk has more than one element.
    """
    chunk = [1] * layout.ndim
    for dim, level, size, _ in reversed(layout._storage_order):
        dim_blocks = layout.written_blocks[dim]
        is_outermost = level == len(dim_blocks) - 1
        wanted = groups[dim] if is_outermost else min(groups[dim], capacity(dim_blocks[:level]) * size)
        if wanted <= chunk[dim]:
            continue
        allowed = max_elements // (math.prod(chunk) // chunk[dim])
        if groups[dim] != layout.shape[dim]:
            chunk[dim] = _largest_divisor(groups[dim], min(wanted, allowed))
        elif wanted <= allowed:
            chunk[dim] = wanted
        else:
            power_of_two = 1 << (allowed.bit_length() - 1)
            chunk[dim] = max(chunk[dim], power_of_two)
    return tuple(chunk) if math.prod(chunk) > 1 else groups


def _largest_divisor(number: int, limit: int) -> int:
    return next(divisor for divisor in range(limit, 0, -1) if number % divisor == 0)


class ContiguousRun(NamedTuple):
    """The longest part of a subtensor that is contiguous in memory, ignoring the layout's gaps."""

    bits: float  # infinite if the subtensor is the whole tensor
    dim: int | None  # the dimension whose extent ends the run
    pitch: int  # the bytes from the start of the run to where the next run may start


def run_within(layout: Layout, extents: Shape) -> ContiguousRun:
    """Return the contiguous run that a subtensor with these extents has in a layout."""
    inner_elements = 1
    bits = layout.dtype.bits
    for dim, level, size, stride in reversed(layout._storage_order):
        if not stride:
            continue
        indices_per_step = capacity(layout.written_blocks[dim][:level])
        if extents[dim] < min(layout.shape[dim], indices_per_step * size):
            elements = inner_elements * ceil_div(extents[dim], indices_per_step)
            return ContiguousRun(bits=elements * bits, dim=dim, pitch=size * abs(stride) * bits // 8)
        inner_elements *= size
    return ContiguousRun(bits=math.inf, dim=None, pitch=0)
