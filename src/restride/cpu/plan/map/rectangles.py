"""Transposing a dense rectangular matrix in its own memory, by the blocked method of Gustavson and others.

Following the cycles of a transposition needs almost no memory, but single elements would each miss the cache. So the
cycles move whole runs, which a first stage makes. For a tall matrix of 4 x 3, in panels of 2 rows:

    a b c          a d   b e   c f          a d   g j
    d e f    ->                       ->    b e   h k
    g h i          g j   h k   i l          c f   i l
    j k l
             each panel is transposed      the runs are transposed, by
             through a buffer              following their cycles

Rows that do not fill a panel are set aside first. A last stage moves the result's rows apart, and they fill the gaps.
A wide matrix takes the inverse stages in the opposite order, so that a panel always spans the shorter side.
"""

from __future__ import annotations

from typing import Generic, NamedTuple

from restride.blocks import ceil_div
from restride.cpu.plan.kernels import CycleKernel, RepitchKernel
from restride.cpu.plan.machine import LINE
from restride.cpu.plan.map.caches import CachePlanner
from restride.cpu.plan.map.pipelines import PipelinePlanner
from restride.cpu.plan.map.views import View, strided_view
from restride.cpu.plan.row_arguments import Word
from restride.cpu.plan.schedule import Call, SerialStep, Slot, repeated
from restride.dtypes import DType
from restride.nests.loops import Loop

_MIN_RUN = 4 * LINE  # bytes. The cycles of shorter runs wait for memory, and need a larger bitmap.


class CycleArguments(NamedTuple, Generic[Word]):
    rows: Word  # These two count runs, before the transposition.
    cols: Word
    run_bytes: Word


class RepitchArguments(NamedTuple, Generic[Word]):
    rows: Word
    old_pitch: Word  # These two count bytes. The smaller is the length of a row.
    new_pitch: Word


class Matrix(NamedTuple):
    """A row-major matrix, each of whose entries is `cell` elements."""

    rows: int
    cols: int
    cell: int
    dtype: DType


def transposing_stages(matrix: Matrix, at: Slot, spare: Slot, caches: CachePlanner) -> tuple[list[list[Call]], int]:
    """Return the stages, each of which must end before the next begins, and the bytes that they need at `spare`."""
    rows, cols, cell, dtype = matrix
    is_tall = rows >= cols
    long, short = max(rows, cols), min(rows, cols)
    entry_bytes = dtype.nbytes(cell)
    height = _panel_height(long, short, entry_bytes, caches)
    panels, rest = divmod(long, height)
    kept = long - rest

    def view(slot: Slot, extent: int, strides: tuple[int, int]) -> View:
        return strided_view(slot, dtype, (extent, short, cell), (strides[0] * cell, strides[1] * cell, 1))

    def forward(first: View, second: View) -> tuple[View, View]:
        """Return a copy's target and source. It goes from `first` to `second` for a tall matrix."""
        return (second, first) if is_tall else (first, second)

    def copy(first: View, second: View) -> list[Call]:
        planner = PipelinePlanner(caches, at_run_time=False)
        planner.copy(*forward(first, second))
        return planner.calls

    stages = []
    set_aside = view(spare, rest, (short, 1))
    if rest:
        stages.append(copy(view(at.moved(kept * short * entry_bytes), rest, (short, 1)), set_aside))
    if height > 1:
        planner = PipelinePlanner(caches, at_run_time=False)
        target, source = forward(view(Slot(0), height, (short, 1)), view(Slot(0), height, (1, height)))
        buffer = planner.buffer(source.shape, dtype, source.order)
        planner.copy(buffer, source)
        planner.copy(target, buffer)
        outer = [Loop(panels, (height * short * entry_bytes,))]
        stages.append(repeated(planner.calls, outer, [at], planner.buffer_bytes))
    run_bytes = height * entry_bytes
    cycles = CycleArguments(*((panels, short) if is_tall else (short, panels)), run_bytes)
    bitmap_bytes = ceil_div(panels * short, 8 * LINE) * LINE
    cost = 2 * kept * short * entry_bytes
    stages.append([Call(SerialStep(CycleKernel(), cycles, cost, bitmap_bytes + run_bytes), (at,))])
    if rest:
        pitches = (kept * entry_bytes, long * entry_bytes)[:: 1 if is_tall else -1]
        stages.append([Call(SerialStep(RepitchKernel(), RepitchArguments(short, *pitches), cost), (at,))])
        stages.append(copy(set_aside, view(at.moved(kept * entry_bytes), rest, (1, long))))
    return stages if is_tall else stages[::-1], ceil_div(rest * short * entry_bytes, LINE) * LINE


def _panel_height(long: int, short: int, entry_bytes: int, caches: CachePlanner) -> int:
    """Return the rows of a panel that fits the cache. A height that divides the matrix saves a stage."""
    panel_bytes = caches.choices.block or caches.machine.l2_bytes // 2
    least = ceil_div(caches.choices.dst_run or _MIN_RUN, entry_bytes)
    wanted = min(long, max(least, panel_bytes // (short * entry_bytes)))
    nearby = [*range(wanted, wanted // 2, -1), *range(wanted + 1, wanted * 3 // 2)]
    return next((height for height in nearby if long % height == 0), wanted)
