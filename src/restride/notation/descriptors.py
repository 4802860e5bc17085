"""Memory descriptors as oneDNN's logs print them, in every era.

src:f32:p:blocked:aBcd16b::f0    dst_s8::blocked:ab:8x1:f0    in:f32_nChw8c
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from restride.blocks import Block, capacity
from restride.dtypes import DTYPES
from restride.errors import LayoutError
from restride.notation.nesting import place_nest
from restride.notation.tags import parse_tag
from restride.notation.text import spell_out

_TYPES = "|".join(sorted([*DTYPES, "undef"], key=len, reverse=True))
_CURRENT = re.compile(rf"(?:(\w+?)[:_])?({_TYPES}):(\w*):(\w*):([\w*]*):(?:([-0-9x*]*):)?(?:f([0-9a-f]+))?(:\S*)?")
_OLDEST = re.compile(rf"(in|out):({_TYPES})_(\w+)")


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
            blocks = place_nest(shape, parse_tag(self.tag, len(shape)).nest).dims
            if list(map(capacity, blocks)) == list(shape):
                raise LayoutError(
                    f"The descriptor's p says that it is padded, but {self.tag} pads no dim of {tuple(shape)}, and the "
                    "log does not say by how much. Check the dims, or give the layout's blocks."
                )
        if not self.strides:
            return self.tag
        if not re.fullmatch(rf"-?[0-9]{{1,19}}(x-?[0-9]{{1,19}}){{{max(0, len(shape) - 1)}}}", self.strides):
            raise LayoutError(f"The strides {self.strides} are not one number for each of {len(shape)} dims.")
        dims = place_nest(shape, parse_tag(self.tag, len(shape)).nest).dims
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
