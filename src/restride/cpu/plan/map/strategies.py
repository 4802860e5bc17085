"""Ways to fit vector tiles to a box. Each strategy takes a box or declines it, and the first to take it wins.

A strategy chooses the tile and the loops along its sides. It knows nothing of caches, threads or conversions.
"""

from __future__ import annotations

import math

from restride.cpu.plan.kernels import Access, Tile
from restride.cpu.plan.machine import LINE, SUBVECTOR
from restride.cpu.plan.map.tilings import (
    MAX_STEP,
    Strategy,
    TileParameters,
    Tiling,
    floor_pow2,
    is_pow2,
    specialisation_limit,
    strided_offsets,
)
from restride.cpu.plan.map.transposes import deinterleave, interleave, swizzle, transpose
from restride.nests.loops import DST, SRC, Box, Loop, nest_offsets, run_of, volume

_WORTH_UNROLLING = (
    1 << 13
)  # elements of a box. An unrolled tile takes a few times as long to compile, which an edge never repays.
_MIN_RUN = 16  # elements. Shorter ones are cells, for `shuffle`.
_FEW_UNROLLED_TILES = 8  # a shorter run is unrolled only in sizes that divide it, or too much of it would be done twice


def run_copy(box: Box, params: TileParameters) -> Tiling | None:
    """The destination's fastest loop has no gaps, and the source follows it closely: forward, backward or at rest."""
    if not box.loops or box.loops[0].table or box.loops[0].strides[DST] != 1:
        return None
    if params.unroll_elements and volume(box.loops) >= _WORTH_UNROLLING and (tiling := _unrolled(box, params)):
        return tiling
    loop = box.loops[0]
    step = _source_stride(loop)
    if abs(step) > MAX_STEP or (abs(step) > 1 and any(abs(_source_stride(other)) == 1 for other in box.loops)):
        return None
    if len(box.loops) > 1 and (loop.steps * params.wide < SUBVECTOR if loop.pad else _is_short(loop, params)):
        return None
    longest = max(params.dst_piece // params.dst, 2 * LINE // params.wide, params.vector // params.transposed)
    rows = loop.steps if loop.pad and loop.steps <= longest else floor_pow2(min(loop.steps, longest))
    if not loop.pad and len(box.loops) > 1 and loop.size < 2 * longest:  # so that the last tile overlaps little
        rows = min(rows, params.vector // params.transposed)
    lanes = tuple([min(lane, loop.size - 1) * step for lane in range(rows)])
    return Tiling(box, Tile(rows), Access(strided_offsets(rows)), Access(lanes), [loop])


def shuffle(box: Box, params: TileParameters) -> Tiling | None:
    """Both sides are a row of small cells, and only the order within a cell changes: BGR to RGB, or RGB to RGBX."""
    run = run_of(box.loops, DST)
    for count in range(1, len(run) if len(box.origin) > SRC else 0):
        cell, pixels = run[:count], run[count]
        size = volume(cell)
        if size * params.transposed > SUBVECTOR or pixels.pad:
            break
        offsets, pitch = nest_offsets(cell, SRC), abs(pixels.strides[SRC])
        rows = math.lcm(size, params.vector // params.transposed)
        compact = max(offsets) - min(offsets) < pitch <= 2 * size
        if compact and rows * params.transposed <= 3 * params.vector and pixels.size * size >= rows:
            lanes = tuple(nest_offsets([*cell, Loop(rows // size, pixels.strides)], SRC))
            return Tiling(box, Tile(rows), Access(strided_offsets(rows)), Access(lanes), [*cell, pixels])
    return None


def scatter(box: Box, params: TileParameters) -> Tiling | None:
    """The destination is a row of pixels of which only some channels are written, from a dense source or the fill."""
    if params.staged or params.wide > 8 or not box.loops:
        return None
    loops = box.loops[: 1 + (box.loops[0].strides[DST] == 1)]
    *cell, pixels = loops
    if not params.permutes_bytes and volume(cell) * params.dst in (
        8,
        SUBVECTOR,
    ):  # `gather` moves such a cell in one step
        return None
    count = 2 * params.vector // floor_pow2(pixels.strides[DST] * params.dst) or 1
    if any(loop.pad or loop.table for loop in loops) or pixels.size < count or pixels.strides[DST] == 1:
        return None
    tile = [*cell, Loop(count, pixels.strides)]
    if not volume(cell) < pixels.strides[DST] <= SUBVECTOR // params.dst * (1 + bool(cell)):
        return None
    lanes = tuple(nest_offsets(tile, SRC)) if len(box.origin) > SRC else None
    if lanes and (
        max(map(abs, lanes)) > MAX_STEP * len(lanes)
        or any(abs(o.strides[SRC]) > specialisation_limit(params.src, params.dst) for o in tile)
    ):
        return None
    return Tiling(box, Tile(volume(tile)), Access(tuple(nest_offsets(tile, DST))), Access(lanes), loops)


def gather(box: Box, params: TileParameters) -> Tiling:
    """Anything at all: several places at a time, each found through a table. A short run counts as one place."""
    loops, depth = list(box.loops), None
    first = loops[0] if len(loops) > 1 and not loops[0].table else None
    if first and first.strides[DST] == 1 and abs(_source_stride(first)) <= 1 and _is_short(first, params):
        depth = loops.pop(0)
    width = depth.size if depth else 1
    rows = 4 if width * params.wide > 4 else 8
    if volume(loops) < rows:
        rows = 1
    run = run_of(loops, DST, width)
    dense = volume(run) >= rows
    dst = Access(strided_offsets(rows, width) if dense else None)
    src = Access(None, depth=_source_stride(depth) if depth else 1)
    return Tiling(box, Tile(rows, 1, width), dst, src, run if dense else loops, depth=depth)


STRATEGIES: dict[str, Strategy] = {
    "run copy": run_copy,
    "shuffle": shuffle,
    "swizzle": swizzle,
    "interleave": interleave,
    "deinterleave": deinterleave,
    "transpose": transpose,
    "scatter": scatter,
    "gather": gather,
}


def first_tiling(box: Box, params: TileParameters, preferred: str | None) -> tuple[str, Tiling]:
    """With the name of its strategy. There is always one, since `gather` takes anything."""
    names = [preferred, *STRATEGIES] if preferred else STRATEGIES
    return next((name, tiling) for name in names if (tiling := STRATEGIES[name](box, params)))


def _unrolled(box: Box, params: TileParameters) -> Tiling | None:
    """A run copy whose tile is unrolled: a part of a long run, or several short ones, as scales' groups are."""
    run, rows, *_ = *box.loops, Loop(1, (0, 0))
    if run.strides[: SRC + 1] != (1, 1) or run.pad or not {*run.strides} <= {0, 1}:  # or scales would be gathered
        return None
    count = params.unroll_elements // run.size
    if run.size >= _MIN_RUN and is_pow2(run.size) and 1 < count <= rows.size and not (rows.pad or rows.table):
        dst, src = (
            Access(strided_offsets(count, run.size) if rows.strides[k] == run.size else None) for k in (DST, SRC)
        )
        if dst.rows or run.size * params.bits[DST] < 8 * LINE:  # longer runs can be streamed, but only one at a time
            return Tiling(box, Tile(count, 1, run.size, unrolled=True), dst, src, [rows], depth=run)
    for size in (params.unroll_elements, params.unroll_elements // 2):
        if run.size % size == 0 or run.size >= _FEW_UNROLLED_TILES * size:
            return Tiling(
                box, Tile(size, unrolled=True), Access(strided_offsets(size)), Access(strided_offsets(size)), [run]
            )
    return None


def _is_short(run: Loop, params: TileParameters) -> bool:
    """Whether a run is too little work for a tile of its own. Each such length gets its own kernel, so few count."""
    nbytes = run.size * params.wide
    return nbytes < SUBVECTOR or (nbytes < LINE and is_pow2(run.size))


def _source_stride(loop: Loop) -> int:
    return loop.strides[SRC] if len(loop.strides) > SRC else 0
