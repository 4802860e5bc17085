"""A take or a put is the reorder of one slice, with one more loop around its patches, whose offsets are looked up."""

from __future__ import annotations

import math
from collections.abc import Iterable

from restride.arithmetic.transfer import Transfer, transfer_of
from restride.cpu.plan.choices import Choices, chosen
from restride.cpu.plan.kernels import Slices
from restride.cpu.plan.machine import LINE, Machine
from restride.cpu.plan.map.caches import CachePlanner
from restride.cpu.plan.map.tiles import GENERIC_BELOW, TilePlanner
from restride.cpu.plan.schedule import Outer, Step
from restride.layout import Layout
from restride.nests.boxes import boxes_of, from_whole_bytes, padding_boxes
from restride.nests.loops import DST, Box, Loop
from restride.problem import IndexedProblem, TakeProblem

_CLOSE_PATCH = 1 << 10  # bytes, where slices share lines: the patch's lines must last until the next slice is done

# No CPU can guess where a slice lies, so it is asked for as long before its turn as memory takes to answer.
_LEAD_COST = 8 << 10  # the work that is done in that time; see `Work`
_MOST_LEAD = 32  # slices


def indexed_steps(problem: IndexedProblem, machine: Machine, choices: Choices, aligned: bool) -> list[Step]:
    sides, dst, (axis,) = [problem.held_still(name, 1) for name in ("dst", "src")], problem.dst, problem.axis
    if not (problem.count and dst.size):
        return []
    bits = [[abs(s) * side.dtype.bits for _, s in dim] for side, dim in zip(sides, problem.along.values(), strict=True)]
    is_close = any(0 < step < 8 * LINE for side in bits for step in side)
    keeps_halves = not any(step % 8 for side in bits for step in side)
    slots, transfer = problem.count * math.prod(sides[DST].padded_shape), transfer_of(problem)
    traffic = sum(side.dtype.nbytes(slots) for side in sides)
    choices = choices._replace(block=choices.block or (_CLOSE_PATCH if is_close else None))
    is_apart = not any(step % (8 * LINE) for step in bits[DST])
    if is_close:
        choices = choices._replace(streams=chosen(choices.streams, False), prefetch=False, dst_prefetch=False)
    caches = CachePlanner(machine, choices, traffic, aligned and is_apart)
    if caches.spills:  # however long a slice is, since the next starts anywhere
        caches = caches._replace(choices=choices._replace(prefetch=chosen(choices.prefetch, True)))
    generic = not keeps_halves or chosen(choices.generic, slots < GENERIC_BELOW)
    planner = TilePlanner(transfer, machine, choices, caches, generic, keeps_halves)
    is_take = isinstance(problem, TakeProblem)

    def over(slices: Slices, planner: TilePlanner, boxes: Iterable[Box], operands: list[Layout]) -> list[Step]:
        planned = planner.steps(from_whole_bytes(boxes, operands))
        return [_indexed(step, problem.count, is_close, slices) for step in planned]

    steps = list[Step]()
    if problem.src.size:
        steps += over("moved" if problem.skips else "all", planner, boxes_of(sides, pads=is_take), sides)
    if is_take and problem.skips:
        one = sides[DST]
        zeroing = planner._replace(transfer=Transfer.filling(dst.dtype, 0))
        steps += over("skipped", zeroing, boxes_of([one], pads=False), [one])
        steps += over("skipped", planner, padding_boxes(one, one.shape), [one])
    if is_take:
        starts = [*dst.padded_shape[:axis], problem.count, *dst.padded_shape[axis + 1 :]]
        steps += planner.steps(from_whole_bytes(padding_boxes(dst, starts), [dst]))
    return steps


def _indexed(step: Step, count: int, is_close: bool, slices: Slices) -> Step:
    loop, plain = Outer(Loop(count, (0,) * len(step.origin)), 1), [each for each in step.outer if not each.loop.table]
    outer = (loop, *step.outer) if is_close else (*step.outer, loop)
    return step._replace(
        kernel=step.kernel._replace(indexed=True, one_patch=not step.outer, slices=slices),
        outer=outer,
        indexed=0 if is_close else len(plain),
        lead=max(1, min(_MOST_LEAD, _LEAD_COST // step.work.cost)),
    )
