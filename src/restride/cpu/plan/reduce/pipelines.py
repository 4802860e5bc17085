"""What is done to one patch of rows: stage its inputs, do the arithmetic, and unstage its output."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from restride.arithmetic.transfer import Conversion, Transfer
from restride.blocks import Block, ceil_div
from restride.cpu.plan.choices import Choices
from restride.cpu.plan.kernels import Phase, RowKernel
from restride.cpu.plan.machine import Machine
from restride.cpu.plan.reorder.caches import CachePlanner
from restride.cpu.plan.reorder.stores import staging_pitch, touched_by
from restride.cpu.plan.reorder.tiles import TilePlanner
from restride.cpu.plan.schedule import NEXT, SCRATCH, Call, Pipeline, RowStep, Segments, Slot, Step
from restride.dtypes import DType
from restride.layout import Layout
from restride.nests.boxes import boxes_of, joined
from restride.nests.loops import DST, SRC, Box, Loop, simplified, volume
from restride.problem import RowProblem

_LEAD = 3072  # elements: their arithmetic takes several times as long as a trip to memory


class Part(NamedTuple):
    """A share of a box, cut into equal patches."""

    origin: tuple[int, ...]
    inside: tuple[Loop, ...]
    outer: tuple[Loop, ...]
    whole: tuple[Layout, ...] = ()  # for each operand, the dims that lie whole within every step of `inside`

    @property
    def size(self) -> int:
        return volume(self.inside) * (self.whole[DST].size if self.whole else 1)


class _Place(NamedTuple):
    """Where the arithmetic finds an operand."""

    slot: Slot
    stride: int
    dtype: DType


class _Staging(NamedTuple):
    """How one patch lies in a buffer, and what is fetched while it is copied."""

    across: bool
    pitch: int  # between rows, or if across between positions
    nbytes: int
    row: Layout
    loops: list[Loop]  # over the patch's rows, with the buffer as one more operand
    prefetches: bool
    leads: tuple[int, ...] | None  # each operand's distance to the next patch, if that is what is prefetched


class PipelinePlanner(NamedTuple):
    problem: RowProblem
    machine: Machine
    across: bool

    @property
    def vector(self) -> int:
        return self.machine.vector_bytes // self.problem.working.itemsize

    def tiles(self, transfer: Transfer, boxes: Iterable[Box], prefetch: int | None = None, lead: int = 0) -> list[Step]:
        """Generic kernels, so that a new length of row compiles nothing. They may prefetch an operand, `lead` ahead."""
        nbytes = self.machine.l2_bytes if lead else None
        choices = Choices(prefetch=prefetch == SRC, dst_prefetch=prefetch == DST, block=nbytes)
        steps = TilePlanner(transfer, self.machine, choices, CachePlanner(self.machine, choices), generic=True).steps(
            boxes
        )
        return [step._replace(prefetch=tuple(each._replace(origin=lead) for each in step.prefetch)) for step in steps]

    def pipeline(self, phase: Phase, patch: Part, rows: Sequence[Layout], plane: int = 0) -> Pipeline:
        """`rows` has the first row of the output, and then of each input."""
        staging = self._staging(patch, rows)
        places = [self._place(staging, patch, row, k) for k, row in enumerate(rows)]
        held = [*map(joined, rows, patch.whole)] or rows
        loads = [call for k in range(SRC, len(rows)) for call in self._moves(staging, held[k], k, places[k].slot)]
        stores = [] if phase == "partial" else self._moves(staging, held[DST], DST, places[DST].slot)
        calls = (*loads, self._arithmetic(phase, staging, patch, rows, places, plane), *stores)
        itemsizes = (*[row.dtype.itemsize for row in rows], 8)
        return Pipeline(patch.origin, patch.outer, itemsizes, calls, staging.nbytes * (len(rows) - 1))

    def _staging(self, patch: Part, rows: Sequence[Layout]) -> _Staging:
        working, length, count = self.problem.working, rows[DST].size, patch.size
        across = self.across or length < self.vector
        pitch = ceil_div(count if across else length, 2 * self.vector) * 2 * self.vector
        pitch = staging_pitch(pitch, working.itemsize) if across else pitch
        nbytes = pitch * (length if across else count) * working.itemsize
        row = _buffer_row(rows[SRC], working, pitch if across else 1)
        step = 1 if across else pitch
        if patch.whole:
            row, step = joined(row, _buffer_row(patch.whole[SRC], working, step)), step * patch.whole[SRC].size
        loops = list(numbered(patch.inside, step))
        # Across rows, every call fetches the next patch if both fit, since memory cannot keep up with a short burst.
        # Otherwise staging looks ahead within the patch.
        past_l2 = self.problem.operands_bytes > self.machine.l2_bytes
        looks_ahead = past_l2 and across and nbytes <= self.machine.l2_bytes // 4
        leads = patch.outer[0].strides if patch.outer else (0,) * len(rows)
        return _Staging(across, pitch, nbytes, row, loops, past_l2, leads if looks_ahead else None)

    def _place(self, staging: _Staging, patch: Part, row: Layout, k: int) -> _Place:
        """Where it lies, if that suits. Buffer 0 holds the first input and then the output, and buffer 1 the second."""
        suits = not (staging.across or patch.whole or len(patch.inside) > 1 or (k == DST and self.problem.terms))
        if suits and [simplified(box).loops for box in boxes_of([row, staging.row])] == [(Loop(row.size, (1, 1)),)]:
            return _Place(Slot(k), patch.inside[0].strides[k] if patch.inside else 0, row.dtype)
        return _Place(Slot(SCRATCH, staging.nbytes * (k > SRC)), staging.pitch, self.problem.working)

    def _moves(self, staging: _Staging, row: Layout, k: int, buffer: Slot) -> list[Call]:
        """The calls that bring an input into its buffer, or take the output out of it."""
        if buffer.base != SCRATCH:
            return []
        ends: Any = (row, k, Slot(k)), (staging.row, -1, buffer)  # a layout, its stride in each loop, and its slot
        (dst, src), operands, slots = zip(*(ends if k == DST else ends[::-1]), strict=True)
        transfer = _transfer(src.dtype, dst.dtype, tuple(self.problem.terms) if k == DST else ())
        boxes = [_repeated(box, staging.loops, operands, old=transfer.accumulates) for box in boxes_of([dst, src])]
        prefetch, lead = min(k, SRC) if staging.prefetches else None, staging.leads[k] if staging.leads else 0
        return [Call(step, slots) for step in self.tiles(transfer, boxes, prefetch, lead)]

    def _arithmetic(
        self, phase: Phase, staging: _Staging, patch: Part, rows: Sequence[Layout], places: list[_Place], plane: int
    ) -> Call:
        problem, working, length = self.problem, self.problem.working, rows[DST].size
        # Exponentials wait for their sum in the output, if it can hold them.
        held = places[DST] if places[DST].dtype is working else _Place(Slot(SCRATCH), staging.pitch, working)
        slots, strides, dtypes = zip(*places, held, strict=True)
        is_backward, zero_if_masked = len(rows) > 2, problem.masked == "zero"
        kernel = RowKernel(problem.log, is_backward, zero_if_masked, staging.across, phase, working, dtypes[:-1])
        wanted = [staging.leads and (k != DST or phase != "partial") for k in range(len(rows))]
        prefetch = tuple(_footprint(row, patch.inside, k) if wanted[k] else None for k, row in enumerate(rows))
        leads = tuple(stride * ceil_div(_LEAD, length) or _LEAD for stride in strides[:-1])
        step = RowStep(kernel, length, patch.size, strides, plane, prefetch, leads)
        return Call(step, (Slot(len(rows)), *slots, *[Slot(NEXT + k) for k in range(len(rows))]))


def numbered(loops: Sequence[Loop], stride: int) -> Iterator[Loop]:
    """The loops with one more operand, which moves on by `stride` at each step of the nest."""
    for loop in loops:
        yield Loop(loop.size, (*loop.strides, stride))
        stride *= loop.size


def _transfer(src: DType, dst: DType, terms: tuple[str, ...]) -> Transfer:
    if src is dst and not terms:
        return Transfer.copy(src, dst)
    return Transfer(src, dst, Conversion(terms, (), saturate=True, rounding="even"))


def _buffer_row(source: Layout, dtype: DType, stride: int) -> Layout:
    """A row with no padding or holes, in the source's own order, since any order gives the same row."""
    if source.is_padded:
        order = list(dict.fromkeys([*[dim for dim, _, _ in source.blocks], *range(source.ndim)]))
        strides = [math.prod(source.shape[inner] for inner in order[: order.index(dim)]) for dim in range(source.ndim)]
        source = Layout(source.shape, strides=strides)
    blocks = [[Block(size, step * stride) for size, step in dim] for dim in source.packed().dim_blocks]
    return Layout(source.shape, blocks=blocks, dtype=dtype)


def _repeated(box: Box, loops: Sequence[Loop], operands: tuple[int, ...], *, old: bool = False) -> Box:
    """A row's box, for each row of a patch. With `old`, the destination is an input too."""
    more = [Loop(loop.size, tuple(loop.strides[k] for k in operands[: len(box.origin)])) for loop in loops]
    if not old or len(box.origin) <= SRC:
        return Box(box.origin, (*box.loops, *more))
    loops = (*box.loops, *more)
    nest = [Loop(o.size, (*o.strides, o.strides[DST]), o.pad, o.table and (*o.table, o.table[DST])) for o in loops]
    return Box((*box.origin, box.origin[DST]), tuple(nest))


def _footprint(row: Layout, inside: Sequence[Loop], operand: int) -> Segments:
    steps = [(size, stride) for _, size, stride in row.blocks] + [(loop.size, loop.strides[operand]) for loop in inside]
    return touched_by([Loop(size, (stride,)) for size, stride in steps], DST, row.dtype.itemsize)
