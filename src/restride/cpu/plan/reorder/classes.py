"""Classes of shape: boxes that differ only in their larger sizes get the same strategy and tile, found once.

Take the f32 transposes of 500 x 300 and of 417 x 388. With each loop written as `size:(destination, source)`, they are

    500:(1,300)  300:(500,1)     and     417:(1,388)  388:(417,1)

A strategy asks three things of them: what the small numbers are, roughly how large the others are, and which loop
carries on where another ends. So both are stood in for by one small model that answers alike:

    128:(1,128)  128:(128,1)

The strategies see only the model. Their answer names its loops by position, and so holds for every box of the class.
A model's sizes are never larger than the box's, so a tile that fits it fits the box.
"""

from __future__ import annotations

import functools
from typing import Any

from restride.cpu.plan.reorder.strategies import first_tiling
from restride.cpu.plan.reorder.tilings import Tiling, Widths, floor_pow2
from restride.nests.loops import DST, SRC, Box, Loop, reversed_along

MOST_CLASSES = 1024
_LONG = 16  # times `Widths.near`: no strategy tells longer loops apart

Model = tuple[tuple[int, ...], ...]  # the loops' sizes, their padding, and then each operand's strides


def tiling_for(box: Box, widths: Widths, preferred: str | None) -> tuple[str, Tiling]:
    """What `first_tiling` finds for the box's class, on the box's own loops."""
    model = model_of(box, widths.near)
    if model is None:
        return first_tiling(box, widths, preferred)
    name, tile, dst, src, flipped, rows, cols, depth = _tiling_of_class(model, widths, preferred)
    for k in flipped:
        box = reversed_along(box, box.loops[k])
    at = box.loops.__getitem__
    return name, Tiling(box, tile, dst, src, [*map(at, rows)], [*map(at, cols)], *map(at, depth))


def model_of(box: Box, near: int) -> Model | None:
    """Numbers up to `near` stay as they are. None if a loop has a table, or an operand's loops run into each other."""
    if not box.loops:
        return None
    real, strides, pads, tables = zip(*box.loops, strict=True)
    if any(tables):
        return None
    sizes = [n if n <= near or pad else max(near + 1, floor_pow2(min(n, _LONG * near))) for n, pad in zip(real, pads)]  # noqa: B905
    model = [tuple(sizes), pads]
    for operand, column in zip((DST, SRC), zip(*strides, strict=True), strict=False):
        modelled, end, model_end = list(column), 0, 0
        for distance, k in sorted([(abs(stride), k) for k, stride in enumerate(column)]):
            if 0 < distance < end:
                return None
            stride = distance if distance <= near else model_end if distance == end else model_end + near + 1
            modelled[k], pad = stride if column[k] > 0 else -stride, pads[k] if operand == DST else 0
            end, model_end = distance * (real[k] + pad), stride * (sizes[k] + pad)
        model.append(tuple(modelled))
    return tuple(model)


@functools.lru_cache(maxsize=MOST_CLASSES)
def _tiling_of_class(model: Model, widths: Widths, preferred: str | None) -> tuple[Any, ...]:
    sizes, pads, *strides = model
    loops = tuple(map(Loop, sizes, zip(*strides, strict=True), pads))
    name, (box, tile, dst, src, rows, cols, depth) = first_tiling(Box((0,) * len(strides), loops), widths, preferred)
    flipped = [k for k, loop in enumerate(loops) if box.loops[k] != loop]
    positions = [[*map(box.loops.index, each)] for each in (rows, cols, [depth] if depth else [])]
    return name, tile, dst, src, flipped, *positions
