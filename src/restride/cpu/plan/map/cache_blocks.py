"""Choosing a cache block: the part of a box that is moved between one look at the outer loops and the next.

Memory is fast only in runs of a few lines, on both sides. So a cache block grows along the source until its runs
there are long enough, then along the destination, and then fills its budget along the source again.

Take an f32 transpose of 1000 x 1000 with tiles of 16 x 8, runs of 256 elements in the source and 128 in the
destination, and a budget of 8192. The cache block grows from 16 x 8 to 16 x 256 and then, at twice the budget, stops at
64 x 256. Each loop's share, its *chunk*, is then evened out, so that the last cache block overlaps little.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from operator import mul
from typing import NamedTuple

from restride.blocks import ceil_div
from restride.cpu.plan.kernels import Tile
from restride.cpu.plan.machine import LINE
from restride.cpu.plan.map.tilings import TileParameters, Tiling
from restride.cpu.plan.schedule import Axis, Outer
from restride.nests.loops import SRC, Loop, volume

_FEW_TILES = 16  # an inner loop shorter than this spends too much of its time starting and stopping


class CacheBlockSizes(NamedTuple):
    """In bytes."""

    src_run: int
    dst_run: int
    nbytes: int  # of the wider operand


class CacheBlock(NamedTuple):
    outer: tuple[Outer, ...]
    rows: Axis
    cols: Axis


class CacheBlocker(NamedTuple):
    """How a cache block grows, for any sizes. Loops are named by their positions in the box."""

    tile: Tile
    down: list[int]  # the loops along the tile's rows
    across: list[int]  # and along its cols
    by_dst: list[int]
    by_src: list[int]
    bits: tuple[int, int]  # of an element of the destination and of the source

    @staticmethod
    def of(tiling: Tiling, params: TileParameters) -> CacheBlocker:
        (_, loops), tile = tiling.box, tiling.tile
        by_dst = [k for k, loop in enumerate(loops) if loop is not tiling.depth]
        by_src = sorted(by_dst, key=lambda k: abs(loops[k].strides[: SRC + 1][-1]) or math.inf)
        down, across = ([*map(loops.index, side)] for side in (tiling.rows, tiling.cols))
        return CacheBlocker(tile, down, across, by_dst, by_src, params.bits)

    def cache_block(self, loops: Sequence[Loop], sizes: CacheBlockSizes) -> CacheBlock:
        tile, down, across, by_dst, by_src, (dst_bits, src_bits) = self
        src_run, dst_run = 8 * sizes.src_run // (tile.depth * src_bits), 8 * sizes.dst_run // (tile.depth * dst_bits)
        budget = 8 * sizes.nbytes // (tile.depth * max(dst_bits, src_bits))
        _grow(chunks := [1] * len(loops), loops, down, tile.rows)
        _grow(chunks, loops, across, tile.cols)
        least, inside, outer = chunks.copy(), list(loops), []
        _grow(chunks, loops, by_src, src_run, budget)
        _grow(chunks, loops, by_dst, dst_run, 2 * budget)
        _grow(chunks, loops, by_src, budget, budget)
        for k in by_src:
            size, strides, pad, _ = loop = loops[k]
            if 1 < chunks[k] < size:
                chunks[k] = _even_chunk(size, chunks[k], least[k], self._granules(loops, k))
            if chunks[k] < size:
                outer.append(Outer(loop, chunks[k]))
            inside[k] = loop if chunks[k] == size + pad else Loop(chunks[k], strides)
        rows, cols = _along(down, inside, loops), _along(across, inside, loops)
        placed = down[: len(rows)] + across[: len(cols)]
        repeats, row_repeats = [inside[k] for k in by_dst if chunks[k] > 1 and k not in placed], list[Loop]()
        while repeats and not cols and volume([*rows, *row_repeats]) < _FEW_TILES * tile.rows:
            row_repeats.append(repeats.pop(0))
        return CacheBlock(tuple(outer), Axis(rows, tuple(row_repeats)), Axis(cols, tuple(repeats)))

    def _granules(self, loops: Sequence[Loop], k: int) -> list[int]:
        """How many steps of a loop make a whole number of tiles, and of lines on either side."""
        along, side = (self.down, self.tile.rows) if k in self.down else (self.across, self.tile.cols)
        before = volume(map(loops.__getitem__, along[: along.index(k)])) if k in along else side
        lines = [8 * LINE // math.gcd(8 * LINE, bits) for bits in map(mul, loops[k].strides, self.bits)]
        return [side // math.gcd(side, before), *lines]


def _grow(chunks: list[int], loops: Sequence[Loop], order: Sequence[int], goal: int, limit: int | None = None) -> None:
    """Take in the first loops of `order` until they have `goal` steps, or the whole cache block has `limit`."""
    for k in order:
        size, _, pad, table = loops[k]
        steps, have = size + pad, chunks[k]
        wanted = goal if limit is None else min(goal, limit * have // math.prod(chunks))
        if wanted <= 1 and have < steps:
            return
        if not table and (wanted := max(wanted, have)) * 3 < steps * 2:
            chunks[k] = wanted
            return
        chunks[k] = steps  # a table cannot be cut, and a loop that nearly fits is not worth cutting
        goal = ceil_div(goal, steps)


def _even_chunk(size: int, wanted: int, least: int, granules: Sequence[int]) -> int:
    """A chunk near `wanted` whose last cache block overlaps little. It is a multiple of all granules that fit."""
    granule = 1
    for each in granules:
        if math.lcm(granule, each) <= 2 * wanted:
            granule = math.lcm(granule, each)
    cache_blocks = max(2, round(size / wanted))
    counts = (
        [cache_blocks] if cache_blocks > 32 else [cache_blocks, cache_blocks + 1, cache_blocks - 1, cache_blocks + 2]
    )
    options = [min(size, ceil_div(max(least, ceil_div(size, count)), granule) * granule) for count in counts]
    return min(options, key=lambda chunk: -size % chunk * 32 // size)


def _along(side: Sequence[int], inside: Sequence[Loop], loops: Sequence[Loop]) -> tuple[Loop, ...]:
    """The loops that stay consecutive within a cache block: up to and including the first that is cut."""
    along = []
    for k in side:
        if inside[k].size > 1 or inside[k].pad:
            along.append(inside[k])
        if inside[k] is not loops[k]:
            break
    return tuple(along)
