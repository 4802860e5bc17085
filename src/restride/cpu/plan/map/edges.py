"""Padding at the edge of a box.

A tile writes padding along with its elements, and so writes each cache line once, if the same rows are padding in every
tile. Otherwise the box is cut up. With tiles of 16 rows, 20 channels padded to 64 become three boxes: 16 channels,
4 channels with 12 of padding, and 32 of pure padding.
"""

from __future__ import annotations

import math

from restride.cpu.plan.kernels import TilePadding
from restride.cpu.plan.map.tilings import Tiling
from restride.nests.loops import Box, Loop, nest_offsets, split, volume


def split_padding(tiling: Tiling) -> list[Box]:
    """Return the boxes to plan in place of the tiling's box, or no boxes if its tiles can write all of its padding."""
    box = tiling.box
    rows = tiling.tile.rows
    for loop in box.loops:
        if not loop.pad or (loop is tiling.depth and tiling.tile.permutes):
            continue
        inner = volume(tiling.rows[: tiling.rows.index(loop)]) if loop in tiling.rows else 0
        if inner and rows % (inner * loop.steps) == 0:
            continue
        granule = math.gcd(rows // inner, loop.steps) if inner and rows % inner == 0 else 1
        kept = -loop.size % granule
        if kept < loop.pad:
            return _without_padding(box, loop, kept)
        return list(split(box, loop, loop.steps - granule))
    return []


def padding_of(tiling: Tiling) -> TilePadding:
    depth = tiling.depth.pad if tiling.depth else 0
    padded = [k for k, loop in enumerate(tiling.rows) if loop.pad]
    if not padded:
        return TilePadding((), depth)
    # Each loop's table holds 1 for a step of padding, so a row's summed offset is nonzero if the row is padding.
    flags = [Loop(loop.steps, (), 0, ((0,) * loop.size + (1,) * loop.pad,)) for loop in tiling.rows[: padded[-1] + 1]]
    period = nest_offsets(flags, 0)
    return TilePadding(tuple(row for row in range(tiling.tile.rows) if period[row % len(period)]), depth)


def _without_padding(box: Box, loop: Loop, kept: int) -> list[Box]:
    """Return the box with only `kept` steps of this loop's padding, and the box of pure padding that is left over."""
    padding = []
    for other in box.loops:
        size = loop.pad - kept if other is loop else other.steps
        dst_table = other.table[:1] if other.table else other.table
        padding.append(Loop(size, other.strides[:1], 0, dst_table))
    rest = Box(box.at(loop, loop.size + kept)[:1], tuple(padding))
    return [Box(box.origin, box.replacing(loop, loop._replace(pad=kept))), rest]
