"""Schedules: how a problem will be run, as plain printable data. Planning makes the choices; running only obeys.

A step runs one kernel over one box, in three levels:

    outer loops    choose a patch. Patches are the items that threads share out.
    a patch        a few kilobytes, walked through two tables of offsets: one for its rows, one for its columns
    a tile         what the kernel moves through registers at once

Every patch of a step is the same, and so is every tile. Where they do not divide a loop, the last one moves back to
overlap its neighbour, and some elements are written twice with the same value. So a kernel has no tails.
"""

from __future__ import annotations

import math
import textwrap
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from restride.blocks import ceil_div
from restride.cpu.plan.kernels import PipelineKernel, RowKernel, TileKernel
from restride.cpu.plan.places import Band, Place
from restride.nests.loops import Loop, volume

_COST_PER_THREAD = 224 << 10  # below this, handing work over costs what it saves
_COST_PER_LANE = 16  # of a row kernel's vector


class Axis(NamedTuple):
    """One side of a patch."""

    along: tuple[Loop, ...]  # fastest first; a tile takes consecutive steps of this nest
    repeats: tuple[Loop, ...]  # further loops, each step of which takes its own tiles

    def tiles(self, side: int) -> int:
        return ceil_div(volume(self.along), side) * volume(self.repeats)

    def __str__(self) -> str:
        return _listed(self.along) + (f", repeated {_listed(self.repeats)}" if self.repeats else "")


class Outer(NamedTuple):
    loop: Loop
    chunk: int  # steps of the loop that lie within one patch

    def patches(self) -> int:
        return ceil_div(self.loop.size, self.chunk)

    def __str__(self) -> str:
        return str(self.loop) + (f" by {self.chunk}" if self.chunk > 1 else "")


class Segments(NamedTuple):
    """The memory of one operand that a patch touches: equal runs, at the offsets of a nest."""

    length: int
    starts: tuple[Loop, ...]


class Work(NamedTuple):
    patches: int
    cost: int  # of each: roughly, in bytes that a plain copy would read and write in that time


class Step(NamedTuple):
    strategy: str
    kernel: TileKernel
    origin: tuple[int, ...]
    outer: tuple[Outer, ...]  # fastest first
    rows: Axis
    cols: Axis
    flush: Segments | None  # where a patch goes in bulk, or once staged. Rows and columns then address the buffer.
    prefetch: tuple[Segments, ...]  # what a patch touches of each operand that the kernel prefetches
    onward: tuple[int, ...] = ()  # within a pipeline: the bytes from each of those to what is prefetched instead
    indexed: int = 0  # for a kernel that is: which of the outer loops without a table
    lead: int = 1  # for a kernel whose patches are whole slices: how many of them ahead it prefetches

    @property
    def tiles_per_patch(self) -> int:
        return self.rows.tiles(self.kernel.tile.rows) * self.cols.tiles(self.kernel.tile.cols)

    @property
    def work(self) -> Work:
        (src, dst, *_), (rows, cols, depth, *_), tiles = self.kernel.transfer, self.kernel.tile, self.tiles_per_patch
        nbytes = tiles * rows * cols * depth * (dst.bits + (src.bits if src else 0)) // 8
        return Work(math.prod(map(Outer.patches, self.outer)), nbytes if self.kernel.bulk else max(nbytes, tiles * 32))

    @property
    def needs_alignment(self) -> bool:
        return self.kernel.streams and not (self.flush or self.kernel.realigns)

    def __str__(self) -> str:
        lines = [f"{self.strategy}: {self.kernel}", f"  loops  {_listed(self.outer)}", f"  rows   {self.rows}"]
        if self.cols.along or self.cols.repeats:
            lines.append(f"  cols   {self.cols}")
        return "\n".join(lines)


