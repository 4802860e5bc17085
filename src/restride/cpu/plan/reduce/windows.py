"""The calls that a pipeline makes on one window of a tensor: reorders, and the row kernel with groups for its rows."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from restride.arithmetic.reductions import Formula
from restride.arithmetic.terms import Scope
from restride.arithmetic.transfer import Conversion, Transfer
from restride.blocks import Block, Dim, ceil_div, normalized
from restride.cpu.plan.choices import Choices
from restride.cpu.plan.machine import LINE
from restride.cpu.plan.map.caches import CachePlanner
from restride.cpu.plan.map.tiles import TilePlanner
from restride.cpu.plan.places import Place, is_blocked, unblocked
from restride.cpu.plan.reduce.forms import Form, form_for
from restride.cpu.plan.reduce.steps import Found, row_step
from restride.cpu.plan.schedule import SCRATCH, Call, Slot
from restride.dtypes import DType
from restride.layout import Layout
from restride.nests.boxes import boxes_within
from restride.nests.loops import DST, SRC, Box, Loop, flattened, simplified, volume
from restride.nests.windows import Shape

_MOST_CALLS = 32  # of the row kernel, each on one line of groups. A window that would need more is staged.
_FEW_GROUPS = 4  # the fewest that are worth a vector across them
_FEW_COLUMNS = 16  # the fewest that repay finding the block of each position
_LONG_RUN = 32  # elements: the fewest that are worth reducing by themselves
_MOST_TURNED = 256 << 10  # bytes of a window's source, past which the cache has no room for a second copy
_PLAIN = Conversion((), (), saturate=True, rounding="even")


class View(NamedTuple):
    """An array as a window sees it: an operand of the pipeline, or a buffer."""

    slot: Slot  # of the byte in which the window's first element lies
    dtype: DType
    shape: Shape
    dims: Sequence[tuple[Dim, int]]  # for each dim its blocks, and the index at which the window starts
    half: int = 0  # 1 if that element is the byte's upper nibble
    onward: int = 0  # bytes to the next window
    is_aligned: bool = False  # whether every window starts a line

    @property
    def order(self) -> list[int]:
        return order_of([blocks for blocks, _ in self.dims])

    def spread(self, groups: Shape) -> View:
        """A buffer with one value for each group, as if it had one for each element."""
        dims = [(normalized([Block(group, 0), *dim]), 0) for group, (dim, _) in zip(groups, self.dims, strict=True)]
        return self._replace(dims=dims)


def order_of(dims: Sequence[Dim]) -> list[int]:
    """Which dims are the fastest in memory, given each one's blocks."""
    steps = [min([abs(stride) for size, stride in dim if stride and size > 1], default=math.inf) for dim in dims]
    return sorted(range(len(dims)), key=steps.__getitem__)


class _Rows(NamedTuple):
    """How the row kernel can read a window's groups where they lie."""

    form: Form
    place: Place[int]
    line: Loop  # of groups, which one call takes. The strides are those of the results, and of the source.
    others: tuple[Loop, ...]
    order: list[int]  # the dims of the groups, fastest first


