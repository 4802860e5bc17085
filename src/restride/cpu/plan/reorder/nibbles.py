"""Whether a 4-bit operand can be moved a byte at a time.

In general a piece of a tile may start in either half of a byte. Loading it then takes shifts that are known only at run
time, and storing it needs a staging buffer and atomic updates. Most real layouts need neither.
"""

from __future__ import annotations

from restride.arithmetic.transfer import Transfer
from restride.cpu.plan.kernels import Access
from restride.cpu.plan.reorder.patches import Patch
from restride.cpu.plan.reorder.tilings import Tiling
from restride.dtypes import DTYPES
from restride.nests.loops import DST, Box, Loop, flattened, simplified

BYTES = Transfer.copy(DTYPES["u8"], DTYPES["u8"])


def is_even(box: Box) -> bool:
    """Whether each operand has its bytes whole within the box, and the two halves of each along one loop."""
    return not any(offset % 2 for offset in box.origin) and all(
        not table and all((size | pad if stride == 1 else stride) % 2 == 0 for stride in strides)
        for size, strides, pad, table in box.loops
    )


def as_bytes(box: Box) -> Box | None:
    """A copy of 4-bit elements as one of bytes, if the same two share a byte on both sides.

    >>> print(*as_bytes(Box((0, 0), (Loop(8, (1, 1)), Loop(5, (8, 20))))).loops)
    4:(1,1) 5:(4,10)
    """
    pairs, *others = box.loops or [Loop(1, ())]
    if pairs.strides != (1, 1) or any(1 in loop.strides for loop in others) or not is_even(box):
        return None
    if any(loop.pad for loop in box.loops):  # the fill is only half of a byte
        return None
    halved = [Loop(size, (dst // 2, src // 2)) for size, (dst, src), _, _ in others]
    return simplified(Box(tuple(offset // 2 for offset in box.origin), (Loop(pairs.size // 2, (1, 1)), *halved)))


def is_paired(operand: int, access: Access, tiling: Tiling, patch: Patch) -> bool:
    """Whether every piece of every tile starts a byte and, in the destination, ends one."""
    tile, starts = tiling.tile, [tiling.box.origin[operand]]
    for loop, chunk in patch.outer:
        stride = loop.strides[operand]
        starts += loop.table[operand] if loop.table else [chunk * stride, (loop.size - chunk) * stride]
    for axis, side, lanes in ((patch.rows, tile.rows, access.rows), (patch.cols, tile.cols, access.cols)):
        offsets = flattened(axis.along, operand)
        if lanes:
            starts += [*offsets[: len(offsets) - side : side], offsets[-side]]
        elif access.kin and axis is patch.rows:
            starts += [offset - access.kin[row % side][1] for row, offset in enumerate(offsets[:side])]
            starts += [*offsets[: len(offsets) - side : side], offsets[-side]]
        else:
            starts += offsets
        starts += flattened(axis.repeats, operand)
    return not any(start % 2 for start in starts) and (operand != DST or access.run_length(tile) % 2 == 0)
