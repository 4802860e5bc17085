"""An array as a planner sees it, where it may hold one value for each group of the tensor's elements."""

from __future__ import annotations

from typing import NamedTuple

from restride.blocks import Block, Dim, normalized
from restride.layout import Layout


class Operand(NamedTuple):
    array: int  # which of the launch's it lies in
    layout: Layout
    groups: tuple[int, ...]  # of the tensor's elements, for each of which it has one
    start: int = 0  # elements from the array's address

    @staticmethod
    def of(array: int, layout: Layout, groups: tuple[int, ...] | None = None) -> Operand:
        """An address is a whole byte's, so a layout of 4 bits may start one element after it."""
        return Operand(array, layout, groups or (1,) * layout.ndim, layout.offset % 2 * (layout.dtype.bits < 8))

    @property
    def dims(self) -> list[Dim]:
        """Its blocks, by the tensor's indices."""
        each = zip(self.groups, self.layout.dim_blocks, strict=True)
        return [normalized([Block(group, 0), *dim]) for group, dim in each]
