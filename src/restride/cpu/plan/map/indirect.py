"""A pass with an indirect dimension: the map of one slice, inside one more loop whose offsets are looked up."""

from __future__ import annotations

import math
from collections.abc import Iterable

from restride.blocks import Block
from restride.cpu.plan.choices import Choices, chosen
from restride.cpu.plan.kernels import Slices
from restride.cpu.plan.machine import LINE, Machine
from restride.cpu.plan.map.caches import CachePlanner
from restride.cpu.plan.map.planner import from_starts
from restride.cpu.plan.map.tiles import TilePlanner, is_left_to_run_time
from restride.cpu.plan.schedule import OFFSETS, Call, NestStep, Outer, Slot, TileStep
from restride.ir.maps import Map, map_of
from restride.ir.passes import Index, Pass
from restride.layout import Layout
from restride.nests.boxes import boxes_of, padding_boxes
from restride.nests.loops import DST, SRC, Box, Loop

_SHARED_LINES_BYTES = 1 << 10  # of a cache block where slices share cache lines, which must last until the next slice

# No hardware prefetcher can predict where a slice lies, so each slice is prefetched one memory latency ahead.
_PREFETCH_COST = 8 << 10  # the work that is done in that time; see `Work`
_MAX_PREFETCH_SLICES = 32


def plan_indirect(planned: Pass, machine: Machine, choices: Choices, *, aligned: bool) -> list[Call]:
    (output,) = planned.stores
    mapping, operands = map_of(planned, output)
    dst = operands[DST].layout
    index = operands[DST].indirect or operands[SRC].indirect
    assert isinstance(index, Index)
    axis = index.axis
    count = planned.shape[axis]
    if not (count and dst.size):
        return []
    first_slices = [_first_slice(operand.layout, axis) for operand in operands]
    bit_strides = [_bit_strides(operand.layout, axis) for operand in operands]
    shares_lines = any(0 < stride < 8 * LINE for strides in bit_strides for stride in strides)
    knows_parity = not any(stride % 8 for strides in bit_strides for stride in strides)
    dst_slice = first_slices[DST]
    slots = count * math.prod(dst_slice.padded_shape)
    at_run_time = not knows_parity or is_left_to_run_time(slots, choices)
    caches = CachePlanner(machine, choices)
    if not at_run_time:
        keeps_alignment = not any(stride % (8 * LINE) for stride in bit_strides[DST])
        traffic = sum(layout.dtype.nbytes(slots) for layout in first_slices)
        caches = _adapted(CachePlanner(machine, choices, traffic, aligned and keeps_alignment), shares_lines)
    planner = TilePlanner(mapping, machine, caches.choices, caches, at_run_time, knows_parity)

    def for_slices(slices: Slices, planner: TilePlanner, boxes: Iterable[Box]) -> list[TileStep | NestStep]:
        return [_indexed(step, count, shares_lines, slices) for step in planner.steps(from_starts(boxes, operands))]

    pads = output in planned.fills
    steps = []
    if operands[SRC].layout.size:
        boxes = list(boxes_of(first_slices, pads=pads and planner.fuses_padding, tabulates=knows_parity))
        if pads and not planner.fuses_padding:
            boxes += padding_boxes(dst_slice, dst_slice.shape)
        steps += for_slices("moved" if index.can_skip else "all", planner, boxes)
    if operands[SRC].indirect and index.can_skip:
        zeroing = planner._replace(map=Map.filling(dst.dtype, 0))
        steps += for_slices("skipped", zeroing, boxes_of([dst_slice], pads=False, tabulates=knows_parity))
        if pads:
            steps += for_slices("skipped", planner, padding_boxes(dst_slice, dst_slice.shape))
    if pads:
        starts = [*dst.padded_shape[:axis], count, *dst.padded_shape[axis + 1 :]]
        steps += planner.steps(from_starts(padding_boxes(dst, starts), operands))
    arrays = [Slot(operand.array) for operand in operands]
    return [Call(step, (*arrays[: len(step.kernel.map.operands)], Slot(OFFSETS))) for step in steps]


def _bit_strides(layout: Layout, axis: int) -> list[int]:
    blocks = layout.dim_blocks[axis] if layout.strides is None else layout.written_blocks[axis]
    return [abs(stride) * layout.dtype.bits for _, stride in blocks]


def _adapted(caches: CachePlanner, shares_lines: bool) -> CachePlanner:
    """Adapt the choices to slices that may start anywhere."""
    choices = caches.choices
    if shares_lines:
        choices = choices._replace(
            block=choices.block or _SHARED_LINES_BYTES,
            streams=chosen(choices.streams, False),
            prefetch=False,
            dst_prefetch=False,
        )
    if caches.exceeds_cache:  # The hardware cannot prefetch from one slice to the next, however long they are.
        choices = choices._replace(prefetch=chosen(choices.prefetch, True))
    return caches._replace(choices=choices)


def _first_slice(layout: Layout, axis: int) -> Layout:
    shape = (*layout.shape[:axis], 1, *layout.shape[axis + 1 :])
    if layout.strides is not None:
        return Layout._strided(shape, layout.dtype, layout.strides)
    dims = [*layout.written_blocks[:axis], (Block(1, 0),), *layout.written_blocks[axis + 1 :]]
    return Layout._assemble(shape, layout.dtype, dims, None)


def _indexed(step: TileStep | NestStep, count: int, shares_lines: bool, slices: Slices) -> TileStep | NestStep:
    """Add the loop over slices: innermost if they share cache lines, and otherwise outermost."""
    if isinstance(step, NestStep):
        return NestStep(step.kernel._replace(indexed=True, slices=slices), step.box, count, shares_lines)
    loop = Outer(Loop(count, (0,) * len(step.origin)), 1)
    untabled = [outer for outer in step.outer if not outer.loop.table]
    return step._replace(
        kernel=step.kernel._replace(indexed=True, one_cache_block=not step.outer, slices=slices),
        outer=(loop, *step.outer) if shares_lines else (*step.outer, loop),
        indexed=0 if shares_lines else len(untabled),
        prefetch_distance=max(1, min(_MAX_PREFETCH_SLICES, _PREFETCH_COST // step.work.cost)),
    )
