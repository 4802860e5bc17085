"""Tensors as torch.compile prints them: in its graphs, in the code that Inductor generates, and in Inductor's IR.

mul: "f32[2, 3][3, 1]cuda:0" = torch.ops.aten.mul.Tensor(x, 2)
buf0 = empty_strided_cuda((2, 3), (3, 1), torch.float32)
assert_size_stride(buf0, (2, 3), (3, 1))
FixedLayout('cuda:0', torch.float32, size=[2, 3], stride=[3, 1])
"""

from __future__ import annotations

import re
from typing import NamedTuple

from restride.errors import LayoutError
from restride.notation.log_lines import LogLine, listed, sizes_of, type_named
from restride.notation.nesting import Placement, Request
from restride.notation.text import LayoutText, spell_out, strided

_ANNOTATION = re.compile(r"\b(\w+)\[([^][]*)\]\[([^][]*)\]")
_STRIDELESS = re.compile(r'(?::|Tensor)\s*"\w+\[[^][]*\]|^\w+\[[^][]*\](?:cpu|cuda|xpu|mps|meta)')

_TUPLE = r"[(\[]((?:[^][()]|\([^()]*\))*)[)\]]"  # a symbolic item may have brackets of its own
_GEOMETRY = rf"(?:size=)?{_TUPLE},\s*(?:stride=)?{_TUPLE}"
_CALL = re.compile(
    r"(?:\b(?:(?:tracked_)?empty_strided\w{0,16}|rand_strided|FixedLayout|assert_size_stride)"
    r"|(?:^|(?<== ))reinterpret_tensor)"  # as an argument of another call, it is not the line's result
    rf"\((?:[^(),]*,){{0,2}}\s*{_GEOMETRY}(?:[^()]|\([^()]*\))*\)"
)
_VIEW = re.compile(rf"\.as_strided\({_GEOMETRY}[^()]*\)")
_DTYPE = re.compile(r"(?<![\w'\"])torch\.(\w+)\s*[,)]")
_OFFSET = re.compile(r"\s*,\s*(?:(?:storage_)?offset=([^,]+)[,)]|([^,=.'\"]+)\))")


class _Printed(NamedTuple):
    """The parts of one tensor, as text."""

    dtype: str | None
    sizes: str
    strides: str
    offset: str = "0"


def stated(text: str) -> LogLine | None:
    """Read the one tensor in a line. An assignment means its result."""
    result = text.partition(" = ")[0]
    found = {_Printed(*parts) for parts in _ANNOTATION.findall(result)} or set(map(_of_call, _CALL.finditer(text)))
    if not found:
        if _STRIDELESS.search(result):
            raise LayoutError(
                "The line has no strides, which torch leaves out unless it is asked. Print the graph with "
                "print_readable(include_stride=True), or take the line from TORCH_LOGS=post_grad_graphs."
            )
        return None
    if len(found) > 1:
        raise LayoutError(f"The line has {len(found)} different tensors. Paste just the one that you mean.")
    (tensor,) = found
    sizes = sizes_of(listed(tensor.sizes), "line")
    *strides, offset = _numbers([*listed(tensor.strides), tensor.offset])

    def meaning(request: Request) -> Placement:
        dims = strided(request.shape, strides)
        if offset:
            view = LayoutText(request.dtype.name, tuple(request.shape), spell_out(request.shape, dims), None)
            raise LayoutError(
                f"The line is a view that starts {offset} elements into its buffer. For the whole buffer, write "
                f"'{view}@{offset}'. For memory that starts at the view, write '{view}'."
            )
        return Placement(dims)

    return LogLine(meaning, [type_named(tensor.dtype)] if tensor.dtype else [], sizes)


def _of_call(call: re.Match[str]) -> _Printed:
    """Inductor allocates a padded buffer at its full size, and then narrows it with `as_strided`."""
    dtype = _DTYPE.search(call[0])
    last = _VIEW.match(call.string, call.end()) or call
    offset = _OFFSET.match(last.string, last.end(2) + 1, last.end())
    return _Printed(dtype[1] if dtype else None, last[1], last[2], (offset[1] or offset[2]) if offset else "0")


def _numbers(words: list[str]) -> list[int]:
    return [sizes[0] for sizes in sizes_of([word.replace("?", "unknown") for word in words], "line")]
