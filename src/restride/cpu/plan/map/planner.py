"""From a pass with no groups to kernel calls."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence

from restride.blocks import Block
from restride.cpu.plan.choices import NO_CHOICES, chosen
from restride.cpu.plan.machine import Machine
from restride.cpu.plan.map.caches import CachePlanner
from restride.cpu.plan.map.tiles import GENERIC_BELOW, TilePlanner
from restride.cpu.plan.schedule import Call, Slot
from restride.ir.expr import Scope
from restride.ir.maps import Map, map_of
from restride.ir.passes import Operand, Pass, Shape
from restride.layout import Layout
from restride.nests.boxes import boxes_of, padding_boxes
from restride.nests.loops import Box


def plan_map(planned: Pass, caches: CachePlanner) -> list[Call]:
    calls = []
    for name in {**planned.stores, **planned.fills}:
        dst = planned.operands[name]
        own_caches = caches._replace(aligned=caches.aligned and dst.array == 0)
        fill = planned.fills.get(name)
        pads = name in planned.fills
        if name in planned.stores:
            mapping, operands = map_of(planned, name)
            layouts = [_per_element(operand, planned.shape) for operand in operands]
            fuses_padding = pads and mapping.src is not None
            boxes = boxes_of(layouts, pads=fuses_padding)
            calls += _calls(mapping, boxes, operands, own_caches, math.prod(dst.layout.padded_shape))
            pads = pads and not fuses_padding
        if pads:
            boxes = padding_boxes(dst.layout, dst.layout.shape)
            calls += _calls(Map.filling(dst.layout.dtype, fill), boxes, [dst], own_caches, dst.layout.padding_size)
    return calls


def padding_calls(dst: Operand, starts: Shape, fill: int | None, machine: Machine) -> list[Call]:
    """Return the calls that fill an output's padding from these indices on. A new shape compiles no new kernel."""
    boxes = padding_boxes(dst.layout, starts)
    return _calls(Map.filling(dst.layout.dtype, fill), boxes, [dst], CachePlanner(machine, NO_CHOICES), 0)


def from_starts(boxes: Iterable[Box], operands: Sequence[Operand]) -> Iterator[Box]:
    """Move boxes, whose offsets count from each operand's first element, to count from its array's address."""
    for origin, loops in boxes:
        yield Box(tuple([at + operand.start for at, operand in zip(origin, operands, strict=False)]), loops)


def _calls(
    mapping: Map, boxes: Iterable[Box], operands: Sequence[Operand], caches: CachePlanner, slots: int
) -> list[Call]:
    """Plan boxes that write so many slots in all."""
    generic = chosen(caches.choices.generic, slots < GENERIC_BELOW)
    steps = TilePlanner(mapping, caches.machine, caches.choices, caches, generic).steps(from_starts(boxes, operands))
    return [Call(step, tuple([Slot(operand.array) for operand in operands])) for step in steps]


def _per_element(operand: Operand, shape: Shape) -> Layout:
    if operand.scope is Scope.ELEMENT:
        return operand.layout
    dims = [dim or (Block(1, 0),) for dim in operand.dims]
    return Layout._assemble(shape, operand.layout.dtype, dims, None)
