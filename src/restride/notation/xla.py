"""XLA's layouts, such as `{1,0:T(8,128)(2,1)}`: the dims fastest first, and then tiles.

A tile splits the last few axes of the memory's shape in two and moves the inner halves to the end. The next tile does
the same to the result.
"""

from __future__ import annotations

import math
import re

from restride.blocks import ceil_div
from restride.errors import LayoutError
from restride.notation.faults import TextError
from restride.notation.limits import check_inner_blocks
from restride.notation.nesting import Digit, Nest, Request

TYPES = {"pred": "bool", "f8e4m3fn": "f8_e4m3", "f8e5m2": "f8_e5m2", "f8e8m0fnu": "e8m0", "f4e2m1fn": "f4_e2m1"}
TYPES |= {"f8e4m3fnuz": "f8_e4m3fnuz", "f8e5m2fnuz": "f8_e5m2fnuz"}

_NUMBERS = r"\s*[0-9]{1,19}\s*(?:,\s*[0-9]{1,19}\s*)*"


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
            raise TextError(f"An element of {request.dtype} has {request.dtype.bits} bits.", text, at)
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
