"""A whole layout as one word: type, shape, format and, where it is not the least possible, the offset.

    f32[2,17,5,5]:aBcd16b    u8[2,3]:strides(8,1)@16    e8m0[128,4]:blocks((32,16)(4,4),(4,1))

`strides(...)` and `blocks(...)` may end in trailing padding: `u8[2,3]:strides(8,1)+5` has 5 more slots after its
highest. Last come the bits of a default fill that is not zero: `u8[3]:blocks((4,1)),fill=0x7f`.

This text is stored in files and keys, so whatever it has once meant it must go on meaning.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from restride.blocks import Block, Dim
from restride.errors import LayoutError
from restride.notation.limits import check_text
from restride.notation.nesting import Placement

_NUMBER = r"-?[0-9]{1,30}"
_BLOCK = rf"\({_NUMBER},{_NUMBER}\)"
_LAYOUT = re.compile(r"(\w+)\s*\[([^\]]*)\]\s*(?::([^@]*))?(?:@\s*([0-9]{1,30}))?")
_TAIL = r"(?:\+([0-9]{1,30}))?(?:,fill=0x([0-9a-fA-F]{1,32}))?"
_STRIDES = re.compile(rf"strides\(((?:{_NUMBER}(?:,{_NUMBER})*)?)\){_TAIL}")
_BLOCKS = re.compile(rf"blocks\(((?:{_BLOCK})+(?:,(?:{_BLOCK})+)*)\){_TAIL}")


class LayoutText(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    format: str | None
    offset: int | None

    def __str__(self) -> str:
        text = f"{self.dtype}[{','.join(map(str, self.shape))}]"
        return text + (f":{self.format}" if self.format else "") + ("" if self.offset is None else f"@{self.offset}")


def cleaned(text: object) -> str:
    """The text without the spaces and quotes that come along when it is pasted."""
    if not isinstance(text, str):
        raise LayoutError(f"A format is text such as 'nChw16c', not {text!r}. For strides, pass strides=.")
    check_text(text)
    return text.strip().strip("'\"`").strip()


def parse_shape(text: str, *, allows_whole_dim: bool = False) -> tuple[int, ...]:
    """Read sizes between commas or x. The shape of a group may have -1 for a whole dim.

    >>> parse_shape("2x17x5"), parse_shape("2, 17"), parse_shape(""), parse_shape("1,-1", allows_whole_dim=True)
    ((2, 17, 5), (2, 17), (), (1, -1))
    """
    sizes = [size.strip() for size in re.split("[xX,]", cleaned(text).removesuffix(","))] if text.strip() else []
    if not all(re.fullmatch("[0-9]{1,30}", size) or (allows_whole_dim and size == "-1") for size in sizes):
        raise LayoutError(f"{text!r} is not a shape. Write whole numbers between commas or x, as in 2x17x5x5.")
    return tuple(map(int, sizes))


def parse_layout(text: str) -> LayoutText:
    match = _LAYOUT.fullmatch(cleaned(text))
    if not match:
        raise LayoutError(f"{text!r} is not a layout. Write type[shape]:format, as in 'f32[2,17,5,5]:nChw16c'.")
    dtype, shape, format, offset = match.groups()
    return LayoutText(dtype, parse_shape(shape), format, None if offset is None else int(offset))


def parse_spelt_out(text: str, shape: Sequence[int]) -> Placement | None:
    """The blocks of `strides(...)` or `blocks(...)`; None for any other notation."""
    compact = "".join(text.split())
    if not compact.startswith(("strides(", "blocks(")):
        return None
    if match := _STRIDES.fullmatch(compact):
        dims = strided(shape, [int(stride) for stride in match[1].split(",") if stride])
    elif match := _BLOCKS.fullmatch(compact):
        pairs = (re.findall(rf"({_NUMBER}),({_NUMBER})", dim) for dim in match[1].split("),("))
        dims = tuple(tuple(Block(int(size), int(stride)) for size, stride in dim) for dim in pairs)
    else:
        raise LayoutError(
            f"{text!r} is malformed. Write one stride a dim, as in 'strides(8,1)', or each dim's (size,stride) pairs, "
            "as in 'blocks((32,16)(4,4),(4,1))'."
        )
    return Placement(dims, None, 0 if 0 in shape else int(match[2] or 0), int(match[3] or "0", 16))


def spell_out(shape: Sequence[int], dims: Sequence[Dim], tail: int = 0, fill: int = 0) -> str:
    end = (f"+{tail}" if tail else "") + (f",fill={fill:#x}" if fill else "")
    if all(len(dim) == 1 and dim[0].size == size for size, dim in zip(shape, dims, strict=True)):
        return f"strides({','.join(str(dim[0].stride) for dim in dims)}){end}"
    return f"blocks({','.join(''.join(f'({size},{stride})' for size, stride in dim) for dim in dims)}){end}"


def strided(shape: Sequence[int], strides: Sequence[int]) -> tuple[Dim, ...]:
    if len(strides) != len(shape):
        raise LayoutError(f"The shape {tuple(shape)} needs {len(shape)} strides, one a dim, not {len(strides)}.")
    return tuple([(Block(size, stride),) for size, stride in zip(shape, strides, strict=True)])
