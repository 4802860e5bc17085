"""Choosing a patch: the part of a box that is moved between one look at the outer loops and the next.

Memory is fast only in runs of a few lines, on both sides. So a patch grows along the source until its runs there are
long enough, then along the destination, and then fills its budget along the source again.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from restride.blocks import ceil_div
from restride.cpu.plan.machine import LINE
from restride.cpu.plan.reorder.tilings import Tiling, Widths
from restride.cpu.plan.schedule import Axis, Outer
from restride.nests.loops import DST, SRC, Loop, volume

_FEW_TILES = 16  # an inner loop shorter than this spends too much of its time starting and stopping


class Goals(NamedTuple):
    """In bytes."""

    src_run: int
    dst_run: int
    patch: int  # of the wider operand


class Patch(NamedTuple):
    rows: Axis
    cols: Axis
    outer: tuple[Outer, ...]


def choose_patch(tiling: Tiling, widths: Widths, goals: Goals) -> Patch:
    tile = tiling.tile
    by_dst = [loop for loop in tiling.box.loops if loop is not tiling.depth]
    by_src = by_dst
    if len(tiling.box.origin) > SRC:
        by_src = sorted(by_dst, key=lambda loop: abs(loop.strides[SRC]) or math.inf)
    chunks = {id(loop): 1 for loop in by_dst}
    _grow(chunks, tiling.rows, tile.rows)
    _grow(chunks, tiling.cols, tile.cols)
    least, budget = dict(chunks), goals.patch // (tile.depth * widths.wide)
    _grow(chunks, by_src, goals.src_run // (tile.depth * widths.src), budget)
    _grow(chunks, by_dst, goals.dst_run // (tile.depth * widths.dst), 2 * budget)
    _grow(chunks, by_src, budget, budget)

    for loop in by_dst:
        if 1 < chunks[id(loop)] < loop.size:
            granules = [_tile_granule(loop, tiling), LINE // math.gcd(LINE, loop.strides[DST] * widths.dst)]
            granules += [LINE // math.gcd(LINE, stride * widths.src) for stride in loop.strides[SRC : SRC + 1]]
            chunks[id(loop)] = _even_chunk(loop.size, chunks[id(loop)], least[id(loop)], granules)

    rows, cols = _along(tiling.rows, chunks), _along(tiling.cols, chunks)
    placed = {id(loop) for loop in (*tiling.rows[: len(rows)], *tiling.cols[: len(cols)])}
    repeats = [_cut(loop, chunks) for loop in by_dst if id(loop) not in placed and chunks[id(loop)] > 1]
    row_repeats: list[Loop] = []
    while repeats and not cols and volume([*rows, *row_repeats]) < _FEW_TILES * tile.rows:
        row_repeats.append(repeats.pop(0))
    outer = [Outer(loop, chunks[id(loop)]) for loop in by_src if chunks[id(loop)] < loop.size]
    return Patch(Axis(rows, tuple(row_repeats)), Axis(cols, tuple(repeats)), tuple(outer))


def _grow(chunks: dict[int, int], order: Sequence[Loop], goal: int, limit: int | None = None) -> None:
    """Take in the first loops of `order` until they have `goal` steps, or the whole patch has `limit`."""
    have = 1
    for loop in order:
        wanted = ceil_div(goal, have)
        if limit is not None:
            wanted = min(wanted, limit * chunks[id(loop)] // math.prod(chunks.values()))
        if wanted <= 1 and chunks[id(loop)] < loop.steps:
            return
        if not loop.table and max(wanted, chunks[id(loop)]) * 3 < loop.steps * 2:
            chunks[id(loop)] = max(chunks[id(loop)], wanted)
            return
        chunks[id(loop)] = loop.steps  # a table cannot be cut, and a loop that nearly fits is not worth cutting
        have *= loop.steps


def _tile_granule(loop: Loop, tiling: Tiling) -> int:
    """How many steps of `loop` make a whole number of tiles."""
    for along, side in ((tiling.rows, tiling.tile.rows), (tiling.cols, tiling.tile.cols)):
        if loop in along:
            return side // math.gcd(side, volume(along[: along.index(loop)]))
    return 1


def _even_chunk(size: int, wanted: int, least: int, granules: Sequence[int]) -> int:
    """A chunk near `wanted` whose last patch overlaps little. It is a multiple of as many granules as can be met."""
    granule = 1
    for each in granules:
        if math.lcm(granule, each) <= 2 * wanted:
            granule = math.lcm(granule, each)
    patches = max(2, round(size / wanted))
    counts = [patches] if patches > 32 else [patches, patches + 1, patches - 1, patches + 2]
    options = [min(size, ceil_div(max(least, ceil_div(size, count)), granule) * granule) for count in counts]
    return min(options, key=lambda chunk: (ceil_div(size, chunk) * chunk - size) * 32 // size)


def _along(loops: Sequence[Loop], chunks: dict[int, int]) -> tuple[Loop, ...]:
    """The loops that stay consecutive within a patch: up to and including the first that is cut."""
    along = []
    for loop in loops:
        if chunks[id(loop)] > 1:
            along.append(_cut(loop, chunks))
        if chunks[id(loop)] < loop.steps:
            break
    return tuple(along)


def _cut(loop: Loop, chunks: dict[int, int]) -> Loop:
    return loop if chunks[id(loop)] == loop.steps else Loop(chunks[id(loop)], loop.strides)
