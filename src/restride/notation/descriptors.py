"""Memory descriptors as logs print them: oneDNN's of every era, and TensorRT's.

src:f32:p:blocked:aBcd16b::f0    dst_s8::blocked:ab:8x1:f0    in:f32_nChw8c    Half(9,9:16,3,1)
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from restride.blocks import Block, capacity, ceil_div
from restride.dtypes import DTYPES
from restride.errors import LayoutError
from restride.notation.faults import TextError
from restride.notation.nesting import Placement, Request, laid_out
from restride.notation.tags import parse_tag
from restride.notation.text import spell_out

_TYPES = "|".join(sorted([*DTYPES, "undef"], key=len, reverse=True))
_CURRENT = re.compile(rf"(?:(\w+?)[:_])?({_TYPES}):(\w*):(\w*):([\w*]*):(?:([-0-9x*]*):)?(?:f([0-9a-f]+))?(:\S*)?")
_OLDEST = re.compile(rf"(in|out):({_TYPES})_(\w+)")
_TENSORRT_TYPES = {
    "float": "f32",
    "half": "f16",
    "bfloat16": "bf16",
    "fp8": "f8_e4m3",
    "fp4": "f4_e2m1",
    "bool": "bool",
}
_TENSORRT_TYPES |= {"uint8": "u8", **{f"int{bits}": f"s{bits}" for bits in (4, 8, 32, 64)}}


class Descriptor(NamedTuple):
    argument: str  # such as src or diff_dst
    dtype: str
    kind: str
    tag: str
    strides: str = ""
    extras: str = ""  # what follows the elements, as in "f9:s8m1:zpm1"
    is_padded: bool = False

    def format(self, shape: Sequence[int]) -> str:
        """In our own notation."""
        if self.kind != "blocked":
            raise LayoutError(f"A descriptor of the kind {self.kind!r} does not say where its elements lie.")
        if self.extras:
            raise LayoutError("The descriptor has a compensation buffer after its elements, which no layout describes.")
        if "*" in self.tag + self.strides:
            raise LayoutError("The descriptor's strides were known only at run time, and are not in the log.")
        if self.is_padded and all(shape):
            blocks = laid_out(shape, parse_tag(self.tag, len(shape)).nest).dims
            if list(map(capacity, blocks)) == list(shape):
                raise LayoutError(
                    f"The descriptor's p says that it is padded, but {self.tag} pads no dim of {tuple(shape)}, and the "
                    "log does not say by how much. Check the dims, or give the layout's blocks."
                )
        if not self.strides:
            return self.tag
        if not re.fullmatch(rf"-?[0-9]{{1,19}}(x-?[0-9]{{1,19}}){{{max(0, len(shape) - 1)}}}", self.strides):
            raise LayoutError(f"The strides {self.strides} are not one number for each of {len(shape)} dims.")
        dims = laid_out(shape, parse_tag(self.tag, len(shape)).nest).dims
        strides = map(int, self.strides.split("x"))
        return spell_out(shape, [(*dim[:-1], Block(dim[-1].size, s)) for dim, s in zip(dims, strides, strict=False)])


def parse_onednn(text: str) -> Descriptor | None:
    if match := _CURRENT.fullmatch(text):
        argument, dtype, marks, kind, tag, strides, flags, more = match.groups("")
        return Descriptor(argument, dtype, kind, tag, strides, f"f{flags}{more}" * bool(flags.strip("0")), "p" in marks)
    if match := _OLDEST.fullmatch(text):
        kind = "opaque" if match[3] in ("blocked", "undef", "any") else "blocked"
        return Descriptor({"in": "src", "out": "dst"}[match[1]], match[2], kind, match[3])
    return None


def parse_tensorrt(text: str, request: Request) -> Placement:
    """Strides count vectors, and `:16` marks the dim that is cut into vectors of 16."""
    match = re.fullmatch(r"\w+\s*\(([0-9:,\s]*)\)", text)
    items = (
        [re.fullmatch(r"\s*([0-9]{1,19})(?::([1-9][0-9]{0,5}))?\s*", item) for item in match[1].split(",")]
        if match
        else []
    )
    found = [(int(item[1]), int(item[2] or 1)) for item in items if item]
    if not len(found) == len(items) == len(request.shape) or sum(width > 1 for _, width in found) > 1:
        raise TextError(
            f"Expected {len(request.shape)} strides, at most one with a width, as in Half(9,9:16,3,1).", text, 0
        )
    name = text.partition("(")[0].strip()
    if (dtype := _TENSORRT_TYPES.get(name.lower())) is None:
        raise TextError(f"TensorRT has no type {name!r}. It has {', '.join(_TENSORRT_TYPES)}.", text, 0)
    if request.dtype.stored_as_bits != dtype:
        raise TextError(f"{name} is {dtype}, but the tensor's type is {request.dtype}. Make them agree.", text, 0)
    lanes = max([width for _, width in found], default=1)
    dims = [
        (*[Block(width, 1)] * (width > 1), Block(ceil_div(size, width), stride * lanes))
        for size, (stride, width) in zip(request.shape, found, strict=True)
    ]
    return Placement(tuple(dims))
