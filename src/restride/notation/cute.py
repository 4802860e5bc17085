"""CuTe's layouts, such as `((32,4),4):((16,4),1)`. A mode is a dimension, whose first sub-mode is its lowest digit.

A tensor is printed with its pointer in front, which gives only the width of its elements:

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
from restride.notation.log_lines import LogLine, exact_size
from restride.notation.placement import Placement, TensorSpec

_TOKEN = re.compile(r"_?(-?[0-9]{1,19})|\S")
_SWIZZLE = re.compile(r"\bS(?:w|wizzle)?<\s*_?([0-9]+)\s*,[^<>]*>(?:_|\s*o\s+(?:_?0\s+o\s+)?)")
_POINTER = re.compile(r"ptr\[([0-9]{1,3})b\]\((?:\(nil\)|[^()]*)\)\s*o\s+")


def parse_line(text: str) -> LogLine | None:
    """Parse a printed layout that follows a pointer, a swizzle or both. Only a swizzle of 0 bits is accepted."""
    pointer = _POINTER.search(text)
    prefixes = [match for match in (_SWIZZLE.search(text), pointer) if match]
    if not prefixes:
        return None
    _check_unswizzled(_SWIZZLE.sub(_blank_if_identity, text), original=text)
    start = max(match.end() for match in prefixes)
    layout = text[start:].partition("\n")[0].strip().removesuffix(":")  # `print_tensor` continues with the values.
    resolve = functools.partial(parse, layout)
    if not pointer:
        return LogLine(resolve)
    types = [dtype for dtype in DTYPES.values() if dtype.bits == int(pointer[1])]
    if not types:
        raise LayoutError(f"No type has elements of {pointer[1]} bits. Recast the tensor to one that does.")
    types.sort(key=lambda dtype: dtype.family != "unsigned")  # The unsigned type is the default.
    _, modes = _parse_modes(layout, 0, len(layout.partition(":")[0]))
    return LogLine(resolve, types, [exact_size(math.prod(mode)) for mode in modes])


def _blank_if_identity(swizzle: re.Match[str]) -> str:
    """Replace a swizzle of 0 bits, which moves nothing, by spaces, so that positions in the text do not change."""
    return swizzle[0] if swizzle[1].strip("0") else " " * len(swizzle[0])


def _check_unswizzled(text: str, original: str) -> None:
    """Refuse a text that has a swizzle. The error quotes `original`, which has the same length."""
    swizzle = re.search(r"(?i)\bsw(izzle)?\b|\bs<|\^", text)
    if swizzle:
        message = (
            "CuTe's Swizzle is an XOR of address bits, which no strides can express, and the layout after it is not "
            "where the elements lie. Copy the tensor to memory that is not swizzled, and describe that."
        )
        raise TextError(message, original, swizzle.start())


def parse(text: str, spec: TensorSpec) -> Placement:
    """Parse `shape:stride`. Without strides the layout is column-major, as in CuTe."""
    _check_unswizzled(text, original=text)
    colon = text.find(":")
    size_structure, sizes = _parse_modes(text, 0, len(text) if colon < 0 else colon)
    if len(sizes) != len(spec.shape):
        raise LayoutError(f"CuTe's {text!r} has {len(sizes)} modes, but the shape has {len(spec.shape)} dims.")
    if colon < 0:
        strides = _column_major_strides(sizes)
    else:
        stride_structure, strides = _parse_modes(text, colon + 1, len(text))
        if stride_structure != size_structure:
            raise TextError("The strides must be nested exactly as the shape is.", text, colon + 1)
    modes = zip(sizes, strides, strict=True)
    return Placement(tuple(tuple(map(Block, mode_sizes, mode_strides)) for mode_sizes, mode_strides in modes))


def _column_major_strides(sizes: list[list[int]]) -> list[list[int]]:
    strides: list[list[int]] = []
    stride = 1
    for mode in sizes:
        strides.append([])
        for size in mode:
            strides[-1].append(stride)
            stride *= size
    return strides


def _parse_modes(text: str, start: int, stop: int) -> tuple[str, list[list[int]]]:
    """Parse a nested tuple. Return its structure, and the numbers of each top-level mode.

    >>> _parse_modes("((32,_4),4)", 0, 11)
    ('((#,#),#)', [[32, 4], [4]])
    """
    structure = ""
    modes: list[list[int]] = [[]]
    depth = 0
    expects_item = True
    for token in _TOKEN.finditer(text, start, stop):
        number = token[1]
        symbol = "#" if number else token[0]
        if symbol == ")" and structure.endswith(","):  # Python prints a tuple of one item with a trailing comma.
            structure = structure[:-1]
            expects_item = False
        starts_item = bool(number) or symbol == "("
        ends_item = symbol in ",)" and depth > 0
        if not (starts_item if expects_item else ends_item):
            raise TextError("Expected numbers in nested brackets, as in ((32,4),4):((16,4),1).", text, token.start())
        structure += symbol
        expects_item = symbol in "(,"
        if number:
            modes[-1].append(int(number))
        elif symbol == "(":
            depth += 1
        elif symbol == ")":
            depth -= 1
        elif depth == 1:
            modes.append([])
    if expects_item or depth:
        raise TextError("The CuTe layout ends too early.", text, stop)
    return structure, [mode for mode in modes if mode]


def to_text(dims: Sequence[Dim]) -> str:
    """Write blocks as CuTe's `shape:stride`."""
    sizes = [[block.size for block in dim] for dim in dims]
    strides = [[block.stride for block in dim] for dim in dims]
    return f"{_modes_to_text(sizes)}:{_modes_to_text(strides)}"


def _modes_to_text(modes: list[list[int]]) -> str:
    texts = [",".join(map(str, mode)) for mode in modes]
    return "(" + ",".join(f"({text})" if "," in text else text for text in texts) + ")"
