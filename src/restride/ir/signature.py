"""The arguments of a list of passes, each under its role. All code that passes arrays around takes this order."""

from __future__ import annotations

from typing import NamedTuple

from restride.ir.passes import Operand, Shape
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
        """Every argument that is in memory, in the order of a run's buffers."""
        return self.outputs | self.inputs | {name: layout for name, layout in self.numbers.items() if layout}

    def operand(self, name: str, group_shape: Shape | None = None) -> Operand:
        """Return an array as an operand that has a value for each element, or for each group of this shape."""
        arrays = self.arrays
        return Operand.of(list(arrays).index(name), arrays[name], group_shape)
