"""What is done to one patch of rows: stage the inputs that need it, run the row kernel, and unstage the output."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple, cast

from restride.arithmetic.reductions import DIAGONAL, Formula
from restride.arithmetic.terms import Scope
from restride.blocks import ceil_div
from restride.cpu.abi import Band, Place, unblocked
from restride.cpu.plan.choices import chosen
from restride.cpu.plan.kernels import RowKernel
from restride.cpu.plan.reduce.forms import Form, digits_of
from restride.cpu.plan.reduce.parts import Part
from restride.cpu.plan.reduce.staging import Array, Buffer
from restride.cpu.plan.reorder.caches import CachePlanner
from restride.cpu.plan.schedule import SCRATCH, Call, Moving, Pipeline, RowStep, Slot
from restride.dtypes import DType
from restride.layout import Layout
from restride.nests.loops import DST

_LONG_ROW = 4  # positions, from which starting on each row costs less than keeping its sums in memory
_KEPT_ROW = 256  # positions. What is kept of a longer row leaves the first cache.
# The share of the last cache from which to prefetch. That costs a tenth while the cache is ours, and halves the time
# when other programs have taken it.
_PREFETCHED = 0.25
_LEAD = 96  # vectors: their arithmetic takes longer than a trip to memory


class _Found(NamedTuple):
    """Where the row kernel finds an array."""

    slot: Slot
    dtype: DType
    place: Place[int]
    is_broadcast: bool = False  # across the lanes of each vector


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
        found, loads, stores, stored, used = dict[str, _Found](), list[Call](), list[Call](), length, 0
        for name, scope in formula.arrays.items():
            array, is_output = arrays[name], name in formula.outputs
            slot, dtype = array.slot, array.row.dtype
            if scope is Scope.ROW:
                found[name] = _Found(slot, dtype, unblocked(1))
            elif name == DIAGONAL:
                step = next((stride for _, stride in digits_of(array.row, self.order) or ()), 1)
                found[name] = _Found(slot, dtype, unblocked(patch.pitch(slot.base), step * form.run))
            elif direct := self._where_it_lies(array, patch, is_output):
                found[name], stored = direct, form.stored(array.row) if is_output else stored
            else:
                slot, dtype = Slot(SCRATCH, used), dtype if dtype.family == "bool" else self.working
                found[name] = _Found(slot, dtype, cast(Place[int], form.place(buffer.digits, buffer.pitch)))
                calls = buffer.moves(array, slot, dtype, self.caches, self.terms if is_output else None)
                (stores if is_output else loads).extend(calls)
                used += buffer.nbytes
        call = Call(self._step(formula, patch, found, stored), tuple(each.slot for each in found.values()))
        return Pipeline(patch.origin, patch.outer, self.operands, (*loads, call, *stores), used)

    def stages(self, formula: Formula, patch: Part, arrays: Mapping[str, Array]) -> bool:
        """Whether any of the arrays would go through a buffer."""
        names = formula.arrays.keys() - {DIAGONAL}
        return not all(self._where_it_lies(arrays[name], patch, name in formula.outputs) for name in names)

    def _where_it_lies(self, array: Array, patch: Part, is_output: bool) -> _Found | None:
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
            return _Found(*own, unblocked(pitch), is_broadcast=True)
        if form.direction == "across rows" and not pitch and (place := form.place(digits, 1)):
            return _Found(*own, place._replace(row=0), is_broadcast=True)
        place = form.place(digits, pitch)
        return _Found(*own, place) if place else None

    def _step(self, formula: Formula, patch: Part, found: Mapping[str, _Found], stored: int) -> RowStep:
        form, length, positions = self.form, self.order.size, ceil_div(self.order.size, self.form.run)
        prefetches = self.caches.traffic > self.caches.machine.last_cache_bytes * _PREFETCHED
        columns = min(form.columns(length, is_far=prefetches), ceil_div(patch.size, form.rows_per_vector))
        broadcasts = tuple([name for name, each in found.items() if each.is_broadcast])
        walked = [
            found[name].place
            for name, scope in formula.arrays.items()
            if scope is Scope.ELEMENT and name not in broadcasts
        ]
        is_contiguous = all(place.position == form.run and not place.block_stride for place in walked)
        row_by_row = form.direction == "along rows" and is_contiguous and positions >= _LONG_ROW
        lead = _LEAD if row_by_row else ceil_div(_LEAD, columns)
        if is_contiguous and (lead > positions or not row_by_row):  # the same place in later rows
            lead = ceil_div(lead, positions) * positions
        band = Band(patch.size, length, stored, form.run, columns, lead)

        # What leaves the first cache costs as much to keep as to read again, and a store besides. But to decode it
        # twice pays only where there is little other arithmetic.
        is_working = all(found[name].dtype is self.working for name in formula.inputs)
        is_long, is_light = row_by_row and positions > _KEPT_ROW, len(formula.reductions) == 1
        rereads = (is_long or form.direction == "across rows") if is_light else is_long and is_working
        reads_first = bool(formula.reductions) and not rereads
        places = [
            each.place._replace(margin=self._margin(each, band, name in formula.outputs, reads_first))
            for name, each in found.items()
        ]
        slots, dtypes, *_ = zip(*found.values(), strict=True)
        flags = prefetches, rereads, slots[DST].base == DST and self._streams(patch, band, places[DST])
        kernel = RowKernel(formula, form.direction, row_by_row, self.working, dtypes, broadcasts, *flags)
        return RowStep(kernel, band, tuple(places), columns * form.rows_per_vector)

    def _margin(self, array: _Found, band: Band[int], is_output: bool, reads_first: bool) -> int:
        """A load may take in whatever lies before the end of its band's last row.

        A store may spill into the next row of its band if that follows at once, since it will be written later. In
        place that takes `reads_first`: that a band is read for the last time before any of it is written.
        """
        form, pitch, length = self.form, array.place.row, band.stored if is_output else band.length
        tail = (length - 1) % form.run + 1
        if tail == form.lanes or array.is_broadcast:
            return 0
        may_spill = not is_output or tail == form.run or (pitch == length and reads_first)
        return ceil_div(form.lanes - tail, pitch) if may_spill and pitch > 0 else band.rows

    def _streams(self, patch: Part, band: Band[int], place: Place[int]) -> bool:
        """It takes whole, aligned vectors."""
        form, (machine, choices, _, aligned) = self.form, self.caches
        steps = [patch.origin[DST], *[loop.strides[DST] for loop in patch.outer], place.row * form.rows_per_vector]
        steps += [place.position, place.block_stride] if band.length > form.run else []
        fits = band.stored % form.run == 0 and not any(step % form.lanes for step in steps)
        return machine.streams and aligned and fits and chosen(choices.streams, self.caches.spills)
