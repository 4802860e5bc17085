"""Strides as TensorRT's log prints them. They count vectors, and `:16` marks the dim that is cut into vectors of 16.

    Autotuning Reformat: Float(1080,9,3,1) -> Half(72,9:16,3,1)

Version 7 prints the last dim's stride first, and later ones go by the shape. The batch is outermost in every format,
which tells the two apart.
"""

from __future__ import annotations

import contextlib
import re

from restride.blocks import Block, Dim, UndecidedError, ceil_div, has_overlap, offset_range
from restride.errors import LayoutError
from restride.notation.diagnostics import TextError
from restride.notation.log_lines import LogLine, type_named
from restride.notation.nesting import Placement, Request

_TYPES = {"float": "f32", "half": "f16", "bfloat16": "bf16", "fp8": "f8_e4m3", "fp4": "f4_e2m1", "bool": "bool"}
_TYPES |= {"uint8": "u8", **{f"int{bits}": f"s{bits}" for bits in (4, 8, 32, 64)}}
_TENSOR = re.compile(rf"\b({'|'.join(_TYPES)})\s*\(([0-9:,\s]*)\)", re.IGNORECASE | re.ASCII)


def stated(text: str) -> LogLine | None:
    """Of several tensors in a line, the one of the given type is meant."""
    found = {f"{match[1]}({''.join(match[2].split())})": _TYPES[match[1].lower()] for match in _TENSOR.finditer(text)}

    def meaning(request: Request) -> Placement:
        if "Layer(" in text:
            raise LayoutError(
                "A line of TensorRT's that has Layer( gives dims, and no strides. Take one that has Autotuning."
            )
        first, *others = [each for each, dtype in found.items() if request.dtype.stored_as_bits == dtype] or found
        if others:
            raise LayoutError(f"The line has both {first} and {others[0]}. Paste just the one that you mean.")
        return parse(first, request)

    return LogLine(meaning, [*map(type_named, found.values())] * (len(found) > 1)) if found else None


def parse(text: str, request: Request) -> Placement:
    match = re.fullmatch(r"\w+\s*\(([0-9:,\s]*)\)", text)
    items = (
        [re.fullmatch(r"\s*([0-9]{1,19})(?::([1-9][0-9]{0,5}))?\s*", each) for each in match[1].split(",")]
        if match
        else []
    )
    found = [(int(item[1]), int(item[2] or 1)) for item in items if item]
    if not len(found) == len(items) == len(request.shape) > 0 or sum(width > 1 for _, width in found) > 1:
        raise TextError(
            f"Expected {len(request.shape)} strides, at most one with a width, as in Half(9,9:16,3,1).", text, 0
        )
    name = text.partition("(")[0].strip()
    if (dtype := _TYPES.get(name.lower())) is None:
        raise TextError(f"TensorRT has no type {name!r}. It has {', '.join(_TYPES)}.", text, 0)
    if request.dtype.stored_as_bits != dtype:
        raise TextError(f"{name} is {dtype}, but the tensor's type is {request.dtype}. Make them agree.", text, 0)
    readings = [dims for order in (found, found[::-1]) if _is_apart(dims := _dims(order, request))]
    if batched := [dims for dims in readings if _has_batch_outermost(dims)]:
        return Placement(batched[0])
    if (dims := _dims(found, request)) not in readings:
        raise TextError(
            f"As strides of the shape {tuple(request.shape)}, these would make elements overlap. Check the shape.",
            text,
            len(name),
        )
    return Placement(dims)


def _dims(strides: list[tuple[int, int]], request: Request) -> tuple[Dim, ...]:
    lanes = max(width for _, width in strides)
    return tuple(
        (*[Block(width, 1)] * (width > 1), Block(ceil_div(size, width), stride * lanes))
        for size, (stride, width) in zip(request.shape, strides, strict=True)
    )


def _is_apart(dims: tuple[Dim, ...]) -> bool:
    with contextlib.suppress(UndecidedError):
        return not has_overlap([block for dim in dims for block in dim])
    return False


def _has_batch_outermost(dims: tuple[Dim, ...]) -> bool:
    others = [block for dim in dims[1:] for block in dim]
    return dims[0][-1].stride >= max([offset_range(others)[1] + 1, *[block.stride for block in others]])
