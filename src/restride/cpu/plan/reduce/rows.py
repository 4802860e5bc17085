"""The groups of a view, seen as rows.

The row kernel treats each group as a row, and numbers its elements. All operands must use one numbering, which follows
the leading operand's memory. An operand's blocks then fall into two sets. Take a 4 x 6 matrix in groups of 2 x 3:

    row-major blocks     (4,6), (6,1)
    within a row         (3,1) (2,6)          from an element's number to its offset
    between rows         (2,12), (2,3)        from a group's index to its offset

The blocks that lead from an element's number to its offset are called the row's **digits**.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from restride.blocks import Block, Dim, capacity, ceil_div, dense_strides, normalized
from restride.cpu.plan.map.views import View
from restride.ir.passes import Shape
from restride.nests.boxes import boxes_within, periods_of
from restride.nests.loops import DST, SRC, simplified


class Rows(NamedTuple):
    within: Sequence[Dim]  # for each dimension, the blocks of an element's index in its group
    between: Sequence[tuple[Dim, int]]  # for each dimension, the blocks of a group's index, and the first index


def rows_of(view: View, groups: Shape) -> Rows | None:
    """Split the blocks of a view at the edges of its groups, or return None if the groups cut across blocks."""
    within: list[Dim] = []
    between = []
    for size, group, (blocks, start) in zip(view.shape, groups, view.dims, strict=True):
        if group == 1:
            within.append(())
            between.append((blocks, start))
            continue
        parts = _one_group(blocks, start, size) if size == group else _split(blocks, start, group)
        if parts is None:
            return None
        within.append(parts[0])
        between.append((parts[1], start // group if parts[1] else 0))
    return Rows(within, between)


def _one_group(blocks: Dim, start: int, size: int) -> tuple[Dim, Dim] | None:
    """Return the blocks within and between groups, for a dimension that one group spans. See `rows_of` for None."""
    if any(start % period and start % period + size > period for period in periods_of([blocks])):
        return None
    within = []
    remaining = size
    for level, block in enumerate(blocks, 1):
        if level == len(blocks) or remaining <= block.size:
            within.append(Block(remaining, block.stride))
            break
        within.append(block)
        remaining = ceil_div(remaining, block.size)
    return normalized(within), ()


def _split(blocks: Dim, start: int, group: int) -> tuple[Dim, Dim] | None:
    """Return the blocks within and between groups, for a dimension of several groups. See `rows_of` for None."""
    if start % group:
        return None
    remaining = group
    for level, (size, stride) in enumerate(blocks):
        if level == len(blocks) - 1 or size % remaining == 0:
            inner = Block(remaining, stride)
            outer = Block(ceil_div(size, remaining), stride * remaining)
            return normalized([*blocks[:level], inner]), normalized([outer, *blocks[level + 1 :]])
        if remaining % size:
            break
        remaining //= size
    return None


def numbering_of(groups: Shape, order: Sequence[int], within: Sequence[Dim] | None) -> list[Dim]:
    """Return the blocks that number a group's elements: in the order of `within`, or else of whole dimensions."""
    spans_dims = sum(group > 1 for group in groups) > 1
    if within is None or not spans_dims or tuple(map(capacity, within)) != groups:
        strides = dense_strides(groups, order)
        return [normalized([Block(group, stride)]) for group, stride in zip(groups, strides, strict=True)]
    numbered = [list(dim) for dim in within]
    positions = [(dim, level) for dim, blocks in enumerate(within) for level in range(len(blocks))]
    number = 1
    for dim, level in sorted(positions, key=lambda at: abs(within[at[0]][at[1]].stride) or math.inf):
        numbered[dim][level] = Block(within[dim][level].size, number)
        number *= within[dim][level].size
    return [normalized(dim) for dim in numbered]


def digits_of(within: Sequence[Dim], numbering: Sequence[Dim], groups: Shape) -> Dim | None:
    """Return the blocks that give an element's offset in its row from its number, or None if no blocks do."""
    spanned = [dim for dim, group in enumerate(groups) if group > 1]
    if len(spanned) <= 1:
        return within[spanned[0]] if spanned else ()
    box, *others = boxes_within(groups, [[(dim, 0) for dim in dims] for dims in (numbering, within)])
    loops = simplified(box).loops
    if others or any(loop.table for loop in loops):
        return None
    assert math.prod(loop.size for loop in loops[:-1]) == loops[-1].strides[DST]
    return tuple([Block(loop.size, loop.strides[SRC]) for loop in loops])
