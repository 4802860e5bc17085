"""Planning a formula over rows: the elements that share all indices but those of the axes.

One kernel does the arithmetic, in the form that suits the first input (`forms`), on a patch of rows at a time
(`parts`). An array that does not lie as that form wants is staged: the ordinary reorder kernels copy its patch into a
buffer, or out of one, converting and padding as they go (`staging`).

A row that is too long to keep in the cache is cut into chunks, and done by the three formulas of `Formula.in_chunks`.
They pass on their results in a table with a plane of chunks x rows for each reduction. The chunks depend on the problem
alone, never on the number of threads, and so does the result.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import accumulate

from restride.arithmetic.reductions import DIAGONAL, Formula
from restride.arithmetic.softmax import formula_of
from restride.arithmetic.transfer import Transfer
from restride.blocks import ceil_div
from restride.cpu.plan.choices import Choices, chosen
from restride.cpu.plan.machine import Machine
from restride.cpu.plan.map.caches import CachePlanner
from restride.cpu.plan.reduce.forms import LEAST_ROWS_ACROSS, digits_of, form_for, in_order
from restride.cpu.plan.reduce.parts import Cut, Part, by_source, numbered
from restride.cpu.plan.reduce.pipelines import PipelinePlanner
from restride.cpu.plan.reduce.staging import Array, generic_steps
from restride.cpu.plan.schedule import Moving, Pipeline, Schedule, Slot, Step, in_turn
from restride.layout import Layout
from restride.nests.boxes import element_boxes, joined, padding_boxes, restricted
from restride.nests.loops import DST, SRC, Loop, simplified, volume
from restride.problem import RowProblem
from restride.problem.masks import diagonal_of

_STAGED_BYTES = 32 << 10  # of a patch that goes through buffers, where rows are short enough
_MOST_BYTES = 1 << 20  # of the rows that are taken together. Longer ones are cut into chunks.
_CHUNK_BYTES = 64 << 10
_ROWS_OF_CHUNKS = 1024  # of a patch, across rows: several bands, so that the stages overlap
_LEAST_CALL = 256  # elements: fewer are not worth a call of the kernel, and are gathered with others


def schedule_rows(problem: RowProblem, machine: Machine, choices: Choices, *, aligned: bool) -> Schedule:
    return _RowPlanner(problem, CachePlanner(machine, choices, problem.operands_bytes, aligned)).schedule()


class _RowPlanner:
    """Its operands are the signature's arrays, then any diagonal, and last the table of a row that is cut up."""

    def __init__(self, problem: RowProblem, caches: CachePlanner) -> None:
        self._problem, self._caches, self._formula = problem, caches, formula_of(problem)
        self._layouts, self._itemsize = problem.signature.arrays, problem.working.itemsize
        self._dst, self._lanes = next(iter(self._layouts.values())), caches.machine.vector_bytes // self._itemsize
        moving = [Moving(k, layout.dtype.bits) for k, layout in enumerate(self._layouts.values())]
        self._origin, self._linear, table = [0] * len(moving), None, Moving(len(moving), problem.working.bits)
        if problem.causal:
            diagonal = diagonal_of(self._dst.shape, problem.causal)
            self._linear, self._layouts[DIAGONAL] = len(moving), diagonal.layout
            moving.append(Moving(-1, 8))
            self._origin.append(-diagonal.last_shown)
        self._operands = (*moving, table)

    def schedule(self) -> Schedule:
        axes, choices, lanes = self._problem.axis, self._caches.choices, self._lanes
        dst, src, *_ = layouts = [*self._layouts.values()]
        if not dst.size:
            return Schedule(())
        rows = [restricted(layout, axes) for layout in layouts]
        batch = [restricted(layout, [dim for dim in range(dst.ndim) if dim not in axes]) for layout in layouts]
        length, count = rows[DST].size, batch[DST].size
        runs_along = next((dim in axes for dim, _, stride in src.blocks if stride), True)
        across = chosen(choices.across, not runs_along and 2 * count > lanes)
        least = min(count, LEAST_ROWS_ACROSS) if across or not runs_along else 1
        longest = (choices.longest_row or _MOST_BYTES) // self._itemsize
        short = lanes * 3 // 4 if across else _LEAST_CALL // length
        pitch = next((loop.strides[SRC] for loop in by_source(simplified(next(element_boxes(batch))))), 0)
        if length * (ceil_div(least, lanes) * lanes if across else least) > longest:
            positions = max(1, (choices.block or _CHUNK_BYTES) // (least * self._itemsize))
            chunks = Cut(positions, longest // least, lanes, positions, self._linear).parts(rows)
            return self._in_chunks(
                self._patches(Cut(_ROWS_OF_CHUNKS if across else least, 1, lanes, short, self._linear), batch),
                chunks,
                pitch,
                across,
            )

        planner, arrays = self._planner(rows[SRC], pitch, across), self._arrays(rows)
        cut = Cut(count, longest // length, planner.form.rows_per_vector, short, self._linear)
        patches = self._patches(cut, batch)  # each is a whole loop, which threads share out by bands
        if any(planner.stages(self._formula, patch, arrays) for patch in patches):
            goal = max(least, (choices.block or _STAGED_BYTES) // (length * self._itemsize))
            patches = self._patches(cut._replace(goal=goal), batch)
        written = list(dst.shape)
        if len(axes) == 1:
            written[axes[0]] = planner.form.stored(rows[DST])
        return Schedule((*[planner.pipeline(self._formula, patch, arrays) for patch in patches], *self._fills(written)))

    def _patches(self, cut: Cut, batch: Sequence[Layout]) -> list[Part]:
        return [part._replace(origin=_added(part.origin, self._origin)) for part in cut.parts(batch)]

    def _planner(self, source: Layout, pitch: int, across: bool) -> PipelinePlanner:
        """For rows whose first input lies so, `pitch` apart."""
        problem, order = self._problem, in_order(source)
        form = form_for(self._lanes, order.size, digits_of(source, order), pitch, across=across)
        return PipelinePlanner(self._caches, problem.working, tuple(problem.terms), self._operands, form, order)

    def _arrays(self, rows: Sequence[Layout]) -> dict[str, Array]:
        return {name: Array(Slot(k), row) for k, (name, row) in enumerate(zip(self._layouts, rows, strict=True))}

    def _fills(self, written: Sequence[int]) -> list[Step]:
        """Of the padding, from these indices on."""
        boxes = padding_boxes(self._dst, written)
        return generic_steps(self._caches.machine, Transfer.copy(None, self._dst.dtype), boxes)

    def _in_chunks(self, patches: Sequence[Part], chunks: Sequence[Part], pitch: int, across: bool) -> Schedule:
        row_starts = [0, *accumulate(patch.size * volume(patch.outer) for patch in patches)]
        chunk_starts = [0, *accumulate(volume(chunk.outer) for chunk in chunks)]
        count, plane = row_starts[-1], chunk_starts[-1] * row_starts[-1] * self._itemsize
        reducing, merging, mapping = self._formula.in_chunks
        of_chunks = Layout._strided(chunk_starts[-1:], self._problem.working, [count])  # one row's, in a plane
        table = {name: Array(Slot(len(self._layouts), k * plane), of_chunks) for k, name in enumerate(reducing.outputs)}

        def over_chunks(formula: Formula, chunk_pitch: int) -> Iterator[Pipeline]:
            for chunk, first_chunk in zip(chunks, chunk_starts, strict=False):
                sizes, strides = [loop.size for loop in chunk.inside], [loop.strides for loop in chunk.inside]
                types = [layout.dtype for layout in self._layouts.values()]
                rows = [Layout._strided(sizes, dtype, [each[k] for each in strides]) for k, dtype in enumerate(types)]
                rows = [*map(joined, rows, chunk.whole)] or rows
                planner = self._planner(rows[SRC], pitch, across)
                for patch, first_row in zip(patches, row_starts, strict=False):
                    origin = (*_added(patch.origin, chunk.origin), first_chunk * chunk_pitch + first_row)
                    outer = (*numbered(patch.outer, patch.size), *numbered(chunk.outer, chunk_pitch))
                    yield planner.pipeline(
                        formula, patch._replace(origin=origin, outer=outer), self._arrays(rows) | table
                    )

        # The merged results take the place of the first chunk's.
        still, arrays = (0,) * len(self._layouts), table | {f"{name} of chunks": each for name, each in table.items()}
        merge = self._planner(of_chunks, 1, True).pipeline(
            merging, Part((*still, 0), (Loop(count, (*still, 1)),), ()), arrays
        )
        last: list[Step | Pipeline] = [*over_chunks(mapping, 0), *self._fills(self._dst.shape)]
        return in_turn([[*over_chunks(reducing, count)], [merge], last], len(table) * plane)


def _added(first: Sequence[int], second: Sequence[int]) -> tuple[int, ...]:
    return tuple(map(sum, zip(first, second, strict=True)))
