"""The arguments of a tile kernel: a step's loops, spelt out as tables of offsets.

A table costs a scalar load for each vector load, which is next to free beside the memory traffic. In return a side of
a cache block can span several loops, repeat, or end in an overlapping tile, and the kernel knows none of it.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from restride.blocks import ceil_div
from restride.cpu.abi import WORD_BYTES, OuterLoop, TileArguments, entry_widths, packed
from restride.cpu.builtins import builtin
from restride.cpu.plan.kernels import LaneOffsets
from restride.cpu.plan.machine import LINE
from restride.cpu.plan.map.stores import staging_pitch
from restride.cpu.plan.schedule import Axis, Segments, TileStep
from restride.nests.loops import Loop, nest_offsets, volume


def offset_table(along: tuple[Loop, ...], repeats: tuple[Loop, ...], side: int, widths: tuple[int, ...]) -> bytes:
    """A record for each tile of `side` steps along a nest, with the first `widths[k]` offsets of each operand k.

    Take 5 steps, of 1 in the destination and of 10 in the source, in tiles of 2. The destination needs only its first
    offset in each. The last tile moves back, to end with the side. All of it is done again for each step of `repeats`.

    >>> memoryview(offset_table((Loop(5, (1, 10)),), (), 2, (1, 2))).cast("q").tolist()
    [0, 0, 10, 2, 20, 30, 3, 30, 40]
    """
    table: bytes = builtin("offset_table")(along, repeats, side, widths)
    return table


def scratch_bytes(step: TileStep) -> int:
    if step.flush is None or step.kernel.bulk:
        return 0
    itemsize = step.kernel.map.dst.itemsize
    return ceil_div(staging_pitch(step.flush.length, itemsize) * volume(step.flush.starts) * itemsize, LINE) * LINE


def arguments_of(step: TileStep) -> bytes:
    kernel, outer, tabled = step.kernel, list[int](), list[Loop]()
    for each in step.outer:
        if each.loop.table:
            tabled.append(each.loop)
        else:
            outer += (
                each.cache_blocks(),
                each.chunk,
                each.loop.size - each.chunk,
                *each.loop.strides,
            )  # an `OuterLoop`
    origins: Sequence[int] = step.origin
    if tabled:
        origins = interleaved([[origin + at for at in nest_offsets(tabled, k)] for k, origin in enumerate(origins)])
    rows = cols = lines = segments = b""
    length = pitch = 0
    if not kernel.bulk:
        row_lanes, col_lanes, *_, paired = zip(*kernel.accesses, strict=True)
        rows = _side(step.rows, kernel.tile.rows, row_lanes, paired)
        cols = _side(step.cols, kernel.tile.cols, col_lanes, paired)
        lines = packed(_lines(step)) if kernel.prefetches else b""
    if step.flush:
        segments = offset_table(step.flush.starts, (), 1, (1, 1) if kernel.bulk else (1,))
        length, pitch = step.flush.length, staging_pitch(step.flush.length, kernel.map.dst.itemsize)

    bounds = [at := len(TileArguments._fields), at := at + len(outer), at := at + len(origins)]
    for table in (rows, cols, lines, segments):
        bounds.append(at := at + len(table) // WORD_BYTES)
    indexed = bounds[0] + step.indexed * (len(OuterLoop._fields) + len(step.origin))
    head = [
        *bounds,
        step.work.items,
        length,
        pitch,
        bool(step.prefetch_offsets),
        indexed,
        step.prefetch_distance,
        *outer,
        *origins,
    ]
    return b"".join([packed(head), rows, cols, lines, segments])


def _side(axis: Axis, side: int, lanes: Sequence[LaneOffsets], paired: Sequence[bool]) -> bytes:
    table = offset_table(*axis, side, widths := entry_widths(lanes, side))
    if not any(paired):
        return table
    return bytes(np.frombuffer(table, np.int64).reshape(-1, sum(widths)) >> np.repeat(paired, widths))


def interleaved(columns: Sequence[Sequence[int]]) -> list[int]:
    words = [0] * (len(columns) * len(columns[0]))
    for position, column in enumerate(columns):
        words[position :: len(columns)] = column
    return words


def _lines(step: TileStep) -> list[int]:
    """For each tile, its share of each prefetched operand's lines."""
    kernel, columns = step.kernel, list[list[int]]()
    shifts = step.prefetch_offsets or [0] * len(step.prefetch)
    for operand, segments, shift in zip(kernel.prefetches, step.prefetch, shifts, strict=True):
        bits, share = kernel.map.type_of(kernel.map.operands[operand]).bits, kernel.lines_per_tile(operand)
        lines = spread([shift + at for at in lines_of(segments, operand, bits)], step.tiles_per_cache_block * share)
        columns += [lines[k::share] for k in range(share)]
    return interleaved(columns)


def lines_of(segments: Segments, operand: int, bits: int) -> list[int]:
    """A byte in every line that the segments touch."""
    length, direction = ceil_div(abs(segments.length) * bits, 8), 1 if segments.length > 0 else -1
    within = list(range(0, length, LINE))
    if length > LINE // 2:
        within.append(length - 1)
    starts = [start * bits // 8 for start in nest_offsets(segments.starts, operand)]
    return [start + direction * at for start in starts for at in within]


def spread(lines: Sequence[int], count: int) -> list[int]:
    """The lines, thinned out or repeated evenly to make up `count`."""
    return [lines[k * len(lines) // count] for k in range(count)]