class RowStep(NamedTuple):
    kernel: RowKernel
    band: Band[int]
    places: tuple[Place[int], ...]  # one for each of the formula's arrays
    band_rows: int

    @property
    def positions(self) -> int:
        return ceil_div(self.band.length, self.band.run)

    @property
    def strategy(self) -> str:
        return self.kernel.direction

    @property
    def needs_alignment(self) -> bool:
        return self.kernel.streams

    @property
    def work(self) -> Work:
        bands = ceil_div(self.band.rows, self.band_rows)
        return Work(bands, ceil_div(self.band.rows * self.positions * self.band.run * _COST_PER_LANE, bands))

    def __str__(self) -> str:
        return f"{self.strategy}: {self.band.rows} of {self.band.length}, {self.kernel}"


class Slot(NamedTuple):
    """An address that a pipeline passes on: one of its own operands at the current patch, or some other memory."""

    base: int
    offset: int = 0  # in bytes


SCRATCH, CONSTANTS = 8, 9  # as bases. Those below them are a pipeline's operands.


class Moving(NamedTuple):
    """An operand of a pipeline."""

    array: int  # which of the launch's it is; or -1 for one with no memory, whose address is just its offset
    bits: int  # of an element. From one patch to the next it moves by whole bytes.


class Call(NamedTuple):
    step: Step | RowStep
    slots: tuple[Slot, ...]


@dataclass(frozen=True)
class Pipeline:
    """Several steps that are run in order on each patch, passing it on through buffers."""

    origin: tuple[int, ...]
    outer: tuple[Loop, ...]
    operands: tuple[Moving, ...]
    calls: tuple[Call, ...]
    buffer_bytes: int

    kernel = PipelineKernel()

    @property
    def work(self) -> Work:
        cost = sum(math.prod(step.work) for step, _ in self.calls)
        return Work(volume(self.outer) * self.shares, cost // self.shares)

    @property
    def shares(self) -> int:
        """Into which threads may divide a patch. Those of a lone call are its own patches, or bands."""
        (first, _), *others = self.calls
        return 1 if others else first.work.patches

    @property
    def strategy(self) -> str:
        over_rows = [step for step, _ in self.calls if isinstance(step, RowStep)]
        return (over_rows or self.calls[-1])[0].strategy

    @property
    def needs_alignment(self) -> bool:
        return any(step.needs_alignment for step, _ in self.calls)

    def __str__(self) -> str:
        steps = "\n".join(str(step) for step in dict.fromkeys(step for step, _ in self.calls))
        return f"for each of {_listed(self.outer)}\n{textwrap.indent(steps, '  ')}"


class Schedule(NamedTuple):
    steps: tuple[Step | Pipeline, ...]  # in any order: two that write the same slot write the same value
    prelude: Schedule | None = None  # is finished first
    shared_bytes: int = 0  # of one more array, through which a prelude hands on what it found

    @property
    def strategies(self) -> list[str]:
        return list(dict.fromkeys(step.strategy for step in self.steps))

    @property
    def all_steps(self) -> tuple[Step | Pipeline, ...]:
        return (self.prelude.all_steps if self.prelude else ()) + self.steps

    @property
    def kernels(self) -> list[Hashable]:
        """Each once, and then those that the pipelines call."""
        called = [call.step for step in self.all_steps if isinstance(step, Pipeline) for call in step.calls]
        return list(dict.fromkeys([step.kernel for step in self.all_steps] + [step.kernel for step in called]))

    @property
    def threads(self) -> int:
        return threads_for([step.work for step in self.steps])

    @property
    def needs_alignment(self) -> bool:
        """Whether the first output must start on a cache line."""
        return any(step.needs_alignment for step in self.steps)


def in_turn(passes: Sequence[Sequence[Step | Pipeline]], shared_bytes: int) -> Schedule:
    """Each pass is finished before the next begins."""
    *earlier, last = passes
    return Schedule(tuple(last), in_turn(earlier, 0) if earlier else None, shared_bytes)


def threads_for(works: Sequence[Work]) -> int:
    """The most that would pay."""
    return max(1, min(sum(map(math.prod, works)) // _COST_PER_THREAD, sum([work.patches for work in works])))


def _listed(loops: Sequence[object]) -> str:
    return " x ".join(map(str, loops)) or "1"
