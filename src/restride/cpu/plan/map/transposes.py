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
from restride.cpu.plan.machine import GROUP, LINE
from restride.cpu.plan.map.tilings import WINDOW, Strategy, Tiling, Widths, evenly, floor_pow2, is_pow2, near_of
from restride.nests.loops import DST, SRC, Box, Loop, flattened, reversed_along, run_of, volume

MOST_CHANNELS = 8  # each count up to this that is narrower than a group gets an interleaving kernel of its own
REGISTERS = 16  # that a tile may fill. Larger tiles are no faster, and are slow to compile.


def _packing(strategy: Strategy) -> Strategy:
    """The strategy with a permuted tile of twice the size, where 4-bit elements can stay two to a byte.

    `emit.reorder.packed` shows how. `transpose` has `_packed` instead, since it keeps its ladder of zips.
    """

    @functools.wraps(strategy)
    def packed(box: Box, widths: Widths) -> Tiling | None:
        tiling = strategy(box, widths._replace(vector=2 * widths.vector)) if widths.packs else None
        if tiling is None or tiling.tile.rows % 2 or tiling.tile.depth > 1:
            return strategy(box, widths)
        return tiling._replace(tile=tiling.tile._replace(panel=None, permutes=True, packed=True))

    return packed


@_packing
def swizzle(box: Box, widths: Widths) -> Tiling | None:
    """The two sides' runs are made of small loops, and have some in common, so that no matrix has both as its edges.

    The tile takes the start of each run. Its rows are the destination's loops, and its columns the rest.
    """
    if widths.generic or len(box.origin) <= SRC or widths.wide > 8 or any(loop.pad for loop in box.loops):
        return None
    lanes = widths.vector // widths.moving
    if not any(loop.size < lanes and is_pow2(loop.size) for loop in box.loops):
        return None
    for dst_run, src_run in ((lanes, lanes), (lanes, lanes // 2), (lanes // 2, lanes // 2), (lanes // 2, lanes // 4)):
        down = _start_of(run_of(box.loops, DST), dst_run)
        across = _start_of(run_of(box.loops, SRC), src_run, takes_window=widths.permutes_bytes)
        counts = {loop: max(down.get(loop, 1), across.get(loop, 1)) for loop in down | across}
        if math.prod(counts.values()) <= REGISTERS * lanes:
            break
    else:
        return None
    shortest = min(math.prod(down.values()), 2 * math.prod(across.values())) * widths.moving
    inner = [*list(down)[:-1], *list(across)[:-1]]  # a shared loop that ends both runs is only an interleave's pixels
    if not is_pow2(math.prod(across.values())):
        inner += list(down)[1:]
    if shortest < GROUP or not any(o in down and o in across and o.strides[DST] * o.strides[SRC] > 1 for o in inner):
        return None
    rows, cols = list(down), [loop for loop in across if loop not in down]
    near = [Loop(counts[loop], (loop.strides[DST], loop.strides[SRC]) if loop in across else (0, 0)) for loop in rows]
    kin = tuple(zip([row - step for row, step in enumerate(flattened(near, DST))], flattened(near, SRC), strict=True))
    along = tuple(flattened([Loop(counts[loop], loop.strides) for loop in cols], SRC))
    dst = Access(evenly(len(kin)), None if cols else (0,))
    return Tiling(box, Tile(len(kin), len(along), permutes=True), dst, Access(None, along, kin=kin), rows, cols)


@_packing
def interleave(box: Box, widths: Widths) -> Tiling | None:
    """A transpose whose destination is a row of pixels with few channels, written with whole vectors."""
    found = _crossing(box, widths)
    if (
        found is None
        or widths.generic
        or found.is_odd
        or found.cols[0].strides[DST] != volume(found.rows) * found.width
    ):
        return None
    channels, pixels, group = volume(found.rows), found.cols[0], found.group(widths)
    narrow = channels <= MOST_CHANNELS and channels < group
    if not (narrow or (is_pow2(channels) and channels < found.vector(widths))):
        return None
    panel = (min(channels, group) if is_pow2(channels) else channels, group * (1 + channels % 2))
    cols = panel[1] * floor_pow2(min(widths.vector // GROUP, pixels.size // panel[1]))
    if cols * channels * found.width * widths.dst % LINE and pixels.size >= 2 * cols:
        cols *= 2
    if pixels.size < cols:
        return None
    dst = Access(evenly(channels, found.width), evenly(cols, channels * found.width))
    src = Access(None, evenly(cols, found.width))
    return found._replace(cols=[pixels]).tiling(Tile(channels, cols, found.width, panel), dst, src)


@_packing
def deinterleave(box: Box, widths: Widths) -> Tiling | None:
    """A transpose whose source is a row of pixels with few channels, read with whole vectors. Some may go unused."""
    found = _crossing(box, widths)
    if found is None or widths.generic or found.is_odd or found.rows[0].pad:
        return None
    channels, pixels, group = volume(found.cols), found.rows[0], found.group(widths)
    pitch, odd = divmod(pixels.strides[SRC], found.width)
    if odd or not channels <= pitch < min(group, MOST_CHANNELS + 1):
        return None
    panel = (group * (1 + pitch % 2), pitch)
    wanted = max(panel[0] * widths.vector // GROUP, widths.dst_piece // (found.width * widths.dst))
    rows = floor_pow2(min(wanted, pixels.size))
    if rows < panel[0]:
        return None
    dst = Access(evenly(rows, found.width), None)
    src = Access(evenly(rows, pitch * found.width), evenly(channels, found.width))
    return found._replace(rows=[pixels]).tiling(Tile(rows, channels, found.width, panel), dst, src)


def transpose(box: Box, widths: Widths) -> Tiling | None:
    """Source and destination run along different loops. A short run that they share travels as one wide element."""
    found = _crossing(box, widths)
    if found is None:
        return None
    if widths.packs and (tiling := _packed(found, widths)):
        return tiling
    # Between single bytes a zip is the quicker shuffle, unless both sides must be moved in whole lines.
    zips = found.width * widths.moving == 1 and volume(found.rows) >= widths.vector
    zips &= min(widths.src_piece, widths.dst_piece) < LINE
    if (found.is_odd or (widths.permutes and not zips)) and (tiling := _permuted(found, widths)):
        return tiling
    if found.is_odd:
        return None
    cols, group = volume(found.cols), found.group(widths)
    if group // 2 < cols <= WINDOW and not (is_pow2(cols) or widths.generic):
        # One tile with some of its ladder unused is less work than two that overlap.
        tile = _zipped(found, widths._replace(src_piece=group * found.width * widths.src), volume(found.rows), group)
        if tile and tile.panel and tile.cols == group:
            return found.tiling(tile._replace(cols=cols))
    tile = _zipped(found, widths, volume(found.rows), cols)
    return tile and found.tiling(tile)


def _zipped(found: _Crossing, widths: Widths, most_rows: int, most_cols: int) -> Tile | None:
    """A tile for a ladder of zips."""
    group = found.group(widths)
    rows = floor_pow2(min(max(widths.dst_piece // (found.width * widths.dst), 2), most_rows))
    if widths.generic:
        rows = 2 * group if most_rows >= 2 * group else group
    side_by_side = max(1, found.vector(widths) // rows)
    fitting = REGISTERS * found.vector(widths) // rows
    wanted = min(widths.src_piece // (found.width * widths.src), max(fitting, group if most_cols == group else 0))
    wanted = max(wanted, side_by_side * group // 2, 2)
    cols = floor_pow2(min(wanted, most_cols))
    if widths.generic:
        cols = 2 * group * group // rows
        if most_rows < rows or most_cols < cols:
            return None
    height = min(rows, max(group, 2))
    width = min(cols, max(min(group, cols // side_by_side), 2 * group // height))
    return Tile(rows, cols, found.width, (height, width) if height * width >= 2 * group else None)


def _packed(found: _Crossing, widths: Widths) -> Tiling | None:
    """A transpose of 4-bit elements, as two of bytes: one for the even columns and one for the odd."""
    if found.rows[0].strides[SRC] % 2 and volume(found.cols) >= 2 * widths.vector:
        # Each piece must be shifted to the start of a byte, so a few long ones are best.
        widths = widths._replace(dst_piece=GROUP, src_piece=widths.vector)
    tile = None if found.depth else _zipped(found, widths, volume(found.rows) // 2, volume(found.cols) // 2)
    if tile is None or tile.panel is None:
        return None
    return found.tiling(Tile(2 * tile.rows, 2 * tile.cols, panel=tile.panel, packed=True))


def _permuted(found: _Crossing, widths: Widths) -> Tiling | None:
    """A transpose with no ladder of zips: for reading whole lines at once, or for places such as RGB pixels."""
    places = floor_pow2(widths.vector // (max(found.width, found.pitch) * widths.moving))
    rows = places if found.is_odd else widths.dst_piece // (found.width * widths.dst)
    cols = max(places, 4) if found.is_odd else widths.src_piece // (found.width * widths.src)
    rows, cols = floor_pow2(min(max(rows, 2), volume(found.rows))), floor_pow2(min(cols, volume(found.cols)))
    cols = min(cols, REGISTERS * places // rows * (2 if found.is_odd or widths.src_piece >= LINE else 1))
    if widths.generic or widths.wide > 8 or cols < 2 or any(loop.pad for loop in found.rows):
        return None
    return found.tiling(Tile(rows, cols, found.width, permutes=True))


class _Crossing(NamedTuple):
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

    def group(self, widths: Widths) -> int:
        """Places in a group of a register."""
        return GROUP // (self.width * widths.moving)

    def vector(self, widths: Widths) -> int:
        return widths.vector // (self.width * widths.moving)

    def tiling(self, tile: Tile, dst: Access | None = None, src: Access | None = None) -> Tiling:
        """By default each column is dense in the destination, and each row in the source."""
        dst = dst or Access(evenly(tile.rows, self.width), None)
        (first, *others), step = self.rows, self.rows[0].strides[SRC]
        rows, kin = None, list[tuple[int, int]]()
        if 0 < step <= self.near and not first.pad:
            if not others:
                rows = evenly(tile.rows, step)
            elif first.size <= self.near and tile.rows % first.size == 0:
                kin = [(row - row % first.size, row % first.size * step) for row in range(tile.rows)]
        src = src or Access(rows, evenly(tile.cols, self.pitch), kin=tuple(kin))
        return Tiling(self.box, tile, dst, src, self.rows, self.cols, self.depth)


@functools.lru_cache(maxsize=1)  # three strategies ask in turn
def _crossing(box: Box, widths: Widths) -> _Crossing | None:
    if len(box.loops) < 2 or len(box.origin) <= SRC:
        return None
    depth, width, pitch = _place(box, widths)
    for loop in box.loops:
        if loop.strides[SRC] == -pitch and loop.strides[DST] != width and not (loop.pad or loop.table):
            box = reversed_along(box, loop)  # so that the source is read forward too
    down = run_of(box.loops, DST, width)
    across = run_of([loop for loop in box.loops if loop.size > 1 and loop is not depth], SRC, pitch)
    if not down or not across or down[0] is across[0]:
        return None
    plain = is_pow2(width) and pitch == width and width * widths.moving <= GROUP and not (depth and depth.pad)
    return _Crossing(
        box,
        *_sides(down, across, widths),
        depth,
        pitch,
        not plain,
        0 if widths.generic else near_of(widths.src, widths.dst),
    )


def _place(box: Box, widths: Widths) -> tuple[Loop | None, int, int]:
    """The short run that both sides share, if any, and the distance between such runs in the destination and source.

    RGB pixels read out of RGBX have the distances 3 and 4.
    """
    first, *others = box.loops
    shared = first.strides[: SRC + 1] == (1, 1) and not (first.table or widths.generic)
    if not shared or first.steps * widths.moving > max(GROUP, widths.vector // 2):
        return None, 1, 1
    pitches = [
        pitch
        for o in others
        if first.size <= (pitch := abs(o.strides[SRC])) <= min(2 * first.size, near_of(widths.src, widths.dst))
    ]
    return first, first.steps, min(pitches, default=first.steps)


def _sides(down: list[Loop], across: list[Loop], widths: Widths) -> tuple[list[Loop], list[Loop]]:
    """The rows and cols, from the two sides' runs. A loop in both goes to the side that is shorter when it comes up.

    From abc to cba, the destination runs along a, b, c and the source along c, b, a. If a is the shorter of a and c,
    the rows are a and b. The source's run then ends at b, and the cols are c alone.
    """
    rows, cols = [down.pop(0)], [across.pop(0)]
    while down or across:
        to_rows = down and (not across or volume(rows) * widths.dst <= volume(cols) * widths.src)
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
        if takes_window and not counts and loop.size <= WINDOW and not is_pow2(loop.size):
            counts[loop], most = loop.size, max(2, most // loop.size)
            continue
        if (count := floor_pow2(min(loop.size, most))) > 1:
            counts[loop], most = count, most // count
        if count < loop.size:
            break
    return counts
