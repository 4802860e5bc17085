"""The strategies for a box whose two sides are contiguous along different loops.

Take an image of 40 x 50 pixels with 2 channels, turned from hwc to whc. Its loops, as `size:(destination, source)`, are

    2:(1,1)   40:(2,100)   50:(80,2)

The first is dense on both sides, so a pixel travels as one *place* of 2 elements: that loop is the tile's *depth*. The
destination then runs on along the second loop, which becomes the tile's *rows*. The source runs on along the third,
its *cols*. That is the box's *crossing*, and the strategies differ in the tile that they lay over it:

    transpose      both runs are long: load pieces of the source's, turn them, and store pieces of the destination's
    interleave     the rows are a few channels, so the tile takes all of them and stores whole vectors of pixels
    deinterleave   the cols are a few channels, so it loads whole vectors of pixels
    swizzle        there is no clean crossing, since some small loop lies inside both runs
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from restride.cpu.plan.kernels import Access, Tile
from restride.cpu.plan.machine import LINE, SUBVECTOR
from restride.cpu.plan.map.tilings import (
    MAX_ODD_LOOP,
    Strategy,
    TileParameters,
    Tiling,
    floor_pow2,
    is_pow2,
    specialisation_limit,
    strided_offsets,
)
from restride.nests.loops import DST, SRC, Box, Loop, nest_offsets, reversed_along, run_of, volume

MAX_CHANNELS = 8  # each count up to this that is narrower than a group gets an interleaving kernel of its own
REGISTERS = 16  # that a tile may fill. Larger tiles are no faster, and are slow to compile.


def _packing(strategy: Strategy) -> Strategy:
    """The strategy with a permuted tile of twice the size, where 4-bit elements can stay two to a byte.

    `emit.map.packed` shows how. `transpose` has `_packed` instead, since it keeps its ladder of zips.
    """

    @functools.wraps(strategy)
    def packed(box: Box, params: TileParameters) -> Tiling | None:
        tiling = strategy(box, params._replace(vector=2 * params.vector)) if params.packs else None
        if tiling is None or tiling.tile.rows % 2 or tiling.tile.depth > 1:
            return strategy(box, params)
        return tiling._replace(tile=tiling.tile._replace(panel=None, permutes=True, packed=True))

    return packed


@_packing
def swizzle(box: Box, params: TileParameters) -> Tiling | None:
    """The two sides' runs are made of small loops, and have some in common, so that no matrix has both as its edges.

    The tile takes the start of each run. Its rows are the destination's loops, and its columns the rest.
    """
    if len(box.origin) <= SRC or params.wide > 8 or any(loop.pad for loop in box.loops):
        return None
    lanes = params.vector // params.transposed
    if not any(loop.size < lanes and is_pow2(loop.size) for loop in box.loops):
        return None
    for dst_run, src_run in ((lanes, lanes), (lanes, lanes // 2), (lanes // 2, lanes // 2), (lanes // 2, lanes // 4)):
        down = _start_of(run_of(box.loops, DST), dst_run)
        across = _start_of(run_of(box.loops, SRC), src_run, takes_window=params.permutes_bytes)
        counts = {loop: max(down.get(loop, 1), across.get(loop, 1)) for loop in down | across}
        if math.prod(counts.values()) <= REGISTERS * lanes:
            break
    else:
        return None
    shortest = min(math.prod(down.values()), 2 * math.prod(across.values())) * params.transposed
    inner = [*list(down)[:-1], *list(across)[:-1]]  # a shared loop that ends both runs is only an interleave's pixels
    if not is_pow2(math.prod(across.values())):
        inner += list(down)[1:]
    if shortest < SUBVECTOR or not any(
        o in down and o in across and o.strides[DST] * o.strides[SRC] > 1 for o in inner
    ):
        return None
    rows, cols = list(down), [loop for loop in across if loop not in down]
    near = [Loop(counts[loop], (loop.strides[DST], loop.strides[SRC]) if loop in across else (0, 0)) for loop in rows]
    shared_entries = tuple(
        zip([row - step for row, step in enumerate(nest_offsets(near, DST))], nest_offsets(near, SRC), strict=True)
    )
    along = tuple(nest_offsets([Loop(counts[loop], loop.strides) for loop in cols], SRC))
    dst = Access(strided_offsets(len(shared_entries)), None if cols else (0,))
    return Tiling(
        box,
        Tile(len(shared_entries), len(along), permutes=True),
        dst,
        Access(None, along, shared_entries=shared_entries),
        rows,
        cols,
    )


@_packing
def interleave(box: Box, params: TileParameters) -> Tiling | None:
    """A transpose whose destination is a row of pixels with few channels, written with whole vectors."""
    found = _transpose_loops(box, params)
    if found is None or found.is_odd or found.cols[0].strides[DST] != volume(found.rows) * found.width:
        return None
    channels, pixels, subvector = volume(found.rows), found.cols[0], found.subvector(params)
    narrow = channels <= MAX_CHANNELS and channels < subvector
    if not (narrow or (is_pow2(channels) and channels < found.vector(params))):
        return None
    panel = (min(channels, subvector) if is_pow2(channels) else channels, subvector * (1 + channels % 2))
    cols = panel[1] * floor_pow2(min(params.vector // SUBVECTOR, pixels.size // panel[1]))
    if cols * channels * found.width * params.dst % LINE and pixels.size >= 2 * cols:
        cols *= 2
    if pixels.size < cols:
        return None
    dst = Access(strided_offsets(channels, found.width), strided_offsets(cols, channels * found.width))
    src = Access(None, strided_offsets(cols, found.width))
    return found._replace(cols=[pixels]).tiling(Tile(channels, cols, found.width, panel), dst, src)


@_packing
def deinterleave(box: Box, params: TileParameters) -> Tiling | None:
    """A transpose whose source is a row of pixels with few channels, read with whole vectors. Some may go unused."""
    found = _transpose_loops(box, params)
    if found is None or found.is_odd or found.rows[0].pad:
        return None
    channels, pixels, subvector = volume(found.cols), found.rows[0], found.subvector(params)
    pitch, odd = divmod(pixels.strides[SRC], found.width)
    if odd or not channels <= pitch < min(subvector, MAX_CHANNELS + 1):
        return None
    panel = (subvector * (1 + pitch % 2), pitch)
    wanted = max(panel[0] * params.vector // SUBVECTOR, params.dst_piece // (found.width * params.dst))
    rows = floor_pow2(min(wanted, pixels.size))
    if rows < panel[0]:
        return None
    dst = Access(strided_offsets(rows, found.width), None)
    src = Access(strided_offsets(rows, pitch * found.width), strided_offsets(channels, found.width))
    return found._replace(rows=[pixels]).tiling(Tile(rows, channels, found.width, panel), dst, src)


def transpose(box: Box, params: TileParameters) -> Tiling | None:
    """Source and destination run along different loops. A short run that they share travels as one wide element."""
    found = _transpose_loops(box, params)
    if found is None:
        return None
    if params.packs and (tiling := _packed(found, params)):
        return tiling
    # Between single bytes a zip is the quicker shuffle, unless both sides must be moved in whole lines.
    zips = found.width * params.transposed == 1 and volume(found.rows) >= params.vector
    zips &= min(params.src_piece, params.dst_piece) < LINE
    if (found.is_odd or (params.permutes and not zips)) and (tiling := _permuted(found, params)):
        return tiling
    if found.is_odd:
        return None
    cols, subvector = volume(found.cols), found.subvector(params)
    if subvector // 2 < cols <= MAX_ODD_LOOP and not is_pow2(cols):
        # One tile with some of its ladder unused is less work than two that overlap.
        tile = _zipped(
            found, params._replace(src_piece=subvector * found.width * params.src), volume(found.rows), subvector
        )
        if tile and tile.panel and tile.cols == subvector:
            return found.tiling(tile._replace(cols=cols))
    tile = _zipped(found, params, volume(found.rows), cols)
    return tile and found.tiling(tile)


def _zipped(found: _TransposeLoops, params: TileParameters, max_rows: int, max_cols: int) -> Tile | None:
    """A tile for a ladder of zips."""
    subvector = found.subvector(params)
    rows = floor_pow2(min(max(params.dst_piece // (found.width * params.dst), 2), max_rows))
    side_by_side = max(1, found.vector(params) // rows)
    fitting = REGISTERS * found.vector(params) // rows
    wanted = min(
        params.src_piece // (found.width * params.src), max(fitting, subvector if max_cols == subvector else 0)
    )
    wanted = max(wanted, side_by_side * subvector // 2, 2)
    cols = floor_pow2(min(wanted, max_cols))
    height = min(rows, max(subvector, 2))
    width = min(cols, max(min(subvector, cols // side_by_side), 2 * subvector // height))
    return Tile(rows, cols, found.width, (height, width) if height * width >= 2 * subvector else None)


def _packed(found: _TransposeLoops, params: TileParameters) -> Tiling | None:
    """A transpose of 4-bit elements, as two of bytes: one for the even columns and one for the odd."""
    if found.rows[0].strides[SRC] % 2 and volume(found.cols) >= 2 * params.vector:
        # Each piece must be shifted to the start of a byte, so a few long ones are best.
        params = params._replace(dst_piece=SUBVECTOR, src_piece=params.vector)
    tile = None if found.depth else _zipped(found, params, volume(found.rows) // 2, volume(found.cols) // 2)
    if tile is None or tile.panel is None:
        return None
    return found.tiling(Tile(2 * tile.rows, 2 * tile.cols, panel=tile.panel, packed=True))


def _permuted(found: _TransposeLoops, params: TileParameters) -> Tiling | None:
    """A transpose with no ladder of zips: for reading whole lines at once, or for places such as RGB pixels."""
    cells = floor_pow2(params.vector // (max(found.width, found.pitch) * params.transposed))
    rows = cells if found.is_odd else params.dst_piece // (found.width * params.dst)
    cols = max(cells, 4) if found.is_odd else params.src_piece // (found.width * params.src)
    rows, cols = floor_pow2(min(max(rows, 2), volume(found.rows))), floor_pow2(min(cols, volume(found.cols)))
    cols = min(cols, REGISTERS * cells // rows * (2 if found.is_odd or params.src_piece >= LINE else 1))
    if params.wide > 8 or cols < 2 or any(loop.pad for loop in found.rows):
        return None
    return found.tiling(Tile(rows, cols, found.width, permutes=True))


class _TransposeLoops(NamedTuple):
    """A box whose two sides are contiguous along different loops."""

    box: Box
    rows: list[Loop]
    cols: list[Loop]
    depth: Loop | None
    pitch: int  # between the source's places
    is_odd: bool  # whether a place cannot pass for one element of a ladder of zips
    near: int  # rows of the source that are at most this far apart are built into the kernel

    @property
    def width(self) -> int:
        """Elements in one place of the destination."""
        return self.depth.steps if self.depth else 1

    def subvector(self, params: TileParameters) -> int:
        """Places in a group of a register."""
        return SUBVECTOR // (self.width * params.transposed)

    def vector(self, params: TileParameters) -> int:
        return params.vector // (self.width * params.transposed)

    def tiling(self, tile: Tile, dst: Access | None = None, src: Access | None = None) -> Tiling:
        """By default each column is dense in the destination, and each row in the source."""
        dst = dst or Access(strided_offsets(tile.rows, self.width), None)
        (first, *others), step = self.rows, self.rows[0].strides[SRC]
        rows, shared_entries = None, list[tuple[int, int]]()
        if 0 < step <= self.near and not first.pad:
            if not others:
                rows = strided_offsets(tile.rows, step)
            elif first.size <= self.near and tile.rows % first.size == 0:
                shared_entries = [(row - row % first.size, row % first.size * step) for row in range(tile.rows)]
        src = src or Access(rows, strided_offsets(tile.cols, self.pitch), shared_entries=tuple(shared_entries))
        return Tiling(self.box, tile, dst, src, self.rows, self.cols, self.depth)


@functools.lru_cache(maxsize=1)  # three strategies ask in turn
def _transpose_loops(box: Box, params: TileParameters) -> _TransposeLoops | None:
    if len(box.loops) < 2 or len(box.origin) <= SRC:
        return None
    depth, width, pitch = _cell(box, params)
    for loop in box.loops:
        if loop.strides[SRC] == -pitch and loop.strides[DST] != width and not (loop.pad or loop.table):
            box = reversed_along(box, loop)  # so that the source is read forward too
    down = run_of(box.loops, DST, width)
    across = run_of([loop for loop in box.loops if loop.size > 1 and loop is not depth], SRC, pitch)
    if not down or not across or down[0] is across[0]:
        return None
    plain = is_pow2(width) and pitch == width and width * params.transposed <= SUBVECTOR and not (depth and depth.pad)
    return _TransposeLoops(
        box,
        *_sides(down, across, params),
        depth,
        pitch,
        not plain,
        specialisation_limit(params.src, params.dst),
    )


def _cell(box: Box, params: TileParameters) -> tuple[Loop | None, int, int]:
    """The short run that both sides share, if any, and the distance between such runs in the destination and source.

    RGB pixels read out of RGBX have the distances 3 and 4.
    """
    first, *others = box.loops
    shared = first.strides[: SRC + 1] == (1, 1) and not first.table
    if not shared or first.steps * params.transposed > max(SUBVECTOR, params.vector // 2):
        return None, 1, 1
    pitches = [
        pitch
        for o in others
        if first.size
        <= (pitch := abs(o.strides[SRC]))
        <= min(2 * first.size, specialisation_limit(params.src, params.dst))
    ]
    return first, first.steps, min(pitches, default=first.steps)


def _sides(down: list[Loop], across: list[Loop], params: TileParameters) -> tuple[list[Loop], list[Loop]]:
    """The rows and cols, from the two sides' runs. A loop in both goes to the side that is shorter when it comes up.

    From abc to cba, the destination runs along a, b, c and the source along c, b, a. If a is the shorter of a and c,
    the rows are a and b. The source's run then ends at b, and the cols are c alone.
    """
    rows, cols = [down.pop(0)], [across.pop(0)]
    while down or across:
        to_rows = down and (not across or volume(rows) * params.dst <= volume(cols) * params.src)
        run, side, other = (down, rows, cols) if to_rows else (across, cols, rows)
        if run[0] in other:
            run.clear()
        else:
            side.append(run.pop(0))
    return rows, cols


def _start_of(run: Sequence[Loop], most: int, *, takes_window: bool = False) -> dict[Loop, int]:
    """How many steps of each loop make up the longest start of a run that is a power of two, up to `most`.

    With `takes_window`, a short first loop of another length, such as the 9 of a 3 x 3 filter, is taken whole.
    """
    counts: dict[Loop, int] = {}
    for loop in run:
        if takes_window and not counts and loop.size <= MAX_ODD_LOOP and not is_pow2(loop.size):
            counts[loop], most = loop.size, max(2, most // loop.size)
            continue
        if (count := floor_pow2(min(loop.size, most))) > 1:
            counts[loop], most = count, most // count
        if count < loop.size:
            break
    return counts
