"""Whether a 4-bit operand can be moved a byte at a time.

In general a piece of a tile may start in either half of a byte. Loading it then takes shifts that are known only at run
time, and storing it needs a staging buffer and atomic updates. An operand that needs neither is *paired*, as most real
layouts are. So is a staging buffer whose pieces all start a byte.
"""

from __future__ import annotations

from restride.cpu.plan.kernels import Access, TileKernel
from restride.cpu.plan.map.cache_blocks import CacheBlock
from restride.cpu.plan.map.tilings import Tiling
from restride.dtypes import DTYPES
from restride.ir.maps import Map
from restride.nests.loops import DST, Box, Loop, nest_offsets, simplified, split

BYTES = Map.copy(DTYPES["u8"], DTYPES["u8"])
_LONG = 128  # elements


def may_stay_packed(box: Box) -> bool:
    """Whether packed tiles are worth trying. An odd run or stride spoils one if it is short enough to lie within it."""
    if not box.loops or any(loop.table or loop.strides == (1, 1) for loop in box.loops):
        return False
    numbers = [box.loops[0].size, box.loops[0].steps, *[abs(s) for loop in box.loops for s in loop.strides if s != 1]]
    return all(number % 2 == 0 or number >= _LONG for number in numbers)


def stays_packed(kernel: TileKernel) -> bool:
    """Whether rows 0 and 1, 2 and 3, and so on can each be read two elements at a time, and written as whole bytes."""
    (dst, src), rows = kernel.accesses, range(kernel.tile.rows)
    down, across = src.rows or [distance for _, distance in src.shared_entries] or [0 for _ in rows], src.cols or (0,)
    kinds = [(offset % 2, row in kernel.padding.rows) for row, offset in zip(rows, down, strict=True)]
    is_whole = (min(down) + min(across)) % 2 == 0 and (max(down) + max(across)) % 2 == 1  # no pair has one too many
    return dst.paired and (src.paired or is_whole) and kinds[::2] == kinds[1::2]


def split_odd_runs(box: Box) -> list[Box]:
    """The boxes to plan instead, if long runs all start a byte but are odd: all but their last elements, and those.

    >>> [str(part.loops[0]) for part in split_odd_runs(Box((0, 0), (Loop(201, (1, 5)), Loop(5, (256, 1)))))]
    ['200:(1,5)', '1:(1,5)']
    """
    run, *others = box.loops or [Loop(1, ())]
    if run.size < _LONG or run.size % 2 == 0 or run.strides[DST] != 1 or run.table or box.origin[DST] % 2:
        return []
    return [] if any(o.table or o.strides[DST] % 2 for o in others) else [*split(box, run, run.size - 1)]


def byte_copy(box: Box) -> Box | None:
    """A copy of 4-bit elements as one of bytes, if the same two share a byte on both sides.

    >>> print(*byte_copy(Box((0, 0), (Loop(8, (1, 1)), Loop(5, (8, 20))))).loops)
    4:(1,1) 5:(4,10)
    """
    pairs, *others = box.loops or [Loop(1, ())]
    numbers = [*box.origin, pairs.size, *[stride for loop in others for stride in loop.strides]]
    if pairs.strides != (1, 1) or any(number % 2 for number in numbers):
        return None
    if any(loop.pad or loop.table for loop in box.loops):  # the fill is only half of a byte
        return None
    halved = [Loop(size, (dst // 2, src // 2)) for size, (dst, src), _, _ in others]
    return simplified(Box(tuple(offset // 2 for offset in box.origin), (Loop(pairs.size // 2, (1, 1)), *halved)))


def is_paired(operand: int, access: Access, tiling: Tiling, cache_block: CacheBlock, *, staged: bool = False) -> bool:
    """Whether every piece of every tile starts a byte and, in the destination or its buffer, ends one."""
    tile, starts = tiling.tile, [] if staged else [tiling.box.origin[operand]]
    for loop, chunk in () if staged else cache_block.outer:
        stride = loop.strides[operand]
        starts += loop.table[operand] if loop.table else [chunk * stride, (loop.size - chunk) * stride]
    for axis, side, lanes in ((cache_block.rows, tile.rows, access.rows), (cache_block.cols, tile.cols, access.cols)):
        offsets = nest_offsets(axis.along, operand)
        if lanes:
            starts += [*offsets[: len(offsets) - side : side], offsets[-side]]
        elif access.shared_entries and axis is cache_block.rows:
            starts += [offset - access.shared_entries[row % side][1] for row, offset in enumerate(offsets[:side])]
            starts += [*offsets[: len(offsets) - side : side], offsets[-side]]
        else:
            starts += offsets
        starts += nest_offsets(axis.repeats, operand)
    return not any(start % 2 for start in starts) and (operand != DST or access.run_length(tile) % 2 == 0)