class WindowPlanner:
    """It collects the calls, and shares out the scratch memory. `generic` is as in `TilePlanner`."""

    def __init__(self, caches: CachePlanner, working: DType, *, generic: bool) -> None:
        self.calls, self.buffer_bytes = list[Call](), 0
        self._caches, self._working, self._generic = caches, working, generic

    def buffer(self, shape: Shape, dtype: DType, order: Sequence[int]) -> View:
        """A dense one, whose dims lie in this order, fastest first."""
        dims = [((Block(size, stride),), 0) for size, stride in zip(shape, _strides(shape, order), strict=True)]
        return self._allocated(shape, dtype, dims)

    def _allocated(self, shape: Shape, dtype: DType, dims: Sequence[tuple[Dim, int]]) -> View:
        slot = Slot(SCRATCH, self.buffer_bytes)
        self.buffer_bytes += ceil_div(dtype.nbytes(math.prod(shape)), LINE) * LINE
        return View(slot, dtype, shape, dims)

    def move(
        self,
        dst: View,
        src: View,
        conversion: Conversion = _PLAIN,
        varying: Sequence[View] = (),
        *,
        streams: bool = False,
    ) -> View:
        """Reorder, and meanwhile prefetch the next window of either. Gives `dst`. It may be streamed if it is large."""
        views, (machine, choices, traffic, aligned) = [dst, src, *varying], self._caches
        is_copy = src.dtype is dst.dtype and not conversion.terms
        transfer = Transfer.copy(src.dtype, dst.dtype) if is_copy else Transfer(src.dtype, dst.dtype, conversion)
        is_far = traffic > machine.l2_bytes
        choices = choices if streams else Choices(streams=False)
        choices = choices._replace(bulk=False, staged=bool(choices.staged))  # a window is too small to gain by either
        choices = choices._replace(prefetch=is_far and bool(src.onward), dst_prefetch=is_far and bool(dst.onward))
        caches = CachePlanner(machine, choices, traffic if streams else 0, aligned and dst.is_aligned)
        boxes = [
            Box(tuple([at + view.half for at, view in zip(box.origin, views, strict=True)]), box.loops)
            for box in boxes_within(dst.shape, [view.dims for view in views])
        ]
        for step in TilePlanner(transfer, machine, choices, caches, self._generic).steps(boxes):
            onward = tuple([views[operand].onward for operand in step.kernel.prefetches])
            self.calls.append(Call(step._replace(onward=onward), tuple([view.slot for view in views])))
        return dst

    def narrow(self, dst: View, src: View, conversion: Conversion, varying: Sequence[View]) -> None:
        """A move to a type that is no wider, which may be streamed.

        If it transposes and the window is not too large, it converts in long runs first, and then turns the results.
        """
        if src.order[:1] != dst.order[:1] and src.dtype.nbytes(math.prod(src.shape)) <= _MOST_TURNED:
            src = self.move(self.buffer(src.shape, dst.dtype, src.order), src, conversion, varying)
            conversion, varying = _PLAIN, ()
        self.move(dst, src, conversion, varying, streams=True)

    def no_wider(self, src: View) -> View:
        """A source of a wider type is rounded to the working one, since a reorder would compute in its own."""
        is_wider = src.dtype.bits > self._working.bits
        return self.move(self.buffer(src.shape, self._working, src.order), src) if is_wider else src

    def reads(self, formula: Formula, layout: Layout, extents: Shape, groups: Shape) -> bool:
        """Whether the row kernel can read a tensor's first window where it lies."""
        view = View(Slot(0), layout.dtype, extents, [(dim, 0) for dim in layout.dim_blocks])
        return self._rows(formula, view, tuple(map(min, groups, extents))) is not None

    def reduce(self, formula: Formula, inputs: Mapping[str, View], groups: Shape) -> dict[str, View]:
        """A buffer of each output. The inputs with elements all lie alike.

        A group that is several runs, as a block of a matrix is, is reduced run by run, and those results are merged.
        """
        read = {name: view for name, view in inputs.items() if formula.inputs[name] is Scope.ELEMENT}
        others, src = {name: view for name, view in inputs.items() if name not in read}, next(iter(read.values()))
        runs = tuple([size if dim == src.order[0] else 1 for dim, size in enumerate(groups)])
        may_cut = formula.may_be_cut and _LONG_RUN <= math.prod(runs) < math.prod(groups)
        if may_cut and not self._rows(formula, src, groups) and self._rows(formula, src, runs):
            reducing, merging, _ = formula.in_chunks
            chunks = {f"{name} of chunks": view for name, view in self._reduced(reducing, read, runs).items()}
            return self.reduce(merging, chunks | others, tuple(map(ceil_div, groups, runs)))
        read = {name: self._readable(formula, view, groups) for name, view in read.items()}
        return self._reduced(formula, read | others, groups)

    def _readable(self, formula: Formula, src: View, groups: Shape) -> View:
        """The source if the row kernel can read it, and otherwise a copy."""
        if self._rows(formula, src, groups):
            return src
        counts, order = tuple(map(ceil_div, src.shape, groups)), src.order
        within, between = _strides(groups, order), _strides(counts, order)
        is_across = math.prod(counts) >= _FEW_GROUPS and next(
            (groups[dim] == 1 for dim in order if src.shape[dim] > 1), False
        )
        pitch, step = (1, math.prod(counts)) if is_across else (math.prod(groups), 1)
        dims = [
            (normalized([Block(group, inner * step), Block(count, outer * pitch)]), 0)
            for group, inner, count, outer in zip(groups, within, counts, between, strict=True)
        ]
        dtype = src.dtype if src.dtype.bits <= self._working.bits else self._working
        return self.move(self._allocated(src.shape, dtype, dims), src)

    def _reduced(self, formula: Formula, inputs: Mapping[str, View], groups: Shape) -> dict[str, View]:
        src = next(view for name, view in inputs.items() if formula.inputs[name] is Scope.ELEMENT)
        rows = self._rows(formula, src, groups)
        assert rows is not None
        form, place, line, others, order = rows
        counts, length = tuple(map(ceil_div, src.shape, groups)), math.prod(groups)
        views = {name: self.buffer(counts, self._working, order) for name in formula.outputs} | dict(inputs)
        places = {Scope.ELEMENT: place, Scope.ROW: unblocked(1), Scope.CALL: unblocked(0)}
        found = {
            name: Found(views[name].slot, views[name].dtype, places[scope]) for name, scope in formula.arrays.items()
        }
        # With no `onward`, a later call prefetches each window. That is enough for 16-bit elements, but wider ones are
        # worked on faster than they arrive.
        prefetches = src.slot.base != SCRATCH and (src.onward or src.dtype.bits > 16)
        caches = self._caches if prefetches else self._caches._replace(traffic=0)
        compares = src.dtype if self._compares(formula, src, form) else None
        step = row_step(caches, formula, self._working, form, line.size, length, length, found, compares)
        for result, source in zip(flattened(others, DST), flattened(others, SRC), strict=True):
            moved = {Scope.ELEMENT: source, Scope.ROW: result, Scope.CALL: 0}
            slots = [
                Slot(each.slot.base, each.slot.offset + moved[formula.arrays[name]] * each.dtype.itemsize)
                for name, each in found.items()
            ]
            self.calls.append(Call(step, tuple(slots)))
        return {name: views[name] for name in formula.outputs}

    def _form(self, formula: Formula, src: View, length: int, digits: Dim, pitch: int, *, across: bool) -> Form:
        """Narrow floats are compared a register at a time, or half of one if that is all that a group fills."""
        vector_bytes = self._caches.machine.vector_bytes
        for lanes in (vector_bytes // 2, vector_bytes // 4):
            form = form_for(lanes, length, digits, pitch, across=across)
            if self._compares(formula, src, form) and form.place(digits, pitch):
                return form
        return form_for(vector_bytes // self._working.itemsize, length, digits, pitch, across=across)

    def _compares(self, formula: Formula, src: View, form: Form) -> bool:
        is_narrow = src.dtype.family == "float" and src.dtype.bits == 16
        return formula.only_compares and is_narrow and form.direction != "several rows"

    def _rows(self, formula: Formula, src: View, groups: Shape) -> _Rows | None:
        """None unless the groups are evenly spaced along each dim, and make few lines."""
        within, pitches = list[Dim](), list[int]()
        for size, group, (dim, start) in zip(src.shape, groups, src.dims, strict=True):
            box, *others = boxes_within([size], [[((Block(group, 1), Block(size, 0)), 0)], [(dim, start)]])
            inner, outer = (
                normalized(Block(loop.size, loop.strides[SRC]) for loop in box.loops if bool(loop.strides[DST]) is flag)
                for flag in (True, False)
            )
            if others or len(outer) > 1 or any(loop.table for loop in box.loops):
                return None
            within.append(inner)
            pitches.append(outer[0].stride if outer else 0)
        counts = tuple(map(ceil_div, src.shape, groups))
        order = sorted(range(len(groups)), key=lambda dim: abs(pitches[dim]) or math.inf)
        line, *rest = _lines(counts, order, pitches)
        if volume(rest) > _MOST_CALLS:  # so the lines had better follow the dim with the most groups
            order.sort(key=lambda dim: -counts[dim])
            line, *rest = _lines(counts, order, pitches)
        if volume(rest) > _MOST_CALLS or src.dtype.bits > self._working.bits:
            return None
        within.sort(key=lambda dim: abs(dim[0].stride) if dim else 0)
        digits, pitch = normalized(block for dim in within for block in dim), line.strides[SRC]
        across = pitch == 1 and line.size >= _FEW_GROUPS and not (digits and digits[0].stride == 1)
        form = self._form(formula, src, math.prod(groups), digits, pitch, across=across)
        place = form.place(digits, pitch)
        if place and is_blocked(place) and line.size < _FEW_COLUMNS * form.rows_per_vector and form.run > 1:
            return None
        return place and _Rows(form, place, line, tuple(rest), order)


def _lines(counts: Shape, order: Sequence[int], pitches: Sequence[int]) -> Sequence[Loop]:
    """The loops over a window's groups, whose results lie in this order."""
    loops = map(Loop, counts, zip(_strides(counts, order), pitches, strict=True))
    return simplified(Box((0, 0), tuple(loops))).loops or [Loop(1, (1, 1))]


def _strides(shape: Shape, order: Sequence[int]) -> list[int]:
    return [math.prod(shape[inner] for inner in order[: order.index(dim)]) for dim in range(len(shape))]
