"""CuTe's layouts, such as `((32,4),4):((16,4),1)`: a mode for each dim, whose first sub-mode is its lowest digit.

A tensor is printed with its pointer in front, which has only the width of its elements:

    gmem_ptr[16b](0x7f0000000000) o (_128,_64):(_64,_1)
"""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Sequence

from restride.blocks import Block, Dim
from restride.dtypes import DTYPES
from restride.errors import LayoutError
from restride.notation.diagnostics import TextError
from restride.notation.log_lines import LogLine
from restride.notation.nesting import Placement, Request

_TOKEN = re.compile(r"_?(-?[0-9]{1,19})|\S")
_SWIZZLE = re.compile(r"\bS(?:w|wizzle)?<\s*_?([0-9]+)\s*,[^<>]*>(?:_|\s*o\s+(?:_?0\s+o\s+)?)")
_POINTER = re.compile(r"ptr\[([0-9]{1,3})b\]\((?:\(nil\)|[^()]*)\)\s*o\s+")


def stated(text: str) -> LogLine | None:
    swizzle, pointer = _SWIZZLE.search(text), _POINTER.search(text)
    if not (last := max(filter(None, [swizzle, pointer]), key=re.Match.end, default=None)):
        return None
    _check_unswizzled(_SWIZZLE.sub(lambda match: match[0] if match[1].strip("0") else " " * len(match[0]), text), text)
    layout = text[last.end() :].partition("\n")[0].strip().removesuffix(":")  # print_tensor goes on with the values
    meaning = functools.partial(parse, layout)
    if not pointer:
        return LogLine(meaning)
    if not (types := [dtype for dtype in DTYPES.values() if dtype.bits == int(pointer[1])]):
        raise LayoutError(f"No type has elements of {pointer[1]} bits. Recast the tensor to one that does.")
    types.sort(key=lambda dtype: dtype.family != "unsigned")
    sizes = [range(size := math.prod(mode), size + 1) for mode in _modes(layout, 0, len(layout.partition(":")[0]))[1]]
    return LogLine(meaning, types, sizes)


def _check_unswizzled(text: str, shown: str) -> None:
    if swizzle := re.search(r"(?i)\bsw(izzle)?\b|\bs<|\^", text):
        message = (
            "CuTe's Swizzle is an XOR of address bits, which no strides can express, and the layout after it is not "
            "where the elements lie. Copy the tensor to memory that is not swizzled, and describe that."
        )
        raise TextError(message, shown, swizzle.start())


def parse(text: str, request: Request) -> Placement:
    _check_unswizzled(text, text)
    colon = text.find(":")
    outline, sizes = _modes(text, 0, len(text) if colon < 0 else colon)
    if len(sizes) != len(request.shape):
        raise LayoutError(f"CuTe's {text!r} has {len(sizes)} modes, but the shape has {len(request.shape)} dims.")
    if colon >= 0:
        other, strides = _modes(text, colon + 1, len(text))
        if other != outline:
            raise TextError("The strides must be nested exactly as the shape is.", text, colon + 1)
    else:  # column-major
        stride, strides = 1, [[0] * len(mode) for mode in sizes]
        for mode, steps in zip(sizes, strides, strict=True):
            for level, size in enumerate(mode):
                steps[level], stride = stride, stride * size
    return Placement(tuple(tuple(map(Block, mode, steps)) for mode, steps in zip(sizes, strides, strict=True)))


def _modes(text: str, start: int, stop: int) -> tuple[str, list[list[int]]]:
    """The brackets and commas alone, and the numbers of each outermost mode."""
    outline, modes, depth, wants_item = "", [list[int]()], 0, True
    for token in _TOKEN.finditer(text, start, stop):
        mark = "#" if token[1] else token[0]
        if mark == ")" and outline.endswith(","):  # as Python prints a tuple of one
            outline, wants_item = outline[:-1], False
        if not (bool(token[1]) or mark == "(" if wants_item else mark in ",)" and depth):
            raise TextError("Expected numbers in nested brackets, as in ((32,4),4):((16,4),1).", text, token.start())
        outline, depth, wants_item = outline + mark, depth + (mark == "(") - (mark == ")"), mark in "(,"
        if token[1]:
            modes[-1].append(int(token[1]))
        elif mark == "," and depth == 1:
            modes.append([])
    if wants_item or depth:
        raise TextError("The CuTe layout ends too early.", text, stop)
    return outline, [mode for mode in modes if mode]


def to_text(dims: Sequence[Dim]) -> str:
    def side(part: int) -> str:
        modes = [",".join(str(block[part]) for block in dim) for dim in dims]
        return f"({','.join(f'({mode})' if ',' in mode else mode for mode in modes)})"

    return f"{side(0)}:{side(1)}"
