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

_SHARED_LINES_BYTES = 1 << 10  # of a cache block where slices share lines, which must last until the next slice

# No CPU can guess where a slice lies, so it is asked for as long before its turn as memory takes to answer.
_PREFETCH_COST = 8 << 10  # the work that is done in that time; see `Work`
_MAX_PREFETCH_SLICES = 32  # slices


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
    sides = [_first_slice(operand.layout, axis) for operand in operands]
    steps_in_bits = [_steps_in_bits(operand.layout, axis) for operand in operands]
    shares_lines = any(0 < step < 8 * LINE for side in steps_in_bits for step in side)
    knows_parity = not any(step % 8 for side in steps_in_bits for step in side)
    slots = count * math.prod(sides[DST].padded_shape)
    at_run_time = not knows_parity or is_left_to_run_time(slots, choices)
    caches = CachePlanner(machine, choices)
    if not at_run_time:
        keeps_alignment = not any(step % (8 * LINE) for step in steps_in_bits[DST])
        traffic = sum(side.dtype.nbytes(slots) for side in sides)
        caches = _caches(CachePlanner(machine, choices, traffic, aligned and keeps_alignment), shares_lines)
    planner = TilePlanner(mapping, machine, caches.choices, caches, at_run_time, knows_parity)

    def for_slices(slices: Slices, planner: TilePlanner, boxes: Iterable[Box]) -> list[TileStep | NestStep]:
        return [_indexed(step, count, shares_lines, slices) for step in planner.steps(from_starts(boxes, operands))]

    pads = output in planned.fills
    steps = []
    if operands[SRC].layout.size:
        boxes = list(boxes_of(sides, pads=pads and planner.fuses_padding, tabulates=knows_parity))
        boxes += padding_boxes(sides[DST], sides[DST].shape) if pads and not planner.fuses_padding else []
        steps += for_slices("moved" if index.can_skip else "all", planner, boxes)
    if operands[SRC].indirect and index.can_skip:
        one = sides[DST]
        zeroing = planner._replace(map=Map.filling(dst.dtype, 0))
        steps += for_slices("skipped", zeroing, boxes_of([one], pads=False, tabulates=knows_parity))
        steps += for_slices("skipped", planner, padding_boxes(one, one.shape) if pads else [])
    if pads:
        starts = [*dst.padded_shape[:axis], count, *dst.padded_shape[axis + 1 :]]
        steps += planner.steps(from_starts(padding_boxes(dst, starts), operands))
    arrays = [Slot(operand.array) for operand in operands]
    return [Call(step, (*arrays[: len(step.kernel.map.operands)], Slot(OFFSETS))) for step in steps]


def _steps_in_bits(layout: Layout, axis: int) -> list[int]:
    blocks = layout.dim_blocks[axis] if layout.strides is None else layout.written_blocks[axis]
    return [abs(stride) * layout.dtype.bits for _, stride in blocks]


def _caches(caches: CachePlanner, shares_lines: bool) -> CachePlanner:
    """Adapt the choices to slices that may start anywhere."""
    choices = caches.choices
    if shares_lines:
        choices = choices._replace(
            block=choices.block or _SHARED_LINES_BYTES,
            streams=chosen(choices.streams, False),
            prefetch=False,
            dst_prefetch=False,
        )
    if caches.exceeds_cache:  # The CPU cannot follow from one slice to the next, however long they are.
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
