"""Whether a 4-bit operand can be moved a byte at a time.

In general a piece of a tile may start in either half of a byte. Loading it then takes shifts that are known only at run
time, and storing it needs a staging buffer and atomic updates. Most real layouts need neither.
"""

from __future__ import annotations

from restride.cpu.plan.kernels import Access
from restride.cpu.plan.reorder.patches import Patch
from restride.cpu.plan.reorder.tilings import Tiling
from restride.nests.loops import DST, flattened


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
