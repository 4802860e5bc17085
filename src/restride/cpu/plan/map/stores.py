"""The memory that a cache block touches: whether it suits non-temporal stores, and how a staging buffer is laid out."""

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
    """Return the runs of the destination that a nest writes."""
    run = run_of(loops, DST)
    starts = sorted([loop for loop in loops if loop not in run], key=lambda loop: abs(loop.strides[DST]))
    return Segments(volume(run), tuple(starts))


def touched_by(loops: Sequence[Loop], operand: int, itemsize: int) -> Segments:
    """Return the runs of an operand that a nest touches.

    Gaps shorter than a cache line count as touched. A segment's length is negative if it lies below its start.
    """
    touching = [Loop(loop.steps if operand == DST else loop.size, loop.strides, 0, loop.table) for loop in loops]
    moving = [loop for loop in touching if loop.strides[operand] and loop.size > 1]
    moving.sort(key=lambda loop: abs(loop.strides[operand]))
    direction = -1 if moving and moving[0].strides[operand] < 0 else 1
    length = 1
    while moving and not moving[0].table:
        stride = moving[0].strides[operand] * direction
        if stride < 0 or (stride - length) * itemsize >= LINE:
            break
        length += (moving.pop(0).size - 1) * stride
    return Segments(length * direction, tuple(moving))


def lines_per_set(loops: Iterable[Loop], operand: int, bits: int, count: int) -> int:
    """Return how many cache lines the first `count` steps of a nest put into one set of the L1 cache."""
    for loop in loops:
        stride = abs(loop.strides[operand]) * bits // 8
        if stride >= LINE:
            return ceil_div(min(count, loop.size) * math.gcd(stride, WAY), WAY) if stride % LINE == 0 else 1
        count = ceil_div(count, loop.size)
    return 1


def writes_whole_lines(tiling: Tiling, cache_block: CacheBlock, bits: int) -> bool:
    """Return whether every cache line is completed as soon as it is begun, if the destination starts on a line.

    A non-temporal store waits in one of a few write-combining buffers. A buffer that is evicted half full costs a whole
    trip to memory.
    """
    tile = tiling.tile
    if tiling.dst.rows is None:
        return False
    is_dense = tile.cols > 1 and tiling.dst.cols is not None
    rows = volume(cache_block.rows.along)
    piece_bits = tile.rows * tile.depth * bits * (tile.cols if is_dense else 1)
    extent_bits = rows * tile.depth * bits * (volume(cache_block.cols.along) if is_dense else 1)
    segments = written_by(loops_in(cache_block, tiling.depth))
    stores_in_order = tile.cols == 1 and piece_bits % (8 * SUBVECTOR) == 0 and rows % tile.rows == 0
    pieces_are_lines = piece_bits % (8 * LINE) == 0 and extent_bits % (8 * LINE) == 0
    if not (stores_in_order or pieces_are_lines):
        return False
    if any(loop.table for loop in tiling.box.loops):
        return False
    offsets = [tiling.box.origin[DST], segments.length, *[loop.strides[DST] for loop in segments.starts]]
    for loop, chunk in cache_block.outer:
        offsets += [chunk * loop.strides[DST], (loop.size - chunk) * loop.strides[DST]]
    return all(offset * bits % (8 * LINE) == 0 for offset in offsets)


def keeps_source(tiling: Tiling, cache_block: CacheBlock, params: TileParameters) -> bool:
    """Return whether half-read source lines are still cached after the tiles have gone down a cache block's rows."""
    _, cols, depth, *_ = tiling.tile
    reads_lines = cols == 1 or cols * depth * params.src >= LINE
    return reads_lines or lines_per_set(tiling.rows, SRC, params.bits[SRC], volume(cache_block.rows.along)) <= WAYS


def strip_bytes(tiling: Tiling, cache_block: CacheBlock, bits: int) -> int:
    """Return the bytes by which successive tiles continue a run of the destination, or 0 unless in whole vectors."""
    tile = tiling.tile
    access = tiling.dst
    has_dense_rows = access.rows == strided_offsets(tile.rows, tile.depth)
    writes_whole_vectors = access.run_length(tile) * bits % (8 * LINE) == 0
    writes_whole_bytes = bits >= 8 or tile.packed
    if not (has_dense_rows and writes_whole_vectors and writes_whole_bytes and is_pow2(tile.depth)):
        return 0
    is_one_run = tile.cols == 1 or access.cols is not None
    if is_one_run:
        length = written_by(loops_in(cache_block, tiling.depth)).length
    else:
        length = volume(cache_block.rows.along) * tile.depth
    return length * bits // 8


def staging_pitch(length: int, itemsize: int) -> int:
    """Return the elements between a staging buffer's segments. An odd number of lines avoids cache-set conflicts."""
    return length if length * itemsize < LINE else (ceil_div(length * itemsize, LINE) // 2 * 2 + 1) * LINE // itemsize


def staged(cache_block: CacheBlock, segments: Segments, itemsize: int) -> CacheBlock:
    """Return the cache block with its destination redirected to a buffer that holds its segments one after another."""
    moved = {}
    stride = staging_pitch(segments.length, itemsize)
    for loop in segments.starts:
        table = loop.table
        if table:
            table = (strided_offsets(loop.size, stride), *table[1:])
        moved[loop] = Loop(loop.size, (stride, *loop.strides[1:]), loop.pad, table)
        stride *= loop.steps

    def redirected(axis: Axis) -> Axis:
        return Axis(*(tuple(moved.get(loop, loop) for loop in loops) for loops in axis))

    return CacheBlock(cache_block.outer, redirected(cache_block.rows), redirected(cache_block.cols))
