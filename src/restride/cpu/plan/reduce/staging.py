"""Bringing a patch of rows into a buffer, or out of one, for an array that does not lie as the row kernel wants."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from restride.arithmetic.transfer import Conversion, Transfer
from restride.blocks import Block, Dim, ceil_div
from restride.cpu.plan.choices import Choices
from restride.cpu.plan.machine import LINE, Machine
from restride.cpu.plan.map.caches import CachePlanner
from restride.cpu.plan.map.stores import staging_pitch
from restride.cpu.plan.map.tiles import TilePlanner
from restride.cpu.plan.reduce.forms import Form, in_order
from restride.cpu.plan.reduce.parts import Part, numbered
from restride.cpu.plan.schedule import Call, Slot, Step
from restride.dtypes import DType
from restride.layout import Layout
from restride.nests.boxes import boxes_of, joined
from restride.nests.loops import DST, SRC, Box, Loop


class Array(NamedTuple):
    """One of a formula's arrays."""

    slot: Slot  # whose base is its place among a loop's strides
    row: Layout  # the patch's first


class Buffer(NamedTuple):
    """How a patch lies in scratch memory."""

    patch: Part
    order: Layout  # which numbers the elements of a row
    digits: Dim  # which place them by that number
    pitch: int  # from one row to the next
    nbytes: int

    @staticmethod
    def of(form: Form, patch: Part, order: Layout, itemsize: int) -> Buffer:
        rows, length = patch.size, order.size
        digits: Dim
        if form.direction == "across rows":
            stride = staging_pitch(ceil_div(rows, form.lanes) * form.lanes, itemsize)
            digits, pitch, slots = (Block(length, stride),), 1, length * stride
        elif form.direction == "several rows" and length > form.run:
            outer = Block(ceil_div(length, form.run), rows * form.run)
            digits, pitch, slots = (Block(form.run, 1), outer), form.run, outer.size * outer.stride
        else:
            digits, pitch, slots = (Block(length, 1),), length, length * rows
        return Buffer(patch, order, digits, pitch, ceil_div(slots * itemsize, LINE) * LINE)

    def moves(
        self, array: Array, own: Slot, dtype: DType, caches: CachePlanner, terms: tuple[str, ...] | None
    ) -> list[Call]:
        """The calls that bring an input in as `dtype`; or, given the `terms` to apply, that take an output out."""
        patch, k, row, pitch, is_output = self.patch, array.slot.base, array.row, self.pitch, terms is not None
        if len(self.digits) > 1:
            staged = Layout(row.shape, blocks=[self.digits], dtype=dtype)
        else:
            staged = _spaced(self.order, dtype, self.digits[0].stride)
        if patch.whole:
            row, staged = joined(row, patch.whole[k]), joined(staged, _spaced(in_order(patch.whole[SRC]), dtype, pitch))
            pitch *= patch.whole[SRC].size
        ends: Any = (row, k, array.slot), (staged, -1, own)  # a layout, its stride in each loop, and its slot
        (dst, src), operands, slots = zip(*(ends if is_output else ends[::-1]), strict=True)
        transfer, loops = _transfer(src.dtype, dst.dtype, terms or ()), list(numbered(patch.inside, pitch))
        boxes = [_repeated(box, loops, operands, old=transfer.accumulates) for box in boxes_of([dst, src])]
        prefetch = (DST if is_output else SRC) if caches.traffic > caches.machine.l2_bytes else None
        return [Call(step, slots) for step in generic_steps(caches.machine, transfer, boxes, prefetch)]


def generic_steps(
    machine: Machine, transfer: Transfer, boxes: Iterable[Box], prefetch: int | None = None
) -> list[Step]:
    """With generic kernels, so that a new length of row compiles nothing. They may prefetch one operand."""
    choices = Choices(prefetch=prefetch == SRC, dst_prefetch=prefetch == DST)
    return TilePlanner(transfer, machine, choices, CachePlanner(machine, choices), generic=True).steps(boxes)


def _spaced(packed: Layout, dtype: DType, stride: int) -> Layout:
    blocks = [[Block(size, step * stride) for size, step in dim] for dim in packed.dim_blocks]
    return Layout(packed.shape, blocks=blocks, dtype=dtype)


def _transfer(src: DType, dst: DType, terms: tuple[str, ...]) -> Transfer:
    if src is dst and not terms:
        return Transfer.copy(src, dst)
    return Transfer(src, dst, Conversion(terms, (), saturate=True, rounding="even"))


def _repeated(box: Box, loops: Sequence[Loop], operands: tuple[int, ...], *, old: bool = False) -> Box:
    """A row's box, for each row of a patch. With `old`, the destination is an input too."""
    more = [Loop(loop.size, tuple(loop.strides[k] for k in operands[: len(box.origin)])) for loop in loops]
    if not old or len(box.origin) <= SRC:
        return Box(box.origin, (*box.loops, *more))
    loops = (*box.loops, *more)
    nest = [Loop(o.size, (*o.strides, o.strides[DST]), o.pad, o.table and (*o.table, o.table[DST])) for o in loops]
    return Box((*box.origin, box.origin[DST]), tuple(nest))
