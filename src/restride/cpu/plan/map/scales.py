"""How a tile reads a scale or a zero point that varies over the tensor.

Take a scale for each of 3 channels, and tiles of 6 elements along an image that is stored pixel by pixel. Every tile
needs the scales at the offsets 0 1 2 0 1 2, so these are built into the kernel: one load and one shuffle. Tiles of 4
would need 0 1 2 0, then 1 2 0 1. No single pattern serves, so each lane's offset is looked up in the table.
"""

from __future__ import annotations

from restride.cpu.plan.kernels import Access, LaneOffsets
from restride.cpu.plan.map.cache_blocks import CacheBlock
from restride.cpu.plan.map.tilings import Tiling
from restride.cpu.plan.schedule import Axis
from restride.nests.loops import nest_offsets


def access_of(operand: int, tiling: Tiling, cache_block: CacheBlock) -> Access:
    tile = tiling.tile
    depth = tiling.depth.strides[operand] if tiling.depth else 0
    return Access(_lanes(operand, cache_block.rows, tile.rows), _lanes(operand, cache_block.cols, tile.cols), depth)


def _lanes(operand: int, axis: Axis, side: int) -> LaneOffsets:
    """Return an operand's offsets along one side of a tile, or None if they must be looked up.

    They are constants if all tiles have the same offsets, close together: one value, a run, or a cycle of channels.
    """
    if not any(loop.strides[operand] or loop.table for loop in axis.along):
        return (0,) * side
    offsets = nest_offsets(axis.along, operand)
    starts = [min(start, len(offsets) - side) for start in range(0, len(offsets), side)]
    lanes, *others = {tuple([offset - offsets[start] for offset in offsets[start : start + side]]) for start in starts}
    return None if others or max(lanes) - min(lanes) >= side else lanes
