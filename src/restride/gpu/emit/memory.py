"""Loading and storing a tile of any operand, as raw bits.

Two 4-bit elements that share a byte are moved as that byte, if the tile always has both. Otherwise each is shifted out
of its byte, or put in by two atomic operations, since the other half may be another program's, or a hole.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

from restride.blocks import Block
from restride.gpu.emit.program import Program
from restride.gpu.emit.values import Value
from restride.gpu.emit.views import View, digits, exchanged
from restride.gpu.plan.covers import Access, Lookup
from restride.gpu.plan.grids import WIDEST
from restride.nests.loops import Loop


class Index(NamedTuple):
    """The index of each element's slice, in a take or a put."""

    position: Value  # counted from 0
    is_in_range: Value
    is_allowed: Value  # It is in range, or it is skipped, or the tile has overshot the indices.


class Memory:
    """`alignments` has a power of two that divides each array's address. An array that it lacks is fully aligned."""

    def __init__(self, program: Program, alignments: Mapping[int, int]) -> None:
        self._program, self._grid, self._source, self._alignments = program, program.grid, program.source, alignments

    def offsets(self, access: Access, view: View) -> Value:
        start, within = self._offsets(access, view)
        return within + start

    def _offsets(self, access: Access, view: View, unit: int = 1) -> tuple[Value, Value]:
        """To the tile, and from there to each element of the view, in units of so many elements."""
        program, most = self._program, 8 * WIDEST // (access.dtype.bits * unit)
        within = program.within(access.track, view, unit, most)
        for track, dim in access.rest:
            index = program.at(track, view)
            within = within.computed(" + ".join([str(within), *digits(str(index), dim)]), index)
        if access.lookup and access.lookup.blocks:
            index, blocks = (
                self.index(access.lookup, view).position,
                [Block(n, s // unit) for n, s in access.lookup.blocks],
            )
            terms = digits(str(index), blocks, lambda stride: str(program.number(stride, ("looked up", stride), most)))
            within = within.computed(" + ".join([str(within), *terms]), index)
        return program.start(access.track, unit, most), within

    def index(self, lookup: Lookup, view: View) -> Index:
        program, indices, ((place, count),) = self._program, lookup.indices, lookup.indices.limits
        start, within = self._offsets(indices, view)
        given, first = program.number(count, "count"), f"{self._pointer(indices)} + {start}"
        is_given = program.at(place, view) < given
        if indices.rest or any(loop.strides[place] for loop in view.loops):
            text = f"tl.load({first} + {within}, {is_given})"
        else:  # as a scalar, since Triton 3.6 would load a tensor of one element anew for each register
            text = f"tl.broadcast_to(tl.load({first}, {program.start(place) < given}), {within.shape})"
        raw = Value(self._source, "", "int", indices.dtype.bits).computed(text, within, is_given)
        is_signed, size = indices.dtype.family == "signed", program.number(lookup.size, "size").resized(64, signed=True)
        index = raw.resized(64, signed=is_signed)
        if is_signed and lookup.negative == "wrap":
            index = (index < 0).select(index + size, index)
        is_in_range = is_given & (index >= 0) & (index < size)
        is_allowed = index < size if is_signed and lookup.negative == "skip" else is_in_range
        return Index(index.resized(program.bits), is_in_range, is_allowed | ~is_given)

    def _mask(self, access: Access, view: View, *more: Value) -> Value | None:
        in_range = [self.index(access.lookup, view).is_in_range] if access.lookup else []
        return self._program.mask((*access.limits, *self._grid.edges), view, *more, *in_range)

    def load(self, access: Access, view: View, shown: Callable[[View], Value] | None = None) -> Value:
        """It has an extent of 1 along an axis where the operand stands still. Only what is `shown` need be read."""
        moving = view.only(access.moves_along)
        own = View.by_run(moving.loops, access.track)
        if not moving.loops and not access.limits:
            return self._scalar(access)
        if any(part and part != axis for part, axis in zip(moving.axes, view.axes, strict=True)):
            return self._loaded(access, view, None)
        if self._grid.is_exact and moving != view:  # a second gather would cost more than it saves
            return self._loaded(access, moving, None)
        if pairs := self._pairs(access, own):
            both = self._loaded(access, pairs, None, unit=2)
            raw = both.computed(f"tl.reshape(tl.join({both & 15}, {both >> 4}), {own.shape})", shape=own.shape)
        else:
            raw = self._loaded(access, own, shown)
        return exchanged(raw, own, moving)

    def _scalar(self, access: Access) -> Value:
        raw = self._loaded(access, View(((),)), None)
        return raw.computed(f"tl.reshape({raw}, ())", shape=()) if raw.shape else raw

    def _loaded(self, access: Access, view: View, shown: Callable[[View], Value] | None, unit: int = 1) -> Value:
        (start, within), model = (
            self._offsets(access, view, unit),
            Value(self._source, "", "int", 8 * access.dtype.itemsize),
        )
        mask = self._mask(access, view, *[shown(view)] if shown else [])
        is_nibble = access.dtype.bits * unit < 8
        place = f"{self._pointer(access)} + " + (f"({within + start} >> 1)" if is_nibble else f"{start} + {within}")
        raw = model.computed(f"tl.load({place}, {mask})" if mask else f"tl.load({place})", within, mask or within)
        return raw.computed(f"{raw} >> {(within + start & 1).resized(8) << 2}") & 15 if is_nibble else raw

    def store(self, access: Access, view: View, raw: Value) -> None:
        moving = view.only(access.moves_along)
        own, unit = View.by_run(moving.loops, access.track), 1
        raw = exchanged(raw, moving, own)
        if pairs := self._pairs(access, own):
            halves = f"tl.split(tl.reshape(tl.broadcast_to({raw}, {own.shape}), {(*pairs.shape, 2)}))"
            low, high = (raw.computed(f"{self._source.named(halves)}[{k}]", shape=pairs.shape) for k in (0, 1))
            raw, own, unit = low & 15 | high << 4, pairs, 2
        start, within = self._offsets(access, own, unit)
        mask = self._mask(access, own)
        if access.dtype.bits * unit >= 8:
            self._source.lines.append(f"tl.store({self._pointer(access)} + {start} + {within}, {raw}, {mask})")
        else:
            self._store_nibbles(access, within + start, raw, mask)

    def _store_nibbles(self, access: Access, offsets: Value, raw: Value, mask: Value | None) -> None:
        """Atomics take whole words, which may reach past the operand, but change only its own bits."""
        nibble = offsets.cast("int", 64, f"(({self._pointer(access)}.to(tl.int64) << 1) + {offsets})")
        word = self._source.named(f"(({nibble} >> 3) << 2).to(tl.pointer_type(tl.int32))", "a")
        shift = (nibble & 7).resized(32) << 2
        for operation, operand in (("and", ~(shift.like(15) << shift)), ("or", (raw.resized(32) & 15) << shift)):
            self._source.lines.append(f'tl.atomic_{operation}({word}, {operand}, {mask}, sem="relaxed")')

    def _pointer(self, access: Access) -> str:
        return self._program.pointer(
            access.array, 8 * access.dtype.itemsize, self._alignments.get(access.array, WIDEST)
        )

    def _pairs(self, access: Access, own: View) -> View | None:
        """For a 4-bit operand, the view of its bytes, if no edge or limit ever parts the two halves of one."""
        (others, run), grid = own.axes, self._grid
        if access.dtype.bits > 4 or access.rest or not run or grid.width(access) < 8:
            return None
        first, limits = run[0], (*access.limits, *grid.edges)
        if access.lookup and any(first.strides[k] for k, _ in access.lookup.indices.limits):  # two slices
            return None
        if first.size % 2 or any(bound % (2 * first.strides[k]) for k, bound in limits if first.strides[k]):
            return None
        halved = Loop(first.size // 2, tuple([2 * stride for stride in first.strides]))
        return View((others, (halved, *run[1:])))
