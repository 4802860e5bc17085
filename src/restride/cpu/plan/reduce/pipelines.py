"""What is done to one patch of rows: stage the inputs that need it, run the row kernel, and unstage the output."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple, cast

from restride.arithmetic.reductions import DIAGONAL, Formula
from restride.arithmetic.terms import Scope
from restride.cpu.plan.choices import chosen
from restride.cpu.plan.machine import LINE
from restride.cpu.plan.map.caches import CachePlanner
from restride.cpu.plan.places import Place, unblocked
from restride.cpu.plan.reduce.forms import Form, digits_of
from restride.cpu.plan.reduce.parts import Part
from restride.cpu.plan.reduce.staging import Array, Buffer
from restride.cpu.plan.reduce.steps import Found, row_step
from restride.cpu.plan.schedule import SCRATCH, Call, Moving, Pipeline, RowStep, Slot
from restride.dtypes import DType
from restride.layout import Layout
from restride.nests.loops import DST


class PipelinePlanner(NamedTuple):
    caches: CachePlanner
    working: DType
    terms: tuple[str, ...]  # that are applied to the output, which is staged for them
    operands: tuple[Moving, ...]
    form: Form
    order: Layout  # which numbers the elements of a row

    def pipeline(self, formula: Formula, patch: Part, arrays: Mapping[str, Array]) -> Pipeline:
        form, length = self.form, self.order.size
        buffer = Buffer.of(form, patch, self.order, self.working.itemsize)
        found, loads, stores, stored, used = dict[str, Found](), list[Call](), list[Call](), length, 0
        for name, scope in formula.arrays.items():
            array, is_output = arrays[name], name in formula.outputs
            slot, dtype = array.slot, array.row.dtype
            if scope is Scope.ROW:
                found[name] = Found(slot, dtype, unblocked(1))
            elif name == DIAGONAL:
                stride = next((stride for _, stride in digits_of(array.row, self.order) or ()), 1)
                found[name] = Found(slot, dtype, unblocked(patch.pitch(slot.base), stride * form.run))
            elif direct := self._where_it_lies(array, patch, is_output):
                found[name], stored = direct, form.stored(array.row) if is_output else stored
            else:
                slot, dtype = Slot(SCRATCH, used), dtype if dtype.family == "bool" else self.working
                found[name] = Found(slot, dtype, cast(Place[int], form.place(buffer.digits, buffer.pitch)))
                calls = buffer.moves(array, slot, dtype, self.caches, self.terms if is_output else None)
                (stores if is_output else loads).extend(calls)
                used += buffer.nbytes
        step = row_step(self.caches, formula, self.working, form, patch.size, length, stored, found)
        if next(iter(found.values())).slot.base == DST and self._streams(patch, step):
            step = step._replace(kernel=dataclasses.replace(step.kernel, streams=True))
        call = Call(step, tuple(each.slot for each in found.values()))
        return Pipeline(patch.origin, patch.outer, self.operands, (*loads, call, *stores), used)

    def stages(self, formula: Formula, patch: Part, arrays: Mapping[str, Array]) -> bool:
        """Whether any of the arrays would go through a buffer."""
        names = formula.arrays.keys() - {DIAGONAL}
        return not all(self._where_it_lies(arrays[name], patch, name in formula.outputs) for name in names)

    def _where_it_lies(self, array: Array, patch: Part, is_output: bool) -> Found | None:
        """None if the array must be staged."""
        if patch.whole or len(patch.inside) > 1 or (is_output and self.terms):
            return None
        form, slots = self.form, self.form.stored(array.row) if is_output else self.order.size
        pitch = patch.pitch(array.slot.base) if patch.inside else min(form.run, slots)
        has_holes = pitch != min(form.run, slots) or slots % pitch  # which a store of several rows would write
        if is_output and form.direction == "several rows" and has_holes:
            return None
        digits, own = digits_of(array.row, self.order), (array.slot, array.row.dtype)
        if form.direction == "along rows" and digits and not any(stride for _, stride in digits):
            return Found(*own, unblocked(pitch), is_broadcast=True)
        if form.direction == "across rows" and not pitch and (place := form.place(digits, 1)):
            return Found(*own, place._replace(row=0), is_broadcast=True)
        place = form.place(digits, pitch)
        return Found(*own, place) if place else None

    def _streams(self, patch: Part, step: RowStep) -> bool:
        """It takes whole, aligned vectors. It pays only if the inner loop finishes each line that it begins."""
        form, (machine, choices, _, aligned), band, place = self.form, self.caches, step.band, step.places[DST]
        steps = [patch.origin[DST], *[loop.strides[DST] for loop in patch.outer], place.row * form.rows_per_vector]
        steps += [place.position, place.block_stride] if band.length > form.run else []
        fits = band.stored % form.run == 0 and not any(step % form.lanes for step in steps)
        follows_on = step.kernel.row_by_row or place.row * form.rows_per_vector == form.lanes
        pays = self.caches.spills and (follows_on or step.kernel.dtypes[DST].nbytes(form.lanes) % LINE == 0)
        return machine.streams and aligned and fits and chosen(choices.streams, pays)
