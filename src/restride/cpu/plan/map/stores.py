"""How a cache block reaches memory: whether it can be streamed as it is, and otherwise how it is staged."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from restride.blocks import ceil_div
from restride.cpu.plan.machine import LINE, SUBVECTOR, WAY, WAYS
from restride.cpu.plan.map.cache_blocks import CacheBlock
from restride.cpu.plan.map.tilings import TileParameters, Tiling, is_pow2, strided_offsets
from restride.cpu.plan.schedule import Axis, Segments
from restride.nests.loops import DST, SRC, Loop, run_of, volume


def loops_in(cache_block: CacheBlock, depth: Loop | None) -> list[Loop]:
    inside = [*cache_block.rows.along, *cache_block.rows.repeats, *cache_block.cols.along, *cache_block.cols.repeats]
    return [depth, *inside] if depth else inside


def written_by(loops: Sequence[Loop]) -> Segments:
    run = run_of(loops, DST)
    return Segments(volume(run), tuple(sorted((o for o in loops if o not in run), key=lambda o: abs(o.strides[DST]))))


def touched_by(loops: Sequence[Loop], operand: int, itemsize: int) -> Segments:
    """Gaps shorter than a line count as touched. A segment's length is negative if it lies below its start."""
    own = [Loop(o.steps if operand == DST else o.size, o.strides, 0, o.table) for o in loops if o.strides[operand]]
    moving = sorted([loop for loop in own if loop.size > 1], key=lambda loop: abs(loop.strides[operand]))
    length, direction = 1, -1 if moving and moving[0].strides[operand] < 0 else 1
    while moving and not moving[0].table:
        stride = moving[0].strides[operand] * direction
        if stride < 0 or (stride - length) * itemsize >= LINE:
            break
        length += (moving.pop(0).size - 1) * stride
    return Segments(length * direction, tuple(moving))


def lines_per_set(loops: Iterable[Loop], operand: int, bits: int, count: int) -> int:
    """How many of the first `count` steps of a nest fall into the same set of the first-level cache."""
    for loop in loops:
        stride = abs(loop.strides[operand]) * bits // 8
        if stride >= LINE:
            return ceil_div(min(count, loop.size) * math.gcd(stride, WAY), WAY) if stride % LINE == 0 else 1
        count = ceil_div(count, loop.size)
    return 1


def writes_whole_lines(tiling: Tiling, cache_block: CacheBlock, bits: int) -> bool:
    """Whether, if the destination starts on a line, every line is completed as soon as it is begun.

    A streamed line waits in one of a few buffers. If it is evicted half full, it costs a whole trip to memory.
    """
    tile, access = tiling.tile, tiling.dst
    if access.rows is None:
        return False
    dense = tile.cols > 1 and access.cols is not None
    piece = tile.rows * tile.depth * bits * (tile.cols if dense else 1)
    extent = volume(cache_block.rows.along) * tile.depth * bits * (volume(cache_block.cols.along) if dense else 1)
    segments = written_by(loops_in(cache_block, tiling.depth))
    in_order = tile.cols == 1 and piece % (8 * SUBVECTOR) == 0 and volume(cache_block.rows.along) % tile.rows == 0
    if not (in_order or (piece % (8 * LINE) == 0 and extent % (8 * LINE) == 0)):
        return False
    if any(loop.table for loop in tiling.box.loops):
        return False
    offsets = [tiling.box.origin[DST], segments.length, *[loop.strides[DST] for loop in segments.starts]]
    for loop, chunk in cache_block.outer:
        offsets += [chunk * loop.strides[DST], (loop.size - chunk) * loop.strides[DST]]
    return all(offset * bits % (8 * LINE) == 0 for offset in offsets)


def keeps_source(tiling: Tiling, cache_block: CacheBlock, params: TileParameters) -> bool:
    """Whether tiles may go down a cache block's rows, and still find the source's lines that they left half read."""
    _, cols, depth, *_ = tiling.tile
    reads_lines = cols == 1 or cols * depth * params.src >= LINE
    return reads_lines or lines_per_set(tiling.rows, SRC, params.bits[SRC], volume(cache_block.rows.along)) <= WAYS


def strip_bytes(tiling: Tiling, cache_block: CacheBlock, bits: int) -> int:
    """How far successive tiles carry on each run of the destination, or 0 if they do not write it in whole vectors."""
    tile, access = tiling.tile, tiling.dst
    run = access.run_length(tile)
    if (
        access.rows != strided_offsets(tile.rows, tile.depth)
        or run * bits % (8 * LINE)
        or not is_pow2(tile.depth)
        or (bits < 8 and not tile.packed)
    ):
        return 0
    is_one_run = tile.cols == 1 or access.cols is not None
    length = (
        written_by(loops_in(cache_block, tiling.depth)).length
        if is_one_run
        else volume(cache_block.rows.along) * tile.depth
    )
    return length * bits // 8


def staging_pitch(length: int, itemsize: int) -> int:
    """Elements between the segments of a staging buffer. An odd number of lines spreads them over the cache's sets."""
    return length if length * itemsize < LINE else (ceil_div(length * itemsize, LINE) | 1) * LINE // itemsize


def staged(cache_block: CacheBlock, segments: Segments, itemsize: int) -> CacheBlock:
    """The cache block, writing its segments one after another into a buffer."""
    moved, stride = {}, staging_pitch(segments.length, itemsize)
    for loop in segments.starts:
        table = loop.table and (tuple(range(0, loop.size * stride, stride)), *loop.table[1:])
        moved[loop] = Loop(loop.size, (stride, *loop.strides[1:]), loop.pad, table)
        stride *= loop.steps

    def redirected(axis: Axis) -> Axis:
        return Axis(*(tuple(moved.get(loop, loop) for loop in loops) for loops in axis))

    return CacheBlock(cache_block.outer, redirected(cache_block.rows), redirected(cache_block.cols))
