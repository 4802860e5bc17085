"""An operand or a buffer as it is seen from one subtensor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from restride.blocks import Block, Dim, fastest_dims, normalized
from restride.cpu.plan.schedule import Slot
from restride.dtypes import DType
from restride.ir.passes import Shape
from restride.nests.boxes import boxes_within
from restride.nests.loops import Box


class View(NamedTuple):
    """One subtensor of an array. It is indexed by groups if the array has group scope, and otherwise by elements."""

    slot: Slot  # of the byte that holds the view's first element
    dtype: DType
    shape: Shape
    dims: Sequence[tuple[Dim, int]]  # for each dimension its blocks, and the index at which the view starts
    half: int = 0  # 1 if the first element is the upper nibble of its byte
    next_offset: int = 0  # the bytes from this subtensor to the next
    is_aligned: bool = False  # whether every subtensor starts on a cache line

    @property
    def order(self) -> list[int]:
        """The dimensions, fastest first."""
        return fastest_dims([blocks for blocks, _ in self.dims])

    def spread(self, groups: Shape) -> View:
        """Return a view of group scope as if it had a value for each element."""
        dims = [
            (normalized([Block(group, 0), *blocks]), start * group)
            for group, (blocks, start) in zip(groups, self.dims, strict=True)
        ]
        return self._replace(dims=dims)


def strided_view(slot: Slot, dtype: DType, shape: Shape, strides: Sequence[int]) -> View:
    dims = [(Block(size, stride),) if size > 1 else () for size, stride in zip(shape, strides, strict=True)]
    return View(slot, dtype, shape, [(dim, 0) for dim in dims])


def boxes_in(views: Sequence[View]) -> list[Box]:
    """Return the boxes that cover the first view's shape. Their offsets count from the views' slots."""
    return [
        Box(tuple([at + view.half for at, view in zip(box.origin, views, strict=True)]), box.loops)
        for box in boxes_within(views[0].shape, [view.dims for view in views])
    ]
