"""A problem's arguments, each listed once under its role. Whatever passes operands around takes its order from here."""

from __future__ import annotations

from typing import NamedTuple

from restride.layout import Layout


class Signature(NamedTuple):
    """Each role maps names to layouts. A number has a layout only if it varies over the tensor.

    >>> from restride import ReorderProblem
    >>> signature = ReorderProblem(Layout((2, 3)), Layout((2, 3), dtype="s8"), dst_scale=(2, 1)).signature
    >>> signature.numbers
    {'dst_scale': Layout.parse('f32[2,3]:strides(1,0)'), 'fill': None}
    >>> list(signature.arrays)
    ['dst', 'src', 'dst_scale']
    """

    outputs: dict[str, Layout]
    inputs: dict[str, Layout]
    numbers: dict[str, Layout | None]

    @property
    def arrays(self) -> dict[str, Layout]:
        """Everything that lies in memory: the order of a run's buffers, a kernel's addresses and a loop's strides."""
        return self.outputs | self.inputs | {name: layout for name, layout in self.numbers.items() if layout}
