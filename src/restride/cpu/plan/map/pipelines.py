"""Pipelines: calls that run on one subtensor after another, and pass their data on through buffers in the cache.

`Subtensors` covers a pass with subtensors, and gives each operand's view of one. `PipelinePlanner` collects the calls
for one subtensor. `Subtensors.repeated` then wraps those calls in the loops over all subtensors of that shape.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from restride.blocks import Block, Dim, ceil_div, dense_strides, normalized
from restride.cpu.plan.choices import Choices
from restride.cpu.plan.machine import LINE
from restride.cpu.plan.map.caches import CachePlanner
from restride.cpu.plan.map.tiles import TilePlanner
from restride.cpu.plan.map.views import View, boxes_in, strided_view
from restride.cpu.plan.schedule import SCRATCH, Call, Slot, TileStep, repeated
from restride.dtypes import DType
from restride.ir.expr import Expr, Scope, cast, load
from restride.ir.maps import Map
from restride.ir.passes import Operand, Shape, group_counts
from restride.nests.loops import Box, Loop
from restride.nests.subtensors import Subtensor, by_whole_bytes, subtensors_of


class PipelinePlanner:
    """Collects the calls for one subtensor, and allocates their scratch memory. `at_run_time` is `TilePlanner`'s."""

    def __init__(self, caches: CachePlanner, *, at_run_time: bool) -> None:
        self.calls: list[Call] = []
        self.buffer_bytes = 0
        self._caches = caches
        self._at_run_time = at_run_time

    def copy(self, target: View, source: View, *, may_bypass_cache: bool = False) -> None:
        value = cast(load("source", source.dtype), target.dtype)
        self.map(target, value, {"source": source}, may_bypass_cache=may_bypass_cache)

    def map(
        self,
        target: View,
        value: Expr,
        views: Mapping[str, View],
        *,
        may_bypass_cache: bool = False,
        old: str | None = None,
    ) -> None:
        """Store an expression of some views, and meanwhile prefetch the next subtensor of either side.

        `old` names the view that is the target itself, if there is one.
        """
        mapping, names = Map.of(value, None, old)
        operands = [target, *[views[name] for name in names]]
        machine, choices, traffic, aligned = self._caches
        is_far = traffic > machine.l2_bytes
        choices = (choices if may_bypass_cache else Choices(streams=False))._replace(
            bulk=False,  # A subtensor is too small to gain from bulk copies or from staging.
            staged=may_bypass_cache and bool(choices.staged),
            prefetch=is_far and any(view.next_offset for view in operands[1:2]),
            dst_prefetch=is_far and bool(target.next_offset),
        )
        caches = CachePlanner(machine, choices, traffic if may_bypass_cache else 0, aligned and target.is_aligned)
        for step in TilePlanner(mapping, machine, choices, caches, self._at_run_time).steps(boxes_in(operands)):
            if isinstance(step, TileStep):
                step = step._replace(prefetch_offsets=tuple([operands[k].next_offset for k in step.kernel.prefetches]))
            self.calls.append(Call(step, tuple([view.slot for view in operands])))

    def buffer(self, shape: Shape, dtype: DType, order: Sequence[int]) -> View:
        """Allocate a dense buffer whose dimensions are in this order, fastest first."""
        return self.strided_buffer(shape, dtype, dense_strides(shape, order), math.prod(shape))

    def strided_buffer(self, shape: Shape, dtype: DType, strides: Sequence[int], slots: int) -> View:
        return strided_view(self._reserve(dtype.nbytes(slots)), dtype, shape, strides)

    def allocated(self, shape: Shape, dtype: DType, dims: Sequence[Dim], slots: int) -> View:
        """Allocate a buffer of so many slots, whose dimensions have these blocks."""
        return View(self._reserve(dtype.nbytes(slots)), dtype, shape, [(dim, 0) for dim in dims])

    def _reserve(self, nbytes: int) -> Slot:
        slot = Slot(SCRATCH, self.buffer_bytes)
        self.buffer_bytes += ceil_div(nbytes, LINE) * LINE
        return slot


class Subtensors(NamedTuple):
    """The subtensors of a pass. They are visited in the memory order of the operand that is named `leader`."""

    shape: Shape
    groups: Shape
    operands: Mapping[str, Operand]
    leader: str

    def of(self, extents: Shape) -> Iterator[Subtensor]:
        """Cover the tensor with subtensors whose repetitions are whole bytes apart."""
        operands = list(self.operands.values())
        leader = list(self.operands).index(self.leader)
        dims = [operand.dims for operand in operands]
        for subtensor in subtensors_of(self.shape, extents, self.groups, dims):
            origin = tuple([at + operand.start for at, operand in zip(subtensor.box.origin, operands, strict=True)])
            boxes = [Box(origin, subtensor.box.loops)]
            for k, operand in enumerate(operands):
                if operand.layout.dtype.bits < 8:
                    boxes = [part for box in boxes for part in by_whole_bytes(box, k)]
            for origin, loops in boxes:
                moving = [loop for loop in loops if loop.size > 1]
                moving.sort(key=lambda loop: abs(loop.strides[leader]) or math.inf)
                yield subtensor._replace(box=Box(origin, tuple(moving)))

    def views(self, subtensor: Subtensor) -> dict[str, View]:
        return {name: self._view(k, operand, subtensor) for k, (name, operand) in enumerate(self.operands.items())}

    def _view(self, k: int, operand: Operand, subtensor: Subtensor) -> View:
        origin, outer = subtensor.box
        layout = operand.layout
        shape = subtensor.shape
        starts = subtensor.starts
        dims = list(layout.dim_blocks)
        if operand.scope is not Scope.ELEMENT:  # Each of the operand's groups may cover several of the pass's groups.
            shape = group_counts(shape, self.groups)
            starts = tuple([start // group for start, group in zip(starts, self.groups, strict=True)])
            shared = map(ceil_div, operand.group_shape, self.groups)
            dims = [normalized([Block(count, 0), *dim]) for count, dim in zip(shared, dims, strict=True)]
        bit_offsets = [offset * layout.dtype.bits for offset in (origin[k], *[loop.strides[k] for loop in outer])]
        return View(
            Slot(k),
            layout.dtype,
            shape,
            list(zip(dims, starts, strict=True)),
            half=bit_offsets[0] % 8 // 4,
            next_offset=bit_offsets[1] // 8 if outer else 0,
            is_aligned=operand.array == 0 and not any(offset % (8 * LINE) for offset in bit_offsets),
        )

    def repeated(self, planner: PipelinePlanner, subtensor: Subtensor) -> list[Call]:
        """Return calls that repeat a planner's calls on every subtensor of this shape."""
        operands = self.operands.values()

        def in_bytes(offsets: Shape) -> Shape:
            return tuple([at * operand.layout.dtype.bits // 8 for at, operand in zip(offsets, operands, strict=True)])

        origin, loops = subtensor.box
        slots = [Slot(operand.array, at) for operand, at in zip(operands, in_bytes(origin), strict=True)]
        outer = [Loop(loop.size, in_bytes(loop.strides)) for loop in loops]
        return repeated(planner.calls, outer, slots, planner.buffer_bytes)
