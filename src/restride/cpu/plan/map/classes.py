"""Classes of shape: boxes that differ only in their larger numbers share one schedule, which is found once.

Take the f32 transposes of 500 x 300 and of 417 x 388. With each loop written as `size:(destination, source)`, they are

    500:(1,300)  300:(500,1)     and     417:(1,388)  388:(417,1)

A strategy asks three things of them: what the small numbers are, roughly how large the others are, and which loop
carries on where another ends. So both are stood in for by one small model that answers alike:

    32:(1,32)  32:(32,1)

The model is planned like any box. Its schedule names loops by position, and so holds for every box of the class: a
model's sizes are never larger than the box's, so a tile that fits it fits the box. Only the cache block is sized anew.
"""

from __future__ import annotations

from typing import NamedTuple

from restride.cpu.plan.kernels import TileKernel
from restride.cpu.plan.map.cache_blocks import CacheBlocker
from restride.cpu.plan.map.tilings import floor_pow2, specialisation_limit
from restride.ir.maps import Map
from restride.nests.loops import Box, Loop

_LONG = 4  # times `near`: no tile is longer, so no strategy tells longer loops apart

Model = tuple[tuple[int, ...], ...]  # the loops' sizes, and then each operand's strides


def model_of(box: Box, mapping: Map) -> Model | None:
    """Numbers up to `near` stay as they are. None for a box with padding or tables, or whose loops interlock."""
    real, strides, pads, tables = zip(*box.loops, strict=True) if box.loops else ((),) * 4
    if not real or any(pads) or any(tables):
        return None
    near = specialisation_limit(mapping.type_of("src").itemsize, mapping.dst.itemsize)
    model = [sizes := tuple([n if n <= near else max(near + 1, floor_pow2(min(n, _LONG * near))) for n in real])]
    for column in zip(*strides, strict=True):
        modelled, end, model_end = list(column), 0, 0
        for distance, k in sorted(zip(map(abs, column), range(len(column)), strict=True)):
            if 0 < distance < end:
                return None
            stride = distance if distance <= near else model_end if distance == end else model_end + near + 1
            modelled[k], end, model_end = stride if column[k] > 0 else -stride, distance * real[k], stride * sizes[k]
        model.append(tuple(modelled))
    return tuple(model)


def box_of(model: Model) -> Box:
    sizes, *strides = model
    return Box((0,) * len(strides), tuple(map(Loop, sizes, zip(*strides, strict=True))))


class ClassSchedule(NamedTuple):
    strategy: str
    kernel: TileKernel
    blocker: CacheBlocker
    flipped: list[int]  # the loops that run from their other end
