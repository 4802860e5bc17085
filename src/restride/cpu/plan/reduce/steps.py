"""One call of the row kernel: the size of its bands, the order of its loops, and what it prefetches and keeps."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from restride.arithmetic.reductions import Formula
from restride.arithmetic.terms import Scope
from restride.blocks import ceil_div
from restride.cpu.plan.kernels import RowKernel
from restride.cpu.plan.map.caches import CachePlanner
from restride.cpu.plan.places import Band, Place, is_blocked
from restride.cpu.plan.reduce.forms import Form
from restride.cpu.plan.schedule import RowStep, Slot
from restride.dtypes import DType

_LONG_ROW = 4  # positions, from which starting on each row costs less than keeping its sums in memory
# The columns of a band whose peaks are all that is wanted, so that nothing is kept of it however long its rows are.
# They are the most that fit `scratch.MOST_COLUMNS` and fill whole vectors of results.
_COMPARED_COLUMNS = 64
_KEPT_ROW = 256  # positions. What is kept of a longer row leaves the first cache.
# The share of the last cache from which to prefetch. That costs a tenth while the cache is ours, and halves the time
# when other programs have taken it.
_PREFETCHED = 0.25
_LEAD = 96  # vectors: their arithmetic takes longer than a trip to memory


class Found(NamedTuple):
    """Where the row kernel finds an array."""

    slot: Slot
    dtype: DType
    place: Place[int]
    is_broadcast: bool = False  # across the lanes of each vector


def row_step(
    caches: CachePlanner, formula: Formula, working: DType, form: Form, rows: int, length: int, stored: int,
    found: Mapping[str, Found], compares: DType | None = None,
) -> RowStep:  # fmt: skip
    """For so many rows of this length. `found` has the formula's arrays, in their order. It does not stream."""
    positions = ceil_div(length, form.run)
    prefetches = caches.traffic > caches.machine.last_cache_bytes * _PREFETCHED
    is_compared = formula.only_compares and form.run > 1
    columns = _COMPARED_COLUMNS if is_compared else form.columns(length, is_far=prefetches)
    columns = min(columns, ceil_div(rows, form.rows_per_vector))
    broadcasts = tuple([name for name, each in found.items() if each.is_broadcast])
    walked = [
        found[name].place for name, scope in formula.arrays.items() if scope is Scope.ELEMENT and name not in broadcasts
    ]
    is_contiguous = all(place.position == form.run and not is_blocked(place) for place in walked)
    long_row = _LONG_ROW * (2 if is_compared else 1)  # since its unrolled loop takes longer to start
    row_by_row = form.direction == "along rows" and is_contiguous and positions >= long_row
    lead = _LEAD if row_by_row else ceil_div(_LEAD, columns)
    if is_contiguous and (lead > positions or not row_by_row):  # the same place in later rows
        lead = ceil_div(lead, positions) * positions
    band = Band(rows, length, stored, form.run, columns, lead)

    # What leaves the first cache costs as much to keep as to read again, and a store besides. But to decode it
    # twice pays only where there is little other arithmetic.
    is_working = all(found[name].dtype is working for name in formula.inputs)
    is_long, is_light = row_by_row and positions > _KEPT_ROW, len(formula.reductions) == 1
    rereads = (is_long or form.direction == "across rows") if is_light else is_long and is_working
    # Short rows that are only reduced would spend their time on those stores. But a result that is written early may
    # take the place of an element, as where chunks are merged, and that could not be read again.
    writes_early = len({term.stage for term in formula.outputs.values()}) > 1
    rereads |= not (formula.maps or is_long or writes_early)
    reads_first = bool(formula.reductions) and not rereads
    places = [
        each.place._replace(margin=_margin(form, each, band, name in formula.outputs, reads_first))
        for name, each in found.items()
    ]
    dtypes, has_blocks = tuple([each.dtype for each in found.values()]), any(map(is_blocked, places))
    flags = prefetches, rereads, False, has_blocks
    kernel = RowKernel(formula, form.direction, row_by_row, working, form.lanes, dtypes, broadcasts, *flags, compares)
    return RowStep(kernel, band, tuple(places), columns * form.rows_per_vector)


def _margin(form: Form, array: Found, band: Band[int], is_output: bool, reads_first: bool) -> int:
    """A load may take in whatever lies before the end of its band's last row.

    A store may spill into the next row of its band if that follows at once, since it will be written later. In place
    that takes `reads_first`: that a band is read for the last time before any of it is written.
    """
    pitch, length = array.place.row, band.stored if is_output else band.length
    tail = (length - 1) % form.run + 1
    if tail == form.lanes or array.is_broadcast:
        return 0
    may_spill = not is_output or tail == form.run or (pitch == length and reads_first)
    return ceil_div(form.lanes - tail, pitch) if may_spill and pitch > 0 else band.rows
