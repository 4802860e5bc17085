"""XLA's layouts, such as `{1,0:T(8,128)(2,1)}`: the dims fastest first, and then tiles.

A tile splits the last few axes of the memory's shape in two and moves the inner halves to the end. The next tile does
the same to the result.
"""

from __future__ import annotations

import math
import re

from restride.blocks import ceil_div
from restride.errors import LayoutError
from restride.notation.diagnostics import TextError
from restride.notation.limits import check_inner_blocks
from restride.notation.log_lines import TYPES, LogLine, listed, sizes_of, type_named
from restride.notation.nesting import Digit, Nest, Request

_NUMBERS = r"\s*[0-9]{1,19}\s*(?:,\s*[0-9]{1,19}\s*)*"
_LABEL = r"(?:\bShape:|^xla:|^ROOT\b(?!\s*%?[\w.-]+\s*=)|(?:^|[\s:])%?[\w.-]+\s*=)\s*"
_SHAPE = re.compile(rf"(?:^|({_LABEL}))(\()?[(\s]*(\w+)\s*\[([^\]]*)\]\s*?(\{{[^}}]*(?:\}}|$))?(?=$|[,)]|\s+[\w%])")


def stated(text: str) -> LogLine | None:
    """A shape such as `f32[8,3]{0,1}`, alone or after a label. An instruction means its result."""
    if not (match := _SHAPE.search(text)):
        return None
    label, is_tuple, name, dims, layout = match.groups("")
    if is_tuple:
        raise LayoutError("That is a tuple of XLA's, and so several tensors. Paste just the one that you mean.")
    if not (label or layout or (match.end() == len(text) and ("<=" in dims or name.lower() in TYPES))):
        return None
    dtype, remarks = type_named(name), []
    if dtype == "bool" and (wider := re.search(r"E\((16|32|64)\)", layout)):
        dtype = type_named(f"u{wider[1]}")
        remarks.append(f"{wider[0]} gives each pred {dtype.itemsize} bytes, so it is read as {dtype}.")
    if dtype.bits == 4 and "E(4)" not in layout:
        raise LayoutError(
            f"Without E(4), XLA may hold {dtype} a byte each. Add E(4) if it is packed; if not, use s8 or u8."
        )
    caveat = "A dim with <= has only a bound, so its last steps may hold no data." if "<=" in dims else ""
    sizes = sizes_of(listed(dims.replace("<=", "").replace("x", ",")), "shape")
    row_major = Nest([Digit(dim) for dim in range(len(sizes))])
    return LogLine(lambda request: parse(layout, request) if layout else row_major, [dtype], sizes, remarks, caveat)


def parse(text: str, request: Request) -> Nest:
    if "*" in text:
        message = (
            "XLA's * tiles merge dims before they tile them, which blocks cannot express. Reshape the tensor first."
        )
        raise TextError(message, text, text.index("*"))
    head = re.match(rf"\{{({_NUMBERS})?\s*(:?)", text)
    if not head or not text.endswith("}"):
        raise TextError("An XLA layout stands in braces, as in {1,0:T(8,128)}.", text, len(text) if head else 0)
    order = _numbers(head[1])
    if sorted(order) != list(range(len(request.shape))):
        raise TextError(f"An XLA layout lists each of the {len(request.shape)} dims once, fastest first.", text, 1)
    digits, at, kind = [Digit(dim) for dim in reversed(order)], head.end(), ""
    end, slots = len(text[:-1].rstrip()), math.prod(request.shape)
    while at < end:
        item = re.compile(rf"\s*([A-Z]*)\(({_NUMBERS})\)").match(text, at)
        kind = item[1] or kind if item and head[2] else ""
        if not item or kind not in ("T", "L", "E", "S"):
            raise TextError(
                "Expected tiles T(...), a tail L(n), an element size E(n) or a memory space S(n).", text, at
            )
        if kind == "T" and not order:
            message = "XLA pads this scalar to a tile, but a scalar has no dim to pad. Give it one: s32[1]{0:T(128)}."
            raise TextError(message, text, at)
        if kind == "L":
            multiple = _numbers(item[2])[0]
            if not multiple or slots % multiple:
                raise TextError(
                    f"XLA's L({multiple}) adds a tail after the {slots} slots, which belongs to no dim. "
                    "Leave it out, and allow for trailing bytes.",
                    text,
                    at,
                )
        elif kind == "T":
            tile = _numbers(item[2])
            digits[-len(tile) :] = tiled = _tiled(digits[-len(tile) :], tile)
            if tiled[0].size is None:  # only a tile over a dim's highest digit can pad
                check_inner_blocks([digit.size for digit in digits if digit.size])
                slots = math.prod([size or ceil_div(request.shape[dim], place) for dim, place, size, _ in digits])
        elif kind == "E" and _numbers(item[2]) != [request.dtype.bits]:
            mend = f" Give the tensor a type of {item[2].strip()} bits."
            raise TextError(f"An element of {request.dtype} has {request.dtype.bits} bits.{mend}", text, at)
        at = item.end()
    return Nest(digits)


def _numbers(text: str | None) -> list[int]:
    return [int(number.strip()) for number in text.split(",")] if text else []


def _tiled(digits: list[Digit], tile: list[int]) -> list[Digit]:
    """`digits` are those that the tile covers."""
    if len(tile) > len(digits) or 0 in tile:
        raise LayoutError(
            f"The XLA tile {tuple(tile)} has a size of 0, or more dims than what it tiles. Reshape first."
        )
    kept, inner = [], []
    for (dim, place, size, _), side in zip(digits, tile, strict=True):
        if size is not None and size % side:
            raise LayoutError(
                f"The XLA tile {tuple(tile)} does not divide the one before it, which blocks cannot express."
            )
        kept.append(Digit(dim, place * side, size and size // side))
        inner.append(Digit(dim, place, side))
    return kept + inner
