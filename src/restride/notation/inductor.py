"""Tensors as torch.compile prints them in its graphs: a type, sizes, strides and a device.

mul: "f32[2, 3][3, 1]cuda:0" = torch.ops.aten.mul.Tensor(x, 2)
"""

from __future__ import annotations

import re

from restride.errors import LayoutError
from restride.notation.nesting import Placement
from restride.notation.stated import Stated, listed, sizes_of, type_named
from restride.notation.text import strided

_TENSOR = re.compile(r"\b(\w+)\[([^][]*)\]\[([^][]*)\]")
_STRIDELESS = re.compile(r'(?::|Tensor)\s*"\w+\[[^][]*\]|^\w+\[[^][]*\](?:cpu|cuda|xpu|mps|meta)')


def stated(text: str) -> Stated | None:
    """An assignment means its result."""
    result = text.partition(" = ")[0]
    if not (found := set(_TENSOR.findall(result))):
        if _STRIDELESS.search(result):
            raise LayoutError(
                "The line has no strides, which torch leaves out unless it is asked. Print the graph with "
                "print_readable(include_stride=True), or take the line from TORCH_LOGS=post_grad_graphs."
            )
        return None
    if len(found) > 1:
        raise LayoutError(f"The line has {len(found)} different tensors. Paste just the one that you mean.")
    ((name, sizes, strides),) = found
    steps = [each[0] for each in sizes_of(listed(strides.replace("?", "unknown")), "line")]
    return Stated(
        lambda request: Placement(strided(request.shape, steps)), [type_named(name)], sizes_of(listed(sizes), "line")
    )
