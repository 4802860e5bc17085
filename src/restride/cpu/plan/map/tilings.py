"""What a strategy is told, and what it answers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from restride.cpu.plan.kernels import Access, Tile
from restride.cpu.plan.machine import SUBVECTOR
from restride.nests.loops import Box, Loop

MAX_STEP = 4  # a source with a longer step is gathered, not loaded whole and thinned out
MAX_ODD_LOOP = 9  # the longest odd loop that a tile takes whole, which is enough for a convolution's 3 x 3


class TileParameters(NamedTuple):
    """What a strategy needs to know of the elements and the CPU, in bytes."""

    src: int
    dst: int
    transposed: int  # whichever of the two an element has while it is transposed
    bits: tuple[int, int]  # of the destination's and the source's elements in memory, where two may share a byte
    vector: int
    dst_piece: int  # how much of each row of the destination a transposing tile should write
    src_piece: int  # and how much of each row of the source it should read
    generic: bool  # whether to keep to a handful of tiles, none of them made for a particular size
    permutes: bool  # whether a transposing tile should load whole pieces, at the price of shuffles across groups
    staged: bool  # whether tiles are sure to go to a buffer, which has none of the destination's holes
    permutes_bytes: bool  # see `Machine`
    unroll_elements: int  # elements that a tile should convert together, or 0; see `TilePlanner._unroll_elements`
    packs: bool = False  # whether these are 4-bit elements that may be transposed two to a byte

    @property
    def wide(self) -> int:
        return max(self.src, self.dst)


class Tiling(NamedTuple):
    box: Box  # as given, but perhaps with loops reversed
    tile: Tile
    dst: Access
    src: Access
    rows: Sequence[Loop]  # those that may lie along the tile's rows, fastest first
    cols: Sequence[Loop] = ()
    depth: Loop | None = None


Strategy = Callable[[Box, TileParameters], Tiling | None]


def specialisation_limit(src_bytes: int, dst_bytes: int) -> int:
    """In elements. A tile may be made for a size or a stride only up to this, since `classes` forgets the rest."""
    return max(MAX_ODD_LOOP, 2 * SUBVECTOR // min(src_bytes, dst_bytes))


def strided_offsets(count: int, stride: int = 1) -> tuple[int, ...]:
    return tuple(range(0, count * stride, stride))


def floor_pow2(number: int) -> int:
    return 1 << max(number, 1).bit_length() - 1


def is_pow2(number: int) -> bool:
    return number & (number - 1) == 0
